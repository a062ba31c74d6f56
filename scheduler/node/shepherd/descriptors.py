"""Room for the shepherd's own descriptors.

Its soft limit on open files is left alone, since tasks inherit it.
"""

import fcntl
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from . import limits

_LOW = 256


@contextmanager
def up_to_the_hard_limit() -> Iterator[int]:
    """Gives the soft limit that holds otherwise."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    before = limits.apply({resource.RLIMIT_NOFILE: hard})
    try:
        yield before[resource.RLIMIT_NOFILE]
    finally:
        limits.apply(before)


def out_of_the_way(fd: int) -> int:
    """Moves one that is kept for long above the usual soft limit, if low numbers are scarce."""
    if fd < _LOW:
        return fd
    with up_to_the_hard_limit() as soft:
        try:
            moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(soft, 1024))
        except OSError:
            return fd
    os.close(fd)
    return moved
