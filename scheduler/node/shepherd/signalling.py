"""Signals for a part's processes."""

import contextlib
import os
import signal
from collections.abc import Container, Iterable

from . import processes
from .processes import Process

Identity = tuple[int, float]  # a pid, and when it began


def to_tasks(tasks: Iterable[int], signum: int) -> None:
    for pid in tasks:  # not yet reaped, so each still names its own group
        with contextlib.suppress(OSError):
            os.killpg(pid, signum)


def to_strays(
    members: list[Process], tasks: Container[int], signum: int, signalled: set[Identity]
) -> None:
    """Those outside the tasks' groups. Each gets any signal but SIGKILL only once."""
    for member in members:
        identity = member.pid, member.began
        due = identity not in signalled or signum == signal.SIGKILL
        if due and member.group not in tasks:
            processes.send(member, signum)
        signalled.add(identity)
