"""Input for a channel, from a descriptor."""

import ctypes
import os
import select
import socket
import stat
from contextlib import suppress

from skerry.jobspec.errors import SkerryError

_CHUNK = 1 << 20
_MOST_KEPT = 2 << 20  # that the nodes lack; and of the beginning, for another attempt
_SPLICE_F_NONBLOCK = 2


class UsedUpError(SkerryError):
    """An attempt of a job has consumed input that the next would need."""


class Input:
    """What a descriptor has for a job, kept until the job's nodes have it.

    It only peeks at the beginning, where it can, until the job has read that. `reader` is the same
    stream opened not to wait, since another process may take what has made `fd` readable.
    """

    def __init__(self, fd: int, reader: int | None = None, *, can_end: bool = True) -> None:
        self.fd, self._reader, self._can_end = fd, reader or fd, can_end
        self._kind = stat.S_IFMT(os.fstat(fd).st_mode)
        self._origin = os.lseek(fd, 0, os.SEEK_CUR) if self._kind == stat.S_IFREG else None
        self._begin()

    def _begin(self) -> None:
        self.kept, self.start = bytearray(), 0  # and the offset of that
        self.has_ended = self._is_exhausted = self._is_wanted = False
        self._peeked = self._received = 0

    @property
    def end(self) -> int:
        return self.start + len(self.kept)

    @property
    def is_ours(self) -> bool:
        """Whether it is for us to read just now."""
        return not (self._is_exhausted or self._peeked) and self.end - self._received < _MOST_KEPT

    def read(self) -> None:
        """Take what is there. The descriptor must be readable."""
        data = b"" if self._is_wanted else self._peek()
        self._peeked = len(data)
        with suppress(BlockingIOError):  # Another reader has been faster.
            data = data or self._take(_CHUNK)
            self.kept += data
            self._is_exhausted = not data
            self.has_ended = self._is_exhausted and self._can_end

    def confirm(self, received: int, is_read: bool) -> None:
        """Note how much the nodes have, and whether the job has read any."""
        if is_read:
            self._is_wanted, peeked, self._peeked = True, self._peeked, 0
            with suppress(BlockingIOError):
                if peeked and (taken := self._take(peeked)) != self.kept:
                    self.kept += taken  # Another reader has taken what was peeked at.
        self._received = max(received, self._received)
        if self._received > _MOST_KEPT:
            del self.kept[: self._received - self.start]
            self.start = self._received

    def rewind(self) -> None:
        """Begin again, for another attempt of the job. What was typed is not repeated."""
        if os.isatty(self.fd):
            self._begin()
        elif not self.start:
            self._received = 0
        elif self._origin is not None:
            os.lseek(self.fd, self._origin, os.SEEK_SET)
            self._begin()
        else:
            raise UsedUpError("an earlier attempt has used up stdin; give a file with --input")

    def _take(self, most: int) -> bytes:
        try:
            return os.read(self._reader, most)
        except ConnectionResetError:
            return b""

    def _peek(self) -> bytes:
        if self._kind == stat.S_IFREG:
            return os.pread(self.fd, select.PIPE_BUF, os.lseek(self.fd, 0, os.SEEK_CUR))
        if self._kind == stat.S_IFSOCK:  # as ksh and Node.js make for a pipe
            with socket.socket(fileno=os.dup(self.fd)) as copy, suppress(OSError):
                return copy.recv(select.PIPE_BUF, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        reading, writing = os.pipe()
        try:
            tee = getattr(ctypes.CDLL(None), "tee", None)  # which fails for all but a pipe
            most = ctypes.c_size_t(select.PIPE_BUF)
            size = tee(self.fd, writing, most, _SPLICE_F_NONBLOCK) if tee else 0
            return os.read(reading, size) if size > 0 else b""
        finally:
            os.close(reading)
            os.close(writing)
