"""The daemon's words at the end of a script's stderr, such as which of its jobs were canceled."""

import contextlib
import os

from . import users
from .errands import append_lines
from .failure import LaunchError
from .forking import fork
from .protocol import Plan
from .relay import open_kept


def start(plan: Plan, words: str) -> int:
    """Returns the pid of a fork, which may block. The job's warnings say the same if it fails."""
    sink = plan["tasks"][0]["stderr"]

    def work() -> None:
        with contextlib.suppress(OSError, LaunchError):
            if sink["kept"]:
                open_kept(sink["path"])  # which makes it, if the script wrote nothing
            else:
                users.become(plan.get("user"))
                os.chdir(plan["cwd"])
            if os.access(sink["path"], os.F_OK):  # One that the script has removed stays so.
                append_lines(sink["path"], [f"skerry: {words}"])

    return fork(work)
