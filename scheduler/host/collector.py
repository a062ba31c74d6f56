"""Keeps Python's garbage collections short, however many jobs are in memory.

A collection stops the one thread for as long as it takes to scan every old object. So those are
*frozen*, and no longer scanned, whenever they have become many. A frozen object is still freed
with its last reference. Only cycles among them are not, and need a collection of everything.
"""

import asyncio
import gc
import sys
from collections.abc import Mapping, Sized

_YOUNG_OBJECTS = 30_000  # By default a third of a bulk submission goes on scanning what lives on.
_MOST_OLD_OBJECTS = 60_000  # With the young ones, a scan of some 20 ms.
_BLOCKS_A_JOB = 20
_LEAKED_BLOCKS = 1_000_000  # some 60 MB
_LOOK_SECONDS, _LOOKS = 60.0, 10  # No request holds its memory for so long.


async def keep_collections_short(jobs: Sized) -> None:
    """Run until canceled. Collect everything only if memory stays that `jobs` do not explain."""

    def unexplained() -> int:
        return max(sys.getallocatedblocks() - _BLOCKS_A_JOB * len(jobs), 0)

    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    gc.callbacks.append(_freeze_if_many)
    usual = least = sys.getallocatedblocks()
    looks = 0
    try:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            usual = max(min(usual, blocks := unexplained()), least)
            looks = looks + 1 if blocks > usual + _LEAKED_BLOCKS else 0
            if looks == _LOOKS:
                gc.unfreeze()
                gc.collect()
                usual, looks = unexplained(), 0
    finally:
        gc.callbacks.remove(_freeze_if_many)


def _freeze_if_many(phase: str, info: Mapping[str, int]) -> None:
    if phase == "stop" and info["generation"] and len(gc.get_objects(2)) > _MOST_OLD_OBJECTS:
        gc.freeze()
