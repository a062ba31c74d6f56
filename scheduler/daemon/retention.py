"""Deleting old jobs and their output, a little at a time."""

import asyncio
import logging
import sqlite3
from collections.abc import Iterable
from functools import partial
from math import inf
from pathlib import Path

from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.node.launch.output import kept_path
from skerry.scheduler.store.database import commit_with_reserve
from skerry.scheduler.store.store import Store

log = logging.getLogger(__name__)

# Also the least that a job is kept, so that whoever waits for it sees its end.
_SWEEP_SECONDS = 5.0
_BATCH = 500
_MARK_SECONDS = 600.0  # the most of an idle daemon's time that a power cut takes off jobs' ages


class Retention:
    def __init__(
        self, store: Store, clock: Clock, state: Path, seconds: float | None, jobs: int | None
    ) -> None:
        self._store, self._reader = store, store.reader
        self._clock = clock
        self._state = state
        self._seconds = inf if seconds is None else seconds
        self._jobs = jobs
        self._done_with = 0  # no job that is still here ended by this row of `events`

    async def run(self) -> None:
        marked = self._clock.monotonic()
        while True:
            try:
                await self.sweep()
                if self._clock.monotonic() - marked > _MARK_SECONDS:
                    marked = self._clock.monotonic()
                    self._store.timebase.save()
            except (StoreError, OSError) as error:
                log.error("cannot delete old jobs: %s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def sweep(self) -> None:
        excess = self._reader.count_ended() - self._jobs if self._jobs else 0
        while rows := self._due(excess):
            excess -= len(rows)
            # Output goes first: that frees a full disk, and a crash leaves no file without a job.
            await asyncio.to_thread(self._delete_output, [row["id"] for row in rows])
            commit_with_reserve(self._store.database, partial(self._store.writer.remove_jobs, rows))

    def _due(self, excess: int) -> list[sqlite3.Row]:
        """The next to go, of which the first `excess` need not be old."""
        rows = self._reader.ends_after(self._done_with, _BATCH)
        self._done_with = rows[0]["seq"] - 1 if rows else self._reader.last_seq()
        for position, row in enumerate(rows):
            kept_for = max(0 if position < excess else self._seconds, _SWEEP_SECONDS)
            if self._store.timebase.age(row["t_inactive"], row["seq"]) < kept_for:
                return rows[:position]
        return rows

    def _delete_output(self, jobs: Iterable[int]) -> None:
        for job in jobs:
            kept_path(self._state, job, "stdout").unlink(missing_ok=True)
            kept_path(self._state, job, "stderr").unlink(missing_ok=True)
