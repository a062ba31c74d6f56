"""Keeps Python's garbage collections short, however many jobs are in memory.

A collection stops the one thread for as long as it takes to scan every old object. So those are
*frozen*, and no longer scanned, whenever they have become many. A frozen object is still freed
with its last reference. Only cycles among them are not, and need a collection of everything.
"""

import asyncio
import gc
from collections.abc import Mapping, Sized
from contextlib import suppress
from time import process_time

from skerry.scheduler.host.memory import resident_bytes

_YOUNG_OBJECTS = 20_000  # By default a third of a bulk submission goes on scanning what lives on.
_OLD_OBJECTS = 20_000  # With the young ones, a scan of some 20 ms if they are scattered.
_PERIOD_SECONDS = 0.1
_BYTES_A_JOB = 1500  # more than most take, lest a long queue look like a leak
_LEAKED_BYTES = 64 << 20
_LOOK_SECONDS, _LOOKS = 60.0, 10  # No request holds its memory for so long.


async def keep_collections_short(jobs: Sized) -> None:
    """Run until canceled. `jobs` are the active ones."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    gc.callbacks.append(_freeze_if_many)
    try:
        await asyncio.gather(_collect_the_young(), _collect_leaks(jobs))
    finally:
        gc.callbacks.remove(_freeze_if_many)


def spare_the_young() -> None:
    """Freeze all objects unscanned, since nearly all were just made for jobs, and will live on."""
    if _freeze_if_many in gc.callbacks:
        gc.freeze()


def _count_old() -> int:
    # In one call, so that no other thread runs while the list holds its objects. A tuple that it
    # was still filling would raise SystemError for having a second reference.
    return next(map(len, map(gc.get_objects, [2])))


def _freeze_if_many(phase: str, info: Mapping[str, int]) -> None:
    """Freeze the old objects, and sooner if this collection has left no garbage among them."""
    if phase == "stop" and (generation := info["generation"]):
        most = _OLD_OBJECTS // 2 if generation == 2 else _OLD_OBJECTS * 2
        if _count_old() > most:
            gc.freeze()


async def _collect_the_young() -> None:
    """Python's own count misses each new object that takes an old one's place, as in a cache."""
    collected_at = process_time()
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        if process_time() - collected_at > _PERIOD_SECONDS / 2 and gc.isenabled():
            young, collections, _ = gc.get_count()
            is_growing = collections or young > _OLD_OBJECTS // 2  # One scan then, and not two.
            gc.collect(2 if is_growing or _count_old() > _OLD_OBJECTS else 1)
            collected_at = process_time()


async def _collect_leaks(jobs: Sized) -> None:
    """Collect everything, but only when much memory stays that the jobs do not explain.

    That is counted in bytes, since a cycle of a few objects can hold a request's whole body.
    """

    def unexplained() -> int:
        return resident_bytes() - _BYTES_A_JOB * len(jobs)

    usual = least = max(unexplained(), 0)
    looks = 0
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with suppress(OSError):  # as when there is no descriptor to spare
            usual = max(min(usual, size := unexplained()), least)
            looks = looks + 1 if size > usual + _LEAKED_BYTES else 0
            if looks == _LOOKS:
                gc.unfreeze()
                gc.collect()
                usual, looks = size, 0  # The next look lowers it by what has been freed.
