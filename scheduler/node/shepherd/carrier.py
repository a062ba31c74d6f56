"""The output that the shepherd copies itself. A part that writes much gets a relay instead."""

import os
import select
from collections.abc import Callable

from .descriptors import out_of_the_way
from .relay import CHUNK, PIPEFUL, Channel, Dropped

_MUCH = 1 << 20  # bytes


class Outlet:
    """One part's pipes."""

    def __init__(self, warn: Callable[[Dropped], None], on_flood: Callable[[], None]) -> None:
        self.channels: dict[int, Channel] = {}
        self.warn = warn
        self.on_flood = on_flood
        self.carried = 0


class Carrier:
    def __init__(self) -> None:
        self.poller = select.epoll()
        # Most short jobs are over before their pipes are watched, which then wake nobody.
        self.unwatched: dict[int, Outlet] = {}
        self._watched: dict[int, Outlet] = {}

    def add(self, outlet: Outlet, channels: dict[int, Channel]) -> None:
        for low, channel in channels.items():
            pipe = out_of_the_way(low)
            if channel.target >= 0:
                channel.target = out_of_the_way(channel.target)
            outlet.channels[pipe] = channel
            self.unwatched[pipe] = outlet

    def watch(self) -> None:
        for pipe in self.unwatched:
            self.poller.register(pipe, select.EPOLLIN)
        self._watched |= self.unwatched
        self.unwatched.clear()

    def carry(self) -> None:
        for pipe, _ in self.poller.poll(0):
            if outlet := self._watched.get(pipe):
                if not self._copy(outlet, pipe):
                    self._close(outlet, pipe)
                elif outlet.carried > _MUCH:
                    outlet.carried = 0
                    outlet.on_flood()

    def drain(self, outlet: Outlet) -> None:
        """Takes what is in the pipes, and does not wait for any writer outside the job."""
        for pipe in outlet.channels:
            os.set_blocking(pipe, False)
            enough = outlet.carried + PIPEFUL
            while self._copy(outlet, pipe) == CHUNK and outlet.carried < enough:
                pass
        self.release(outlet)

    def release(self, outlet: Outlet) -> None:
        for pipe in list(outlet.channels):
            self._close(outlet, pipe)

    def _copy(self, outlet: Outlet, pipe: int) -> int:
        try:
            chunk = os.read(pipe, CHUNK)
        except BlockingIOError:
            return 0
        outlet.carried += len(chunk)
        channel = outlet.channels[pipe]
        was_closed = channel.target < 0
        if dropped := channel.take(chunk):
            outlet.warn(dropped)
        if was_closed and channel.target >= 0:
            channel.target = out_of_the_way(channel.target)
        return len(chunk)

    def _close(self, outlet: Outlet, pipe: int) -> None:
        if not self.unwatched.pop(pipe, None):
            del self._watched[pipe]
            self.poller.unregister(pipe)
        os.close(pipe)
        if dropped := outlet.channels.pop(pipe).close():
            outlet.warn(dropped)
