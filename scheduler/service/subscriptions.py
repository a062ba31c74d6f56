"""Requests that follow the store: waking them after a commit, and keeping them in their place."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache

from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.store.feed import Feed

_SHORTEST_SLICE, _LONGEST_SLICE = 0.002, 0.02  # seconds
_BUSY_SECONDS = 0.25  # after a commit; an idle daemon has nothing to save its time for
_BURST_SECONDS = 0.004  # of rest that readers may owe before they must take it


class Awaited:
    """Jobs whose ends one request waits for."""

    def __init__(self) -> None:
        self.active: set[int] = set()
        self.some_ended = asyncio.Event()

    def note(self, ended: set[int]) -> None:
        if ours := self.active & ended:
            self.active -= ours
            self.some_ended.set()

    async def all_ended(self) -> None:
        while self.active:
            self.some_ended.clear()
            await self.some_ended.wait()


class Following:
    def __init__(self, daemon: Daemon) -> None:
        self.feed = Feed(daemon.reader)
        self.streams: dict[asyncio.Event, str] = {}  # each one's user; set after every commit
        self._reader = daemon.reader
        self._awaited: set[Awaited] = set()
        self._seq = 0  # up to which they have heard
        self._one_at_a_time = asyncio.Lock()
        self._rested_at = self._committed_at = 0.0
        daemon.on_commit.append(self._after_commit)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[float]:
        """For a slice of reading. However many read, they take half a busy daemon's time at most.

        It gives the slice's length: as long as the daemon has just spent on other work, so that
        a reader keeps up with a daemon whose own turns are long.
        """
        async with self._one_at_a_time:
            owed, before = self._rested_at - time.monotonic(), time.thread_time()
            await asyncio.sleep(owed if owed > _BURST_SECONDS else 0)
            began, used = time.monotonic(), time.thread_time()
            yield min(max(used - before, _SHORTEST_SLICE), _LONGEST_SLICE)
            if began - self._committed_at < _BUSY_SECONDS:
                self._rested_at = max(self._rested_at, began) + 2 * (time.thread_time() - used)

    @contextmanager
    def awaiting(self) -> Iterator[Awaited]:
        if not self._awaited:
            self._seq = self.feed.last_seq()
        self._awaited.add(awaited := Awaited())
        try:
            yield awaited
        finally:
            self._awaited.remove(awaited)

    def _after_commit(self) -> None:
        self._committed_at = time.monotonic()
        for stream in self.streams:
            stream.set()
        if self._awaited:
            ended, self._seq = self._reader.ended_since(self._seq), self.feed.last_seq()
            for awaited in self._awaited if ended else ():
                awaited.note(ended)


@cache
def following(daemon: Daemon) -> Following:
    return Following(daemon)
