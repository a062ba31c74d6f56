"""Use cases about the daemon itself: backups and metrics."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import BinaryIO

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.metrics import Counters
from skerry.scheduler.fleet.hub.hub import Hub
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.store.backup import Backups

_CHUNK_BYTES = 256 << 10


class OperationsService:
    """Serves those who run the daemon."""

    def __init__(
        self, table: JobTable, counters: Counters, hub: Hub, backups: Backups, clock: Clock
    ) -> None:
        self._table, self._counters, self._hub = table, counters, hub
        self._backups, self._clock = backups, clock

    async def backup(self, caller: Caller) -> tuple[int, AsyncIterator[bytes]]:
        """Return the size and the content of a consistent copy of the database."""
        caller.require_admin("take a backup")
        copy = await self._backups.make()
        return os.fstat(copy.fileno()).st_size, _chunks(copy)

    async def metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        from skerry.scheduler.service import metrics  # An unscraped daemon never loads Prometheus.

        return await metrics.scrape(self._table, self._counters, self._hub, self._clock.wall())


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
