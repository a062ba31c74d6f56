"""Copying output from pipes to files, with labels and up to a limit.

A *relay* does so in a process of its own, where neither a flood nor a blocked file holds up the
shepherd.
"""

import os
import select
import shutil
import signal
import stat
from pathlib import Path
from typing import NamedTuple

from . import nfs
from .forking import Mailbox, fork
from .journal import write_all

CHUNK = 1 << 16  # also the longest line that is held back for its end
# Always appending lets tasks share a file without overwriting each other.
WRITE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
PIPEFUL = 1 << 20  # the most that a pipe can be made to hold
# Tells a relay that its part's processes are gone. It kills one that may be stuck on a reader.
WRAP_UP = signal.SIGRTMIN


class Dropped(NamedTuple):
    note: str
    is_loss: bool = True  # which fails the job


class Limit(NamedTuple):
    """On each kept stream."""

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
        self._name = name
        self._label = label
        self._limit = limit
        self._path = path
        self._partial = b""

    def take(self, chunk: bytes) -> Dropped | None:
        """An empty chunk is the stream's end."""
        data = self._labelled(chunk) if self._label else chunk
        try:
            if self._path and self.target >= 0 and not os.fstat(self.target).st_nlink:
                self._restore()
            if not data:
                return None
            if self.target < 0:
                self.target = open_kept(self._path)
            if self.locks:
                self.locks = nfs.append(self.target, data)
            elif self._limit is None:
                write_all(self.target, data)
            elif not self._write_within(self._limit.size, data):
                return self._limit.passed(self._name)
        except OSError as error:
            return unwritten(self._name, error)
        return None

    def close(self) -> Dropped | None:
        """A file server may refuse what was written only now."""
        try:
            if self.target >= 0:
                os.close(self.target)
        except OSError as error:
            return unwritten(self._name, error)
        return None

    def _restore(self) -> None:
        """The kept file has been cleaned away, but we still have it open."""
        with os.fdopen(open_kept(self._path), "ab") as fresh:
            if not fresh.tell():  # Else another part of the job has been first.
                with Path(f"/proc/self/fd/{self.target}").open("rb") as old:
                    shutil.copyfileobj(old, fresh)
            os.dup2(fresh.fileno(), self.target, inheritable=False)

    def _labelled(self, chunk: bytes) -> bytes:
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        if self._partial and (not chunk or len(self._partial) >= CHUNK):
            lines.append(self._partial)
            self._partial = b""
        return b"".join(self._label + line + b"\n" for line in lines)

    def _write_within(self, limit: int, data: bytes) -> bool:
        room = max(0, limit - os.fstat(self.target).st_size)
        write_all(self.target, data[:room])
        if os.fstat(self.target).st_size > limit:  # another part has written at the same time
            os.ftruncate(self.target, limit)
            return False
        return len(data) <= room


def open_kept(path: str) -> int:
    try:
        return os.open(path, WRITE, 0o600)
    except FileNotFoundError:
        shard = Path(path).parent
        for directory in (shard.parent, shard):
            directory.mkdir(0o700, exist_ok=True)
        return os.open(path, WRITE, 0o600)


def start(channels: dict[int, Channel], mailbox: Mailbox) -> int:
    """The relay exits when every pipe, given by its reading end, has been closed."""
    targets = (channel.target for channel in channels.values() if channel.target >= 0)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {WRAP_UP})  # until it is ready for that
    try:
        return fork(lambda: _Relay(channels, mailbox).run(), {mailbox.fd, *channels, *targets})
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Relay:
    def __init__(self, channels: dict[int, Channel], mailbox: Mailbox) -> None:
        self._channels, self._mailbox = channels, mailbox
        self._told: set[Dropped] = set()

    def run(self) -> None:
        channels, poller = self._channels, select.poll()
        wrap_up = self._listen()
        for pipe in (*channels, wrap_up):
            poller.register(pipe, select.POLLIN)
        left = set(channels)
        while left and wrap_up not in (ready := dict(poller.poll())):
            for pipe in ready:
                if not self._copy(pipe, CHUNK):
                    poller.unregister(pipe)
                    left.remove(pipe)
        for pipe in left:  # A process outside the job holds it open.
            os.set_blocking(pipe, False)
            if self._copy(pipe, PIPEFUL):
                self._tell(channels[pipe].take(b""))
        for channel in {channel.target: channel for channel in channels.values()}.values():
            self._tell(channel.close())

    def _listen(self) -> int:
        """Returns what becomes readable at WRAP_UP."""
        reading, writing = os.pipe2(os.O_NONBLOCK)
        targets = {channel.target for channel in self._channels.values()} - {-1}
        if all(stat.S_ISREG(os.fstat(target).st_mode) for target in targets):
            signal.signal(WRAP_UP, lambda *_: None)
            signal.set_wakeup_fd(writing)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {WRAP_UP})
        return reading

    def _copy(self, pipe: int, most: int) -> bool:
        try:
            chunk = os.read(pipe, most)
        except BlockingIOError:
            chunk = b""
        self._tell(self._channels[pipe].take(chunk))
        return bool(chunk)

    def _tell(self, dropped: Dropped | None) -> None:
        if dropped and dropped not in self._told:
            self._told.add(dropped)
            self._mailbox.post(["dropped", *dropped])
