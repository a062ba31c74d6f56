"""Keeps the parts that the daemon may have given up from running, whatever became of their agent.

They are frozen when the node's lease lapses, and the daemon then says whether they go on. If the
shepherd itself dies, the kernel kills their tasks' groups and its `warden` the rest; if it hangs,
the warden freezes them.
Containers that an engine runs have a *minder*, a fork that needs no living shepherd either.
"""

import fcntl
import mmap
import os
import signal
import time
from functools import partial

from . import processes
from .aftermath import Command, run
from .descriptors import out_of_the_way
from .forking import fork
from .processes import Process, now
from .protocol import Plan
from .signalling import Identity

_MINDING_SECONDS = 0.05


class Deadline:
    """A time that forks see change."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def at(self) -> float:
        return self._shared[0]

    @at.setter
    def at(self, moment: float) -> None:
        self._shared[0] = moment


class Freezer:
    """Stops processes, and continues only those that it has stopped."""

    def __init__(self) -> None:
        self._stopped: dict[Identity, Process] = {}

    def freeze(self, members: list[Process]) -> bool:
        """Returns whether any was running, and so may have forked since it was listed."""
        before = len(self._stopped)
        for member in members:  # parents first, so that no shell sees its child stop
            if not member.stopped and (member.pid, member.began) not in self._stopped:
                self._stopped[member.pid, member.began] = member
                processes.send(member, signal.SIGSTOP)
        return len(self._stopped) > before

    def thaw(self) -> None:
        for member in reversed(list(self._stopped.values())):
            processes.send(member, signal.SIGCONT)
        self._stopped.clear()


class Leash:
    """One leased part's."""

    def __init__(self) -> None:
        self.frozen_at: float | None = None
        self.minder = 0
        self.freezer = Freezer()
        self._fuses: list[int] = []

    def tie(self, task: int) -> None:
        """Whichever end of this pipe closes first, the other sends SIGKILL to the task's group."""
        for end in os.pipe():
            self._fuses.append(fuse := out_of_the_way(end))
            fcntl.fcntl(fuse, fcntl.F_SETOWN, -task)
            fcntl.fcntl(fuse, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(fuse, fcntl.F_SETFL, os.O_ASYNC)

    def let_go(self) -> float:
        """Returns for how long it was frozen."""
        self.freezer.thaw()
        since, self.frozen_at = self.frozen_at or now(), None
        return now() - since

    def post_minder(self, plan: Plan, cleanup: Command | None, lease: Deadline) -> int:
        """For containers that signals do not reach. Returns its pid, if any. Raises OSError."""
        if cleanup and "pause" in plan:
            self.minder = fork(partial(_mind, plan, cleanup, lease, os.getpid()))
        return self.minder

    def dismiss_minder(self) -> int:
        """Returns its pid, if there was one. It has been waited for."""
        pid, self.minder = self.minder, 0
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        return pid

    def close(self) -> None:
        while self._fuses:
            os.close(self._fuses.pop())


def _mind(plan: Plan, cleanup: Command, lease: Deadline, shepherd: int) -> None:
    """Keeps containers paused while the lease has lapsed. Without that, it removes them."""
    is_paused = False
    while os.getppid() == shepherd:
        if (now() >= lease.at) != is_paused:
            is_paused = not is_paused
            if os.waitpid(run(cleanup | {"argv": plan["pause" if is_paused else "unpause"]}), 0)[1]:
                break
        time.sleep(_MINDING_SECONDS)
    os.waitpid(run(cleanup), 0)
