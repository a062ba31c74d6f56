"""Time as this process has lived it, so that nobody is blamed for silence while it was stalled."""

import asyncio
from collections.abc import Callable

_TICKS_A_TIMEOUT = 30


class HeartbeatClock:
    """Counts seconds in ticks. A tick that comes late counts for two at most."""

    def __init__(self, timeout: float) -> None:
        self.now = 0.0
        self.timeout = timeout  # the shortest time that it must be able to tell

    async def run(self, on_tick: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            tick, before = self.timeout / _TICKS_A_TIMEOUT, loop.time()
            await asyncio.sleep(tick)
            self.now += min(loop.time() - before, 2 * tick)
            on_tick()
