"""Requests that follow the store: waking them after a commit, and bounding their work."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from skerry.scheduler.host.time_slice import Throttle
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import TooManyError
from skerry.scheduler.store.reader import Reader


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


class Subscriptions:
    """The open streams and waits. `on_commit` must be called after every commit."""

    def __init__(self, reader: Reader) -> None:
        self.throttle = Throttle()  # which all of them share
        self._reader = reader
        self._streams: dict[asyncio.Event, str] = {}  # each one's user
        self._awaited: set[Awaited] = set()
        self._seq = 0  # the last row of `events` that the waits know of

    def subscribe(self, user: str) -> asyncio.Event:
        """Return an event that is set after every commit, for as long as the present task runs."""
        if list(self._streams.values()).count(user) >= limits.USERS_EVENT_STREAMS:
            raise TooManyError(f"a user may have {limits.USERS_EVENT_STREAMS} streams open")
        if len(self._streams) >= limits.EVENT_STREAMS:
            raise TooManyError(f"the daemon serves {limits.EVENT_STREAMS:,} streams at most")
        task = asyncio.current_task()
        assert task is not None, "a stream is being opened outside any task"
        self._streams[committed := asyncio.Event()] = user
        task.add_done_callback(lambda _: self._streams.pop(committed))
        return committed

    @contextmanager
    def awaiting(self) -> Iterator[Awaited]:
        """Yield a set of jobs, from which each is taken out when it ends."""
        if not self._awaited:
            self._seq = self._reader.last_seq()
        self._awaited.add(awaited := Awaited())
        try:
            yield awaited
        finally:
            self._awaited.remove(awaited)

    def on_commit(self) -> None:
        self.throttle.note_busy()
        for stream in self._streams:
            stream.set()
        if self._awaited:
            ended, self._seq = self._reader.ended_since(self._seq), self._reader.last_seq()
            for awaited in self._awaited if ended else ():
                awaited.note(ended)
