"""Keeps the parts that the daemon may have given up from running, whatever became of their agent.

They are frozen when the node's lease lapses, and the daemon then says whether they go on. If the
shepherd itself dies, the kernel kills their tasks' groups and its `Watchdog` the rest; if it hangs,
the watchdog freezes them. Containers that an engine runs have a *minder*, a fork that needs no
living shepherd either.
"""

import contextlib
import ctypes
import fcntl
import math
import os
import select
import signal
import struct
import time
from collections.abc import Callable
from functools import partial

from . import linux
from .cleanup import Command, fork_command
from .forking import Forks, fork
from .limits import out_of_the_way
from .linux import Process, now
from .proctrack import Identity, Tags, is_leased
from .protocol import Plan

_MINDING_SECONDS = 0.05
_HEAD_START = 0.1  # seconds for the shepherd, which also pauses containers and time limits
_REMOVAL_SECONDS = 3.0  # for minders: Podman cannot remove a container whose monitor was killed
_DEADLINE = struct.Struct("d")


class Freezer:
    """Stops processes, and continues only those that it has stopped."""

    def __init__(self) -> None:
        self._stopped: dict[Identity, Process] = {}

    def freeze(self, members: list[Process]) -> bool:
        """Stop the members. Returns whether any ran, and so may have forked since the listing."""
        before = len(self._stopped)
        for member in members:  # parents first, so that no shell sees its child stop
            if not member.stopped and (member.pid, member.began) not in self._stopped:
                self._stopped[member.pid, member.began] = member
                linux.send(member, signal.SIGSTOP)
        return len(self._stopped) > before

    def thaw(self) -> None:
        for member in reversed(list(self._stopped.values())):
            linux.send(member, signal.SIGCONT)
        self._stopped.clear()


class PartLease:
    """What freezes or kills one leased part."""

    def __init__(self) -> None:
        self.frozen_at: float | None = None
        self.minder = 0
        self.freezer = Freezer()
        self._fuses: list[int] = []

    def tie(self, task: int) -> None:
        """Has the kernel kill the task's group when the shepherd dies."""
        with contextlib.suppress(OSError):  # It has exited, or no descriptor is left.
            for end in os.pipe():  # Whichever closes first, the other sends the signal.
                self._fuses.append(fuse := out_of_the_way(end))
                fcntl.fcntl(fuse, fcntl.F_SETOWN, -task)
                fcntl.fcntl(fuse, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(fuse, fcntl.F_SETFL, os.O_ASYNC)

    def thaw(self) -> float:
        """Continue the part's processes, and return for how long they were frozen."""
        self.freezer.thaw()
        since, self.frozen_at = self.frozen_at or now(), None
        return now() - since

    def close(self) -> None:
        while self._fuses:
            os.close(self._fuses.pop())


def mind(plan: Plan, cleanup: Command, lease: ctypes.c_double, shepherd: int) -> None:
    """Keep containers paused while the lease has lapsed. Without that, it removes them."""
    is_paused = False
    while os.getppid() == shepherd:
        if (now() >= lease.value) != is_paused:
            is_paused = not is_paused
            argv = plan["pause" if is_paused else "unpause"]
            if os.waitpid(fork_command(cleanup | {"argv": argv}), 0)[1]:
                break
        time.sleep(_MINDING_SECONDS)
    os.waitpid(fork_command(cleanup), 0)


class Watchdog:
    """A fork of the shepherd that freezes leased tasks if that hangs, and kills them if it dies.

    A node that loses its network loses its lease, and in the same moment a network file system, on
    which the shepherd may hang. The watchdog touches no disk.
    """

    def __init__(self, forks: Forks, on_exit: Callable[[], None]) -> None:
        self._forks, self._notify = forks, on_exit
        self._pid, self._pipe, self._sent = 0, -1, math.inf

    def start(self, lease_ends: float, ours: Tags) -> None:
        """Fork the watchdog, unless it runs. Raises OSError."""
        if self._pid:
            return
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            self._pid = fork(partial(_watch, reading, os.getpid(), ours), [reading])
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        self._forks[self._pid], self._pipe, self._sent = self._on_exit, writing, math.inf
        self.update(lease_ends)

    def update(self, lease_ends: float) -> None:
        """Send the lease's end, which ends a freeze; or infinity, once the lapse has been seen."""
        if self._pid and lease_ends != self._sent:
            with contextlib.suppress(OSError):
                os.write(self._pipe, _DEADLINE.pack(lease_ends))
                self._sent = lease_ends

    def dismiss(self) -> None:
        if self._pid:
            linux.kill_and_reap(self._pid)

    def _on_exit(self) -> None:
        os.close(self._pipe)
        self._pid = 0
        self._notify()


def _watch(pipe: int, shepherd: int, ours: Tags) -> None:
    freezer, due, poller = Freezer(), math.inf, select.poll()
    poller.register(pipe, select.POLLIN)
    while True:
        # A poll's clock stands still while the machine sleeps, and the lease's does not.
        if poller.poll(None if due == math.inf else min(max(due - now(), 0), 1) * 1000):
            if not (sent := os.read(pipe, _DEADLINE.size)):
                break
            due = _DEADLINE.unpack(sent)[0] + _HEAD_START
            if now() < due < math.inf:
                freezer.thaw()
        elif now() >= due:
            try:
                while freezer.freeze(_leased(shepherd)):
                    pass
                due = math.inf
            except OSError:
                due = now() + _HEAD_START
    while os.getppid() == shepherd:  # It closes its files before it gives up its children.
        time.sleep(0.001)
    if due < math.inf:  # The lease still runs, so no retry does.
        time.sleep(min(max(due - _HEAD_START - now(), 0), _REMOVAL_SECONDS))
    while True:
        with contextlib.suppress(OSError):
            ours.kill_abandoned(only_leased=True)
            return
        time.sleep(_HEAD_START)


def _leased(shepherd: int) -> list[Process]:
    """Return the processes of the shepherd's leased parts, parents first."""
    table = linux.Snapshot()
    children = (one.pid for one in table.offspring[shepherd])
    return table.with_descendants(pid for pid in children if is_leased(linux.tag_of(pid)))
