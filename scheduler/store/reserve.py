"""Space set aside beside the database, so that a full disk can still record a cancel.

There are two reserves of one size. The first is allocated to SQLite's write-ahead log, beyond its
end. Commits grow into it and nothing is freed, so a job that floods the disk cannot take it. The
second is a file, which is given up piece by piece when the database itself must grow, or when the
file system cannot allocate beyond a file's end. No job is accepted unless both are whole.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PIECE = 64 << 10  # about two commits
LOG_HEADER = 32  # bytes, in SQLite's format
_MOST_BYTES = 16 << 20  # They record the cancels of some 30,000 jobs.
_DISK_DIVISOR = 8  # Each reserve takes at most an eighth of a small disk.
_HEADROOM = 4 * PIECE  # With less free, a job's launch could not be journaled.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

_FALLOC_FL_KEEP_SIZE = 1
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class Reserve:
    """The space set aside for the database that has this write-ahead log."""

    def __init__(self, log: Path) -> None:
        self._log, self._directory = log, str(log.parent)
        self._file, self._spare_log = log.with_name("reserve"), log.with_name("reserve.log")
        self._whole_up_to = -1  # the size of log up to which both are known to be whole

    def refill(self, log_size: int) -> bool:
        """Take back what space there is. Return whether all is whole, with room on the disk."""
        try:
            disk = os.statvfs(self._directory)
            has_room = disk.f_bavail * disk.f_frsize >= _HEADROOM
            if has_room and log_size <= self._whole_up_to:
                return True
            self.recheck()
            whole = _whole_size(disk)
            is_log_whole = self._allocate_log(log_size + _HEADROOM + whole)
            # Only trying tells: statvfs knows nothing of quotas, or of what root may use.
            is_file_whole = (has_room and self._size() >= whole) or self._grow(whole)
        except OSError:
            return True  # Whatever this is, a commit will say if it matters.
        if is_log_whole and is_file_whole:
            self._whole_up_to = log_size + _HEADROOM
        return is_log_whole and is_file_whole

    def recheck(self) -> None:
        """Make the next `refill` look at the files, which somebody may have deleted."""
        self._whole_up_to = -1

    def make_headroom(self) -> None:
        """Free space on a full disk for the files that a daemon and a shepherd start with."""
        with suppress(OSError):
            if self._file.stat().st_blocks * 512 < self._size() // 2:
                self._file.unlink()  # Copying has made it sparse, so it holds nothing.
        if not self.refill(0):
            self.release(2 * PIECE)

    def release(self, most: int) -> bool:
        """Give up so many bytes of the file. Return whether it had any."""
        self.recheck()
        with suppress(OSError):
            size = self._size()
            os.truncate(self._file, max(size - most, 0))
            # Half is claimed for the log at once, since whoever filled the disk would take all
            # within a millisecond. Where that cannot be done, the commit takes its chance.
            self._allocate_log(_allocated(self._log.stat()) + min(size, most) // 2)
            return size > 0
        return False

    @contextmanager
    def keeping_log(self) -> Iterator[None]:
        """Keep the log's space under another name, while SQLite closes and deletes the log."""
        with suppress(OSError):
            os.link(self._log, self._spare_log)
        yield
        with suppress(OSError):
            if self._log.exists():  # Its checkpoint has failed.
                self._spare_log.unlink()
            else:
                self._blank_spare_log()

    def reuse_log(self, *, is_wanted: bool) -> None:
        """Make the space that `keeping_log` kept an empty log, before SQLite looks for one."""
        with suppress(OSError):
            if is_wanted and not self._log.exists():
                self._blank_spare_log()  # A crash may have come before that.
                self._spare_log.rename(self._log)
            else:
                self._spare_log.unlink()

    def _blank_spare_log(self) -> None:
        with self._spare_log.open("r+b", buffering=0) as spare:
            # Without its header it has no frames, which would ruin a restored database.
            spare.write(bytes(LOG_HEADER))
            os.fsync(spare)
            if spare.seek(0, os.SEEK_END) > (whole := _whole_size(os.statvfs(self._directory))):
                spare.truncate(whole)

    def _allocate_log(self, end: int) -> bool:
        """Allocate the log's space up to `end`. Return False only for want of space."""
        with suppress(FileNotFoundError), self._log.open("r+b", buffering=0) as log:
            # If it fails, tmpfs frees the whole range, with what was allocated there before.
            start = _allocated(os.fstat(log.fileno()))
            if start < end and _fallocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, start, end - start):
                return ctypes.get_errno() not in _NO_SPACE
        return True

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._file.stat().st_size
        return 0

    def _grow(self, whole: int) -> bool:
        size, goal = self._size(), whole + _HEADROOM
        try:
            file = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            return error.errno not in _NO_SPACE
        try:
            step = goal - size
            while size < goal and step >= min(PIECE, goal - size):
                try:
                    os.posix_fallocate(file, size, step)
                    size += step
                    step = min(step, goal - size)
                except OSError as error:
                    if error.errno not in _NO_SPACE:
                        raise
                    step //= 2
        finally:
            try:
                os.ftruncate(file, min(size, whole))
            finally:
                os.close(file)
        return size >= goal


def _whole_size(disk: os.statvfs_result) -> int:
    return min(_MOST_BYTES, disk.f_blocks * disk.f_frsize // _DISK_DIVISOR or _MOST_BYTES)


def _allocated(file: os.stat_result) -> int:
    return max(file.st_size, file.st_blocks * 512)
