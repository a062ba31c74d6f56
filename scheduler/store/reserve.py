"""Space set aside beside the database, so that a full disk can still record a cancel.

The reserve is a file, and its size is all its state. New jobs never get any of it.
"""

import ctypes
import errno
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import transaction

_MOST_BYTES = 16 << 20  # It records the cancels of some 30,000 jobs.
_SHARE = 8  # of a small disk, at most one part in so many
_PIECE = 64 << 10  # about two commits
_HEADROOM = 4 * _PIECE  # With less free, a job's launch could not be journaled.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

_FALLOC_FL_KEEP_SIZE = 1
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

_Result = TypeVar("_Result")


def path_of(database: sqlite3.Connection) -> Path:
    return Path(database.execute("PRAGMA database_list").fetchone()[2])


class Reserve:
    def __init__(self, database: sqlite3.Connection) -> None:
        file = path_of(database)
        self._path, self._log = file.with_name("reserve"), file.with_name(f"{file.name}-wal")

    def refill(self) -> bool:
        """Takes back what it can. Returns whether it is whole, with room to spare on the disk."""
        try:
            disk = os.statvfs(self._path.parent)
            whole = min(_MOST_BYTES, disk.f_blocks * disk.f_frsize // _SHARE or _MOST_BYTES)
            if self._size() >= whole and disk.f_bavail * disk.f_frsize >= _HEADROOM:
                return True
            # Only trying tells: statvfs knows nothing of quotas, or of what root may use.
            return self._grow(whole)
        except OSError:
            return True  # Whatever this is, a commit will say if it matters.

    def make_headroom(self) -> None:
        """For the files that a daemon and a shepherd write as they start."""
        with suppress(OSError):
            if self._path.stat().st_blocks * 512 < self._size() // 2:
                self._path.unlink()  # Copying has made it sparse, so it holds nothing.
        if not self.refill():
            self.release(2 * _PIECE)

    def release(self, most: int) -> bool:
        """Returns whether there was any."""
        with suppress(OSError), self._log.open("r+b") as log:
            size, end = self._size(), log.seek(0, os.SEEK_END)
            os.truncate(self._path, max(size - most, 0))
            # Half is claimed for SQLite's log at once, since whoever filled the disk would take
            # all within a millisecond. Where that cannot be done, the commit takes its chance.
            _fallocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, end, min(size, most) // 2)
            return size > 0
        return False

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _grow(self, whole: int) -> bool:
        size, goal = self._size(), whole + _HEADROOM
        try:
            file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            return error.errno not in _NO_SPACE
        try:
            step = goal - size
            while size < goal and step >= min(_PIECE, goal - size):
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


def insist(database: sqlite3.Connection, write: Callable[[], _Result]) -> _Result:
    """Calls `write` in a transaction, and again with more of the reserve while that fails."""
    piece = 0
    while True:
        try:
            with transaction(database):
                return write()
        except StoreError:
            if piece and not Reserve(database).release(piece):
                raise
        piece = 2 * (piece or _PIECE)
        # After a checkpoint, SQLite writes over its log from the start, which needs no space.
        with suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
