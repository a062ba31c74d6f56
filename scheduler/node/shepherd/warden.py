"""A fork of the shepherd that freezes leased tasks if that hangs, and kills them if it dies.

A node that loses its network loses its lease, and in the same moment a network file system, on
which the shepherd may hang. The warden touches no disk.
"""

import contextlib
import math
import os
import select
import signal
import struct
import time
from functools import partial

from . import processes, tags
from .forking import fork
from .lease import Freezer
from .processes import Process, now

_HEAD_START = 0.1  # seconds for the shepherd, which also pauses containers and time limits
_REMOVAL_SECONDS = 3.0  # for minders: Podman cannot remove a container whose monitor was killed
_DEADLINE = struct.Struct("d")


class Warden:
    def __init__(self) -> None:
        self.pid = 0
        self._pipe = -1
        self._told = math.inf

    def hire(self, lease_ends: float, ours: tags.Tags) -> None:
        """Raises OSError."""
        if self.pid:
            return
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            self.pid = fork(partial(_watch, reading, os.getpid(), ours), [reading])
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        self._pipe, self._told = writing, math.inf
        self.tell(lease_ends)

    def tell(self, lease_ends: float) -> None:
        """Infinity says that the shepherd has seen the lapse. Any other time ends a freeze."""
        if self.pid and lease_ends != self._told:
            with contextlib.suppress(OSError):
                os.write(self._pipe, _DEADLINE.pack(lease_ends))
                self._told = lease_ends

    def on_exit(self) -> None:
        os.close(self._pipe)
        self.pid = 0

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.on_exit()


def _watch(pipe: int, shepherd: int, ours: tags.Tags) -> None:
    freezer, due, poller = Freezer(), math.inf, select.poll()
    poller.register(pipe, select.POLLIN)
    while True:
        # A poll's clock stands still while the machine sleeps, and the lease's does not.
        if poller.poll(None if due == math.inf else min(max(due - now(), 0), 1) * 1000):
            if not (told := os.read(pipe, _DEADLINE.size)):
                break
            due = _DEADLINE.unpack(told)[0] + _HEAD_START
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
    """Parents come first."""
    leased = (pid for pid in processes.all_pids() if tags.is_leased(processes.tag_of(pid)))
    found = filter(None, map(processes.look_up, leased))
    return processes.with_descendants([one.pid for one in found if one.parent == shepherd])
