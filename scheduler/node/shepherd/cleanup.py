"""The command that a plan asks to have run once its tasks are gone."""

import os
import signal
from typing import NotRequired, TypedDict

from .forking import fork
from .protocol import Plan
from .spawn import IGNORED_SIGNALS

SECONDS = 30.0  # then it is killed


class Command(TypedDict):
    """It goes into the journal, for the sake of a part that is lost with its shepherd."""

    argv: list[str]
    environment: dict[str, str]
    user: NotRequired[int]


def command_in(plan: Plan) -> Command | None:
    if "cleanup" not in plan or not plan["tasks"]:
        return None
    first = plan["tasks"][0]
    environment = plan["environments"][first["environment"]] | first["variables"]
    return {"argv": plan["cleanup"], "environment": environment}


def start(command: Command) -> int:
    """Returns its pid, which is also its process group."""

    def work() -> None:
        os.setsid()
        os.dup2(1, 2)  # both to /dev/null
        for signum in IGNORED_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        try:
            os.execvpe(command["argv"][0], command["argv"], command["environment"])
        except OSError:
            os._exit(127)

    return fork(work)
