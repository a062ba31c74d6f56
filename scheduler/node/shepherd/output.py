"""Tasks' standard streams: opening them, and copying output to files with labels and a limit.

Output that is bound for a regular file goes through a pipe. Given the file itself, a script would
empty it with `> /dev/stderr`. The shepherd copies little output itself. A *helper* copies the rest
in a fork, where neither a flood nor a blocked file holds up the shepherd.

A program may write a line in pieces, as unbuffered Python does. So where a file has several
writers, each task has a pipe of its own, and the beginning of a line waits a little for its end.
"""

import contextlib
import math
import os
import select
import shutil
import signal
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from .failure import LaunchError
from .forking import fork, is_mailbox
from .limits import FEW_TASKS, UMASK, out_of_the_way
from .linux import Poller, now, write_all
from .mounts import append_locked, is_on_nfs
from .protocol import Plan, TaskPlan

CHUNK = 1 << 16  # also the longest line that is held back for its end
# Always appending lets tasks share a file without overwriting each other.
WRITE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
PIPEFUL = 1 << 20  # the most that a pipe can be made to hold
# Tells a helper that its part's processes are gone. It kills one that may be stuck on a reader.
WRAP_UP = signal.SIGRTMIN
FLUSH_SECONDS = 300.0  # for a slow file server to take a part's last output
_LINE_SECONDS = 0.5  # between looks at unfinished lines. The second look writes one as it is.
_FLOOD = 1 << 20  # bytes, after which a part gets a helper
_OUTPUTS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
SPOOLED = (*_OUTPUTS, "files")  # what a part may leave to be sent on; the last is its archive

Descriptors = dict[int, int]  # ours, by the number that a task is to have for it


class Dropped(NamedTuple):
    """Output that did not reach its file."""

    note: str
    is_loss: bool = True  # which fails the job


class Limit(NamedTuple):
    """The limit on each kept stream."""

    size: int
    is_own: bool  # the job has asked for it, and so does not want the rest

    def passed(self, stream: str) -> Dropped:
        note = f"{stream} was truncated at the limit of {self.size} bytes"
        advice = " (--max-output); a file named with --output has no limit"
        return Dropped(note, False) if self.is_own else Dropped(note + advice)


def unwritten(stream: str, error: OSError) -> Dropped:
    return Dropped(f"some {stream} could not be written: {error.strerror}")


class Channel:
    """Where one pipe leads. A `target` of -1 stands for the kept file `path`, not yet made."""

    def __init__(
        self, name: str, target: int, label: bytes, limit: Limit | None, path: str = ""
    ) -> None:
        self.target = target
        self.locks = False  # whether other machines may be appending to it over NFS
        self.by_line = False  # whether lines wait for their ends, although they get no label
        self._name = name
        self._label = label
        self._limit = limit
        self._path = path
        self._partial = b""
        self._is_overdue = False

    @property
    def is_waiting(self) -> bool:
        """Whether it holds back an unfinished line, and so needs calls of `hurry`."""
        return self.by_line and bool(self._partial)

    def take(self, chunk: bytes) -> Dropped | None:
        """Write a chunk to the file. An empty chunk is the stream's end."""
        label = self._label
        data = self._whole_lines(chunk) if label or self.by_line else chunk
        if label and data:
            data = label + data.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"
        return self._write(data)

    def hurry(self) -> Dropped | None:
        """Write an unfinished line that the last call has seen too: a prompt or a progress bar."""
        if self._is_overdue:
            return self.take(b"")
        self._is_overdue = self.is_waiting
        return None

    def _write(self, data: bytes) -> Dropped | None:
        try:
            if self._path and self.target >= 0 and not os.fstat(self.target).st_nlink:
                self._restore()
            if not data:
                return None
            if self.target < 0:
                self.target = open_kept(self._path)
            if self.locks:
                self.locks = append_locked(self.target, data)
            elif self._limit is None:
                write_all(self.target, data)
            elif not self._write_within(self._limit.size, data):
                return self._limit.passed(self._name)
        except OSError as error:
            return unwritten(self._name, error)
        return None

    def close(self) -> Dropped | None:
        """Close the file. A file server may refuse what was written only now."""
        try:
            if self.target >= 0:
                os.close(self.target)
        except OSError as error:
            return unwritten(self._name, error)
        return None

    def _restore(self) -> None:
        """Write a kept file again that has been deleted while we had it open."""
        with os.fdopen(open_kept(self._path), "ab") as fresh:
            if not fresh.tell():  # Else another part of the job has been first.
                with Path(f"/proc/self/fd/{self.target}").open("rb") as old:
                    shutil.copyfileobj(old, fresh)
            os.dup2(fresh.fileno(), self.target, inheritable=False)

    def _whole_lines(self, chunk: bytes) -> bytes:
        data = self._partial + chunk
        end = data.rfind(b"\n", len(self._partial)) + 1
        if not chunk or len(data) - end >= CHUNK:
            end = len(data)
        self._partial = data[end:]
        self._is_overdue &= not end
        return data[:end]

    def _write_within(self, limit: int, data: bytes) -> bool:
        room = max(0, limit - os.fstat(self.target).st_size)
        write_all(self.target, data[:room])
        if os.fstat(self.target).st_size > limit:  # another part has written at the same time
            os.ftruncate(self.target, limit)
            return False
        return len(data) <= room


