"""From options and scripts to jobspecs, for the command line, the `flux` stand-in and the adapters.

Nothing here talks to a daemon.
"""

from typing import Any

Document = dict[str, Any]  # a jobspec or a piece of one, which only the validators have to trust
