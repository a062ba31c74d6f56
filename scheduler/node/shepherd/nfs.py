"""Appending to a file on NFS that other machines append to.

A client writes at the end that it last heard of, so two can overwrite each other. Taking a lock
makes it ask again, and giving the lock back sends what it wrote.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from .journal import write_all
from .processes import now

_PATIENCE = 30.0  # The holder may be frozen, or be the job's own program.
_LONGEST_PAUSE = 0.1


def is_on_nfs(fd: int) -> bool:
    device = os.fstat(fd).st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with contextlib.suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if mount.split()[2] == number:
                return mount.partition(b" - ")[2].split()[0] in (b"nfs", b"nfs4")
    return False


def append(fd: int, data: bytes) -> bool:
    """Writes in any case. Returns whether the lock could be had."""
    is_locked = _lock(fd)
    try:
        write_all(fd, data)
        if is_locked:
            os.fdatasync(fd)  # The unlock would do it too, but not tell of a failure.
    finally:
        if is_locked:
            fcntl.lockf(fd, fcntl.LOCK_UN)
    return is_locked


def _lock(fd: int) -> bool:
    deadline, pause = now() + _PATIENCE, 0.001
    while now() < deadline:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        except OSError:  # The server has no locks.
            return False
        else:
            return True
    return False