def open_kept(path: str) -> int:
    """Open a file in the state directory for appending, and make its shard if need be."""
    try:
        return os.open(path, WRITE, 0o600)
    except FileNotFoundError:
        shard = Path(path).parent
        for directory in (shard.parent, shard):
            directory.mkdir(0o700, exist_ok=True)
        return os.open(path, WRITE, 0o600)


def truncate(paths: Iterable[str]) -> None:
    for path in paths:
        # What is missing or is no regular file needs none; other faults show on opening.
        with contextlib.suppress(OSError):
            os.truncate(path, 0)


class OutputHelper:
    """Copies from pipes, given by their reading ends, in a fork that exits when all are closed."""

    def __init__(self, channels: dict[int, Channel], post: Callable[[Dropped], None]) -> None:
        self._channels, self._post = channels, post
        self._targets = {channel.target for channel in channels.values()} - {-1}
        self._posted: set[Dropped] = set()
        self._hurry_at = math.inf

    def fork(self, mailbox: int) -> int:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {WRAP_UP})  # until it is ready for that
        try:
            return fork(self._run, {mailbox, *self._channels, *self._targets})
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        channels, poller = self._channels, select.poll()
        os.umask(UMASK)  # A starter has its job's, which is not for kept files.
        wrap_up, writing = os.pipe2(os.O_NONBLOCK)  # It becomes readable at WRAP_UP.
        if all(stat.S_ISREG(os.fstat(target).st_mode) for target in self._targets):
            signal.signal(WRAP_UP, lambda *_: None)
            signal.set_wakeup_fd(writing)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {WRAP_UP})
        for pipe in (*channels, wrap_up):
            poller.register(pipe, select.POLLIN)
        left = set(channels)
        self._hurry()
        while left and wrap_up not in (ready := dict(poller.poll(self._idle_milliseconds()))):
            for pipe in ready:
                if not self._copy(pipe, CHUNK):
                    poller.unregister(pipe)
                    left.remove(pipe)
            if now() >= self._hurry_at:
                self._hurry()
        for pipe in left:  # A process outside the job holds it open.
            os.set_blocking(pipe, False)
            if self._copy(pipe, PIPEFUL):
                self._report(channels[pipe].take(b""))
        for channel in {channel.target: channel for channel in channels.values()}.values():
            self._report(channel.close())

    def _copy(self, pipe: int, most: int) -> bool:
        try:
            chunk = os.read(pipe, most)
        except BlockingIOError:
            chunk = b""
        self._report((channel := self._channels[pipe]).take(chunk))
        if self._hurry_at == math.inf and channel.is_waiting:
            self._hurry_at = now() + _LINE_SECONDS
        return bool(chunk)

    def _idle_milliseconds(self) -> float | None:
        return None if self._hurry_at == math.inf else max(self._hurry_at - now(), 0) * 1000

    def _hurry(self) -> None:
        for channel in self._channels.values():
            self._report(channel.hurry())
        is_waiting = any(channel.is_waiting for channel in self._channels.values())
        self._hurry_at = now() + _LINE_SECONDS if is_waiting else math.inf

    def _report(self, dropped: Dropped | None) -> None:
        if dropped and dropped not in self._posted:
            self._posted.add(dropped)
            self._post(dropped)


