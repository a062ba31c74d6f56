"""The process's own memory, and giving back to the system what it no longer needs."""

import asyncio
import ctypes
import gc
import mmap
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from pathlib import Path

_LOOK_SECONDS = 0.25
_QUIET_SHARE = 0.1  # of a CPU
_MOST_LOOKS = 240  # that a busy process puts it off for
_MANY_BYTES = 8 << 20
_MANY_JOBS = 2000
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def share_one_arena() -> None:
    """Call this before any thread starts. glibc never trims the top of a thread's own arena."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


async def give_memory_back(jobs: Sized, shrink: Callable[[], None]) -> None:
    """Run until canceled. Act in the first quiet after its size has changed, or `jobs` halved.

    `shrink` frees what the caller's own tables no longer need.
    """
    size, most_jobs, cpu, looks = resident_bytes(), 0, time.process_time(), 0
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        most_jobs, looks = max(most_jobs, len(jobs)), looks + 1
        is_busy = (now := time.process_time()) - cpu > _QUIET_SHARE * _LOOK_SECONDS
        cpu = now
        if is_busy and looks < _MOST_LOOKS:
            continue
        looks = 0
        with suppress(OSError):  # as when there is no descriptor to spare
            if abs(resident_bytes() - size) > _MANY_BYTES or most_jobs > 2 * len(jobs) + _MANY_JOBS:
                shrink()
                _trim()
                size, most_jobs = resident_bytes(), len(jobs)


def _trim() -> None:
    # This empties Python's lists of spare objects, each of which can pin a megabyte. It is short,
    # since `collector` has frozen most objects.
    gc.collect()
    if _IS_GLIBC:
        _libc.malloc_trim(0)
