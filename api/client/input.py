"""Input for a channel, from a descriptor."""

import ctypes
import os
import select
import stat

_CHUNK = 1 << 20
_SPLICE_F_NONBLOCK = 2


class Input:
    """What a descriptor has for a job, kept until the job's nodes have it.

    Of a pipe or a file it only peeks at the beginning, until the job has read that.
    """

    def __init__(self, fd: int, *, can_end: bool = True) -> None:
        self.fd, self._can_end = fd, can_end
        self._origin = os.lseek(fd, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(fd).st_mode) else None
        self._is_consumed = False  # whether anything has been taken from the descriptor
        self._begin()

    def _begin(self) -> None:
        self.kept, self.start = bytearray(), 0  # and the offset of that
        self.has_ended = self._is_exhausted = self._is_wanted = False
        self._peeked = 0

    @property
    def end(self) -> int:
        return self.start + len(self.kept)

    @property
    def is_ours(self) -> bool:
        """Whether it is for us to read just now."""
        return not (self._is_exhausted or self._peeked)

    def read(self) -> None:
        """Take what is there. The descriptor must be readable."""
        data = b"" if self._is_wanted else self._peek()
        self._peeked = len(data)
        try:
            data = data or self._take()
        except BlockingIOError:  # Another reader has been faster.
            return
        self._is_consumed |= bool(data) and not self._peeked
        self.kept += data
        self._is_exhausted = not data
        self.has_ended = self._is_exhausted and self._can_end

    def confirm(self, received: int, is_read: bool) -> None:
        """Note how much the nodes have, and whether the job has read any."""
        if is_read and not self._is_wanted:
            self._is_wanted, peeked, self._peeked = True, self._peeked, 0
            # If another reader has taken it meanwhile, this one must not wait for more.
            if peeked and select.select([self.fd], [], [], 0)[0]:
                self._is_consumed = bool(os.read(self.fd, peeked))
        del self.kept[: max(received - self.start, 0)]
        self.start = max(received, self.start)

    def rewind(self) -> bool:
        """Begin again, for another attempt of the job. Return False if some is gone for good."""
        if self._origin is not None:
            os.lseek(self.fd, self._origin, os.SEEK_SET)
        self._begin()
        return self._origin is not None or not self._is_consumed

    def _take(self) -> bytes:
        try:
            return os.read(self.fd, _CHUNK)
        except ConnectionResetError:
            return b""

    def _peek(self) -> bytes:
        if self._origin is not None:
            return os.pread(self.fd, select.PIPE_BUF, os.lseek(self.fd, 0, os.SEEK_CUR))
        reading, writing = os.pipe()
        try:
            tee = getattr(ctypes.CDLL(None), "tee", None)  # which fails for all but a pipe
            most = ctypes.c_size_t(select.PIPE_BUF)
            size = tee(self.fd, writing, most, _SPLICE_F_NONBLOCK) if tee else 0
            return os.read(reading, size) if size > 0 else b""
        finally:
            os.close(reading)
            os.close(writing)
