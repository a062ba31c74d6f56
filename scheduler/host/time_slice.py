"""Slicing work that grows with the queue or the cluster, so that it never stalls the one thread.

These measure real work, and so read the machine's own clocks even where a test drives the daemon's.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from math import inf
from time import monotonic, thread_time
from typing import TypeVar

_Item = TypeVar("_Item")

_SHORTEST_SLICE, _LONGEST_SLICE = 0.002, 0.02  # seconds
_BUSY_SECONDS = 0.25  # after a commit; an idle daemon has nothing to save its time for
_BURST_SECONDS = 0.004  # of rest that readers may owe before they must take it


class TimeSlice:
    """How long one piece of work may hold its thread: `seconds` at a stretch, `budget` in all.

    The budget is CPU time, so that nobody is refused because the machine is busy.
    """

    __slots__ = ("_budget", "_ends_at", "_resumed_at", "_seconds", "has_paused")

    def __init__(self, seconds: float = _LONGEST_SLICE, *, budget: float = inf) -> None:
        self._seconds, self._budget = seconds, budget
        self.has_paused = False  # If so, others have run, and what was read earlier may be stale.
        self._resumed_at = thread_time() if budget < inf else 0.0  # It takes a system call.
        self._ends_at = monotonic() + seconds

    @property
    def is_over(self) -> bool:
        """Whether the present stretch has lasted its time. It is cheap enough for every item."""
        return monotonic() > self._ends_at

    @property
    def is_exhausted(self) -> bool:
        """Whether the work has used its whole budget. It takes a system call."""
        return thread_time() - self._resumed_at > self._budget

    def renew(self) -> None:
        """Begin the next stretch without a pause, as work in a thread of its own does."""
        self._ends_at = monotonic() + self._seconds

    async def pause(self) -> None:
        """Let the event loop's other work run, and then begin the next stretch."""
        self._budget -= thread_time() - self._resumed_at
        await asyncio.sleep(0)
        self.has_paused, self._resumed_at = True, thread_time()
        self.renew()

    async def pause_if_long(self) -> None:
        """Pause before a step that cannot be sliced, if the work has proved to be large."""
        if self.has_paused or self.is_over:
            await self.pause()

    async def paced(self, items: Iterable[_Item]) -> AsyncIterator[_Item]:
        """Yield the items, which may each take work, with a pause wherever a stretch is over."""
        for item in items:
            yield item
            if self.is_over:
                await self.pause()

    async def batches(self, items: Sequence[_Item], size: int) -> AsyncIterator[Sequence[_Item]]:
        """Yield the items `size` at a time, with a pause wherever a stretch is over."""
        for first in range(0, len(items), size):
            if first and self.is_over:
                await self.pause()
            yield items[first : first + size]


class Throttle:
    """Hands time slices to readers, who together get at most half of a busy daemon's time."""

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._rested_at = self._busy_at = -inf

    def note_busy(self) -> None:
        """Record that the daemon has just had work of its own."""
        self._busy_at = monotonic()

    @asynccontextmanager
    async def slice(self) -> AsyncIterator[TimeSlice]:
        """Wait for a slice as long as the daemon has just spent on other work.

        A reader thus keeps up with a daemon whose own turns are long.
        """
        async with self._one_at_a_time:
            owed, before = self._rested_at - monotonic(), thread_time()
            await asyncio.sleep(owed if owed > _BURST_SECONDS else 0)
            began, used = monotonic(), thread_time()
            yield TimeSlice(min(max(used - before, _SHORTEST_SLICE), _LONGEST_SLICE))
            if began - self._busy_at < _BUSY_SECONDS:
                self._rested_at = max(self._rested_at, began) + 2 * (thread_time() - used)
