"""The daemon's words at the end of a script's stderr, such as which of its jobs were canceled."""

import contextlib
import os

from . import users
from .failure import LaunchError
from .forking import fork
from .journal import write_all
from .protocol import Plan
from .relay import WRITE, open_kept


def start(plan: Plan, words: str) -> int:
    """Returns the pid of a fork, which may block. The job's warnings say the same if it fails."""
    sink = plan["tasks"][0]["stderr"]
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in words)

    def work() -> None:
        with contextlib.suppress(OSError, LaunchError):
            if sink["kept"]:
                file = open_kept(sink["path"])
            else:
                users.become(plan.get("user"))
                os.chdir(plan["cwd"])
                file = os.open(sink["path"], WRITE & ~os.O_CREAT | os.O_NONBLOCK)
            write_all(file, f"skerry: {line}\n".encode())

    return fork(work)
