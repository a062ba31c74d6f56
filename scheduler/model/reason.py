"""Why a job waits, was refused or ended badly: data for programs, one sentence for people."""

from typing import Any

# Always has "code" and "message"; docs/why.md lists the codes and their other fields.
Reason = dict[str, Any]