class Streams:
    """Opens the standard streams of a part's tasks, and holds them and their PMI sockets."""

    def __init__(self, plan: Plan) -> None:
        self.held: set[int] = set()  # until the tasks have their own
        self._given: dict[int, Descriptors] = {}  # by rank, in place of what the plan says
        self._plan = plan
        self._limit = Limit(*plan["kept_limit"])
        self._files: dict[str, int] = {}  # by path
        self._by_line, self._is_few = "by_line" in plan, len(plan["tasks"]) <= FEW_TASKS
        # What unlabelled streams write to, by path and by `_writer`.
        self._shared: dict[tuple[str, int], int] = {}
        self._pipes: dict[tuple[int, int, int], int] = {}  # the same, by a regular file's identity
        self._locked: set[int] = set()  # of those files
        self._channels: dict[int, Channel] = {}
        self._sockets: list[int] = []  # one for each task, or none

    def open_kept(self) -> None:
        """Open the files in the state directory, which only the shepherd's own account may."""
        for task in self._plan["tasks"]:
            for name in _OUTPUTS:
                sink = task[name]
                path = sink["path"]
                if not sink["kept"]:
                    continue
                if sink["label"] or (self._by_line and not self._is_few):  # for a helper
                    if path not in self._files:
                        self._files[path] = self._hold(open_kept(path))
                elif (key := (path, self._writer(task))) not in self._shared:
                    self._shared[key] = self._plain_pipe(Channel(name, -1, b"", self._limit, path))

    def add_socket(self, fd: int) -> None:
        """Hold the next task's socket. Duplicated onto itself, it would stay close-on-exec."""
        self._hold(fd)
        self._sockets.append(self._hold(os.dup(fd)) if fd == self._plan["pmi"]["fd"] else fd)

    def give(self, rank: int, fd: int, *numbers: int) -> None:
        """Hold a descriptor that the task is to have under those numbers."""
        self._given[rank] = dict.fromkeys(numbers, self._hold(fd))

    def give_to(self, uid: int) -> None:
        """Give the pipes to a user, since only a pipe's owner can open it as /dev/stdout."""
        for pipe in self._shared.values():
            os.fchown(pipe, uid, -1)

    def open(self) -> list[Descriptors]:
        """Return what each task inherits. Blocks on a FIFO until its other end is opened."""
        plan = self._plan
        each = [{0: self._input(task["stdin"])} for task in plan["tasks"]]
        if "truncate" in plan:
            truncate(plan["truncate"])
        for index, task in enumerate(plan["tasks"]):
            each[index] |= {1: self._output(task, "stdout"), 2: self._output(task, "stderr")}
            if self._given:
                each[index] |= self._given.get(task["rank"], {})
            if self._sockets:
                each[index][plan["pmi"]["fd"]] = self._sockets[index]
        return each

    def take_channels(self) -> dict[int, Channel]:
        """Return what must be copied, by pipe. The caller closes the pipes and their targets."""
        channels, self._channels = self._channels, {}
        for channel in channels.values():
            self.held.discard(channel.target)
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
        self.held.add(writing)
        return writing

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
        limit, kept = (self._limit, path) if sink["kept"] else (None, "")
        if sink["label"]:
            label = b"%d: " % task["rank"]
            return self._pipe(Channel(name, self._file(path, name), label, limit, kept))
        if (key := (path, writer := self._writer(task))) not in self._shared:
            file = self._file(path, name)
            about = os.fstat(file)
            identity = about.st_dev, about.st_ino, writer  # Two pipes would lose its lines' order.
            if stat.S_ISREG(about.st_mode) and identity not in self._pipes:
                self._pipes[identity] = self._plain_pipe(Channel(name, file, b"", limit, kept))
            self._shared[key] = self._pipes.get(identity, file)
        return self._shared[key]

    def _writer(self, task: TaskPlan) -> int:
        """Return a number that the tasks have in common which share a pipe."""
        return task["rank"] if self._by_line else 0

    def _plain_pipe(self, channel: Channel) -> int:
        others = (each.target for each in self._channels.values() if each.target >= 0)
        is_taken = self._is_few and channel.target in others
        channel.by_line, writing = self._by_line, self._pipe(channel)
        if is_taken:  # The shepherd may be the one to copy it, and closes each channel's target.
            channel.target = os.dup(channel.target)
        return writing

    def _file(self, path: str, name: str) -> int:
        if path not in self._files:
            try:
                self._files[path] = self._hold(os.open(path, WRITE, 0o666))
            except OSError as error:
                raise LaunchError(f"cannot open {path!r} for {name}: {error.strerror}") from error
            if is_mailbox(self._files[path]):
                raise LaunchError(f"cannot open {path!r} for {name}: Permission denied")
            # A file that the part has emptied itself is its own.
            if path not in self._plan.get("truncate", ()) and is_on_nfs(self._files[path]):
                self._locked.add(self._files[path])
        return self._files[path]


