"""Copies a part's output from pipes to files, to label it or to cut it at an exact size.

It runs in a process of its own, so neither a flood nor a blocked file holds up the shepherd.
"""

import fcntl
import os
import select
import signal
from collections.abc import Callable

from .journal import write_all

_CHUNK = 1 << 16  # also the longest line that is held back for its end


class Channel:
    """One task's stream."""

    def __init__(self, name: str, target: int, label: bytes, limit: int | None) -> None:
        self.name = name
        self.target = target
        self._label = label
        self._limit = limit
        self._partial = b""

    def take(self, chunk: bytes) -> str | None:
        """An empty chunk is the stream's end. Returns a note if output was dropped."""
        data = self._labelled(chunk) if self._label else chunk
        try:
            if self._limit is None:
                write_all(self.target, data)
            elif not self._write_within(self._limit, data):
                return truncation_note(self.name, self._limit)
        except OSError as error:
            return f"some {self.name} could not be written: {error.strerror}"
        return None

    def _labelled(self, chunk: bytes) -> bytes:
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        if self._partial and (not chunk or len(self._partial) >= _CHUNK):
            lines.append(self._partial)
            self._partial = b""
        return b"".join(self._label + line + b"\n" for line in lines)

    def _write_within(self, limit: int, data: bytes) -> bool:
        fcntl.lockf(self.target, fcntl.LOCK_EX)  # the job's other parts share the file
        try:
            room = max(0, limit - os.fstat(self.target).st_size)
            write_all(self.target, data[:room])
        finally:
            fcntl.lockf(self.target, fcntl.LOCK_UN)
        return len(data) <= room


def truncation_note(stream: str, limit: int) -> str:
    return f"{stream} was truncated at the limit of {limit} bytes"


def run(channels: dict[int, Channel], warn: Callable[[str], None]) -> None:
    """Returns when every pipe, given by its reading end, has been closed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    poller = select.poll()
    for pipe in channels:
        poller.register(pipe, select.POLLIN)
    warned = set()
    while channels:
        for pipe, _ in poller.poll():
            chunk = os.read(pipe, _CHUNK)
            note = channels[pipe].take(chunk)
            if note and note not in warned:
                warned.add(note)
                warn(note)
            if not chunk:
                poller.unregister(pipe)
                del channels[pipe]
