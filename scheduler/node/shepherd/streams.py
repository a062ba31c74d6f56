"""Opening the standard streams of a part's tasks, and holding their PMI sockets.

Output that is bound for a regular file goes through a pipe. Given the file itself, a script would
empty it with `> /dev/stderr`.
"""

import contextlib
import os
import stat
from typing import Literal

from . import nfs
from .failure import LaunchError
from .forking import is_mailbox
from .protocol import Plan, TaskPlan
from .relay import WRITE, Channel, Limit, open_kept

OUTPUTS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")

Descriptors = dict[int, int]  # ours, by the number that a task is to have for it


class Streams:
    def __init__(self, plan: Plan) -> None:
        self.held: set[int] = set()  # until the tasks have their own
        self._plan = plan
        self._limit = Limit(*plan["kept_limit"])
        self._files: dict[str, int] = {}  # by path, for labelled streams
        self._shared: dict[str, int] = {}  # by path, what unlabelled streams write to
        self._pipes: dict[tuple[int, int], int] = {}  # the same, by a regular file's identity
        self._locked: set[int] = set()  # of those files
        self._channels: dict[int, Channel] = {}
        self._sockets: list[int] = []  # one for each task, or none

    def open_kept(self) -> None:
        """What only the shepherd's own account may do: the state directory is private."""
        for task in self._plan["tasks"]:
            for name in OUTPUTS:
                sink = task[name]
                path = sink["path"]
                if not sink["kept"]:
                    continue
                if not sink["label"] and path not in self._shared:
                    channel = Channel(name, -1, b"", self._limit, path)
                    self._shared[path] = self._pipe(channel)
                elif sink["label"] and path not in self._files:
                    self._files[path] = self._hold(open_kept(path))

    def add_socket(self, fd: int) -> None:
        """The next task's. Duplicated onto itself, it would stay close-on-exec in older glibc."""
        self._hold(fd)
        self._sockets.append(self._hold(os.dup(fd)) if fd == self._plan["pmi"]["fd"] else fd)

    def give_to(self, uid: int) -> None:
        """Only a pipe's owner can open it again, as /dev/stdout."""
        for pipe in self._shared.values():
            os.fchown(pipe, uid, -1)

    def open(self) -> list[Descriptors]:
        """What each task inherits. Blocks on a FIFO until its other end is opened."""
        inputs = [self._input(task["stdin"]) for task in self._plan["tasks"]]
        for path in self._plan.get("truncate", ()):
            # What is missing or is no regular file needs none; other faults show on opening.
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
        each = [
            {0: stdin, 1: self._output(task, "stdout"), 2: self._output(task, "stderr")}
            for stdin, task in zip(inputs, self._plan["tasks"], strict=True)
        ]
        for descriptors, socket in zip(each, self._sockets, strict=False):
            descriptors[self._plan["pmi"]["fd"]] = socket
        return each

    def take_channels(self) -> dict[int, Channel]:
        """What must be carried, by pipe. The caller is to close the pipes and their targets."""
        channels, self._channels = self._channels, {}
        self.held.difference_update([channel.target for channel in channels.values()])
        return channels

    def close(self) -> None:
        for fd in self.held:
            os.close(fd)

    def _hold(self, fd: int) -> int:
        self.held.add(fd)
        return fd

    def _pipe(self, channel: Channel) -> int:
        reading, writing = os.pipe()
        self._channels[reading] = channel
        channel.locks = channel.target in self._locked
        return self._hold(writing)

    def _input(self, path: str | None) -> int:
        if path is None:
            return 0  # the shepherd's own is /dev/null
        try:
            return self._hold(os.open(path, os.O_RDONLY | os.O_NOCTTY))
        except OSError as error:
            raise LaunchError(f"cannot open {path!r} for stdin: {error.strerror}") from error

    def _output(self, task: TaskPlan, name: Literal["stdout", "stderr"]) -> int:
        sink = task[name]
        path = sink["path"]
        if sink["label"]:
            limit = self._limit if sink["kept"] else None
            label, kept = b"%d: " % task["rank"], path if sink["kept"] else ""
            return self._pipe(Channel(name, self._file(path, name), label, limit, kept))
        if path not in self._shared:
            file = self._file(path, name)
            about = os.fstat(file)
            identity = about.st_dev, about.st_ino  # Two pipes would lose the order of the lines.
            if stat.S_ISREG(about.st_mode) and identity not in self._pipes:
                self._pipes[identity] = self._pipe(Channel(name, file, b"", None))
            self._shared[path] = self._pipes.get(identity, file)
        return self._shared[path]

    def _file(self, path: str, name: str) -> int:
        if path not in self._files:
            try:
                self._files[path] = self._hold(os.open(path, WRITE, 0o666))
            except OSError as error:
                raise LaunchError(f"cannot open {path!r} for {name}: {error.strerror}") from error
            if is_mailbox(self._files[path]):
                raise LaunchError(f"cannot open {path!r} for {name}: Permission denied")
            # A file that the part has emptied itself is its own.
            if path not in self._plan.get("truncate", ()) and nfs.is_on_nfs(self._files[path]):
                self._locked.add(self._files[path])
        return self._files[path]
