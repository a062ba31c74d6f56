"""Use cases about the daemon itself: backups and metrics."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import BinaryIO

from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.service.caller import Caller
from skerry.scheduler.service.nodes import Fleet
from skerry.scheduler.store.backup import Backups

_CHUNK_BYTES = 256 << 10


class OperationsService:
    """Serves those who run the daemon."""

    def __init__(self, daemon: Daemon, fleet: Fleet, backups: Backups, clock: Clock) -> None:
        self._daemon, self._fleet, self._backups, self._clock = daemon, fleet, backups, clock

    async def backup(self, caller: Caller) -> tuple[int, AsyncIterator[bytes]]:
        """Return the size and the content of a consistent copy of the database."""
        caller.require_admin("take a backup")
        copy = await self._backups.make()
        return os.fstat(copy.fileno()).st_size, _chunks(copy)

    async def metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        from skerry.scheduler.service import metrics  # An unscraped daemon never loads Prometheus.

        return await metrics.scrape(self._daemon, self._fleet, self._clock.wall())


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
