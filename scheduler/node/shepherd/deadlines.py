"""The times at which a part is warned or failed: its time limit, and `exit-timeout`."""

import signal
from functools import partial
from typing import Protocol

from .alarms import Alarms
from .protocol import WAIT_TIMEOUT, Plan

_START_PATIENCE = 300.0  # the least that a job with a time limit may take to start


class Timed(Protocol):
    alarms: Alarms
    tasks: dict[int, int]
    starter: int
    stop_signal: int
    awaits_jobs: bool

    def send_warning(self, signum: int) -> None: ...
    def pass_on_warning(self, signum: int) -> None: ...
    def fail(self, kind: str, note: str, signum: int = ...) -> None: ...


def limit_start(part: Timed, plan: Plan) -> None:
    if "duration" in plan:
        part.alarms.set(partial(_give_up_starting, part), max(plan["duration"], _START_PATIENCE))


def limit_run(part: Timed, plan: Plan, elapsed: float) -> None:
    if "duration" in plan:
        left = plan["duration"] - elapsed
        part.alarms.set(partial(_time_out, part, plan["duration"]), left)
    for signum, due, is_own in plan.get("warnings", ()):
        send = part.send_warning if is_own else part.pass_on_warning
        part.alarms.set(partial(send, signum), due - elapsed)


def limit_stay(part: Timed, plan: Plan, exited: int, *, may_be_missed: bool) -> bool:
    """Returns whether the other tasks' time now runs."""
    if "exit_timeout" not in plan or (plan.get("spares_success") and not may_be_missed):
        return False
    wait = plan["exit_timeout"]
    part.alarms.set(partial(_outstay, part, wait, exited), wait)
    return True


def _give_up_starting(part: Timed) -> None:
    if part.starter and not part.stop_signal:
        part.fail("timeout", "its time ran out while it waited to open its files")


def _time_out(part: Timed, duration: float) -> None:
    if part.tasks and not part.stop_signal:
        part.fail("timeout", f"reached its time limit of {duration:g} s", signal.SIGALRM)
    elif part.awaits_jobs and not part.stop_signal:
        part.fail(WAIT_TIMEOUT, "", signal.SIGALRM)


def _outstay(part: Timed, wait: float, rank: int) -> None:
    if part.tasks and not part.stop_signal:
        note = f"other tasks still ran {wait:g} s after task {rank} exited (see exit-timeout)"
        part.fail("exit-timeout", note)
