"""Time as this process has lived it, so that nobody is blamed for silence while it was stalled."""

import asyncio
import time
from collections.abc import Callable

_TICKS_A_TIMEOUT = 30


class HeartbeatClock:
    def __init__(self, timeout: float) -> None:
        self.now = 0.0
        self.timeout = timeout  # the shortest time that it must be able to tell

    async def run(self, on_tick: Callable[[], None]) -> None:
        while True:
            tick, before = self.timeout / _TICKS_A_TIMEOUT, time.monotonic()
            await asyncio.sleep(tick)
            self.now += min(time.monotonic() - before, 2 * tick)
            on_tick()