class OutputPump:
    """One part's output: the pipes that the shepherd copies, and the helpers that copy others."""

    def __init__(
        self,
        poller: Poller,
        on_drop: Callable[[str, bool], None],
        on_flood: Callable[[], None],
        set_alarm: Callable[[Callable[[], None], float], None],
    ) -> None:
        self._set_alarm = set_alarm
        self.helpers: set[int] = set()
        self.spool: str | None = None  # the stem of its kept files, if they are sent on
        self._poller, self._on_drop, self._on_flood = poller, on_drop, on_flood
        self._channels: dict[int, Channel] = {}
        self._copied = 0

    def add(self, channels: dict[int, Channel]) -> None:
        for low, channel in channels.items():
            pipe = out_of_the_way(low)
            if channel.target >= 0:
                channel.target = out_of_the_way(channel.target)
            self._channels[pipe] = channel
            # Most short jobs are over before their pipes are watched, which then wake nobody.
            self._poller.deferred[pipe] = partial(self._on_readable, pipe)

    def hand_over(self, mailbox: int, post: Callable[[Dropped], None]) -> int:
        """Leave all pipes to a new helper, and return its pid. Raises OSError."""
        self.helpers.add(pid := OutputHelper(self._channels, post).fork(mailbox))
        for pipe in list(self._channels):
            self._close(pipe)
        return pid

    def drain(self) -> None:
        """Take what is in the pipes, and do not wait for any writer outside the job."""
        for pipe in list(self._channels):
            os.set_blocking(pipe, False)
            enough = self._copied + PIPEFUL
            while self._copy(pipe) == CHUNK and self._copied < enough:
                pass
            if (channel := self._channels[pipe]).is_waiting:
                self._write(channel, partial(channel.take, b""))
            self._close(pipe)

    def signal_helpers(self, signum: int = signal.SIGKILL) -> None:
        for pid in self.helpers:
            os.kill(pid, signum)

    def spooled(self) -> list[int]:
        """Return the sizes of the spooled streams, so that the daemon can tell when it has all."""
        return [size_of(f"{self.spool}.{name}") for name in SPOOLED] if self.spool else [0, 0, 0]

    def _on_readable(self, pipe: int) -> None:
        if not self._copy(pipe):
            self._close(pipe)
        elif self._copied > _FLOOD:
            self._copied = 0
            self._on_flood()

    def _copy(self, pipe: int) -> int:
        try:
            chunk = os.read(pipe, CHUNK)
        except BlockingIOError:
            return 0
        self._copied += len(chunk)
        channel = self._channels[pipe]
        if chunk or channel.target >= 0 or channel.is_waiting:
            self._write(channel, partial(channel.take, chunk))
        return len(chunk)

    def _hurry(self) -> None:
        for channel in self._channels.values():
            self._write(channel, channel.hurry)

    def _write(self, channel: Channel, write: Callable[[], Dropped | None]) -> None:
        """Have the channel write, and see to what comes of it."""
        was_closed = channel.target < 0
        if dropped := write():
            self._on_drop(*dropped)
        if was_closed and channel.target >= 0:
            channel.target = out_of_the_way(channel.target)
        if channel.is_waiting:
            self._set_alarm(self._hurry, _LINE_SECONDS)

    def _close(self, pipe: int) -> None:
        self._poller.remove(pipe)
        os.close(pipe)
        if dropped := self._channels.pop(pipe).close():
            self._on_drop(*dropped)


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
