"""The process's own memory, and giving back to the system what it no longer needs."""

import asyncio
import ctypes
import gc
import mmap
import time
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path

_LOOK_SECONDS = 0.25
_QUIET_SHARE = 0.1  # of a CPU
_MOST_LOOKS = 240  # that a busy process puts it off for
_MANY_BYTES = 8 << 20
_MANY_JOBS = 2000
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


async def give_memory_back(jobs: Sized) -> None:
    """Run until canceled. Act in the first quiet after its size has changed, or `jobs` halved."""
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
                _trim()
                size, most_jobs = resident_bytes(), len(jobs)


def _trim() -> None:
    # This empties Python's lists of spare objects, each of which can pin a megabyte. It is short,
    # since `collector` has frozen most objects.
    gc.collect()
    if _malloc_trim:
        _malloc_trim(0)
