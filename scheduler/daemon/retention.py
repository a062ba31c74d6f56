"""Deleting old jobs and their output, a little at a time."""

import asyncio
import logging
from collections.abc import Iterable
from math import inf
from pathlib import Path

from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.node.launch.output import STREAMS, kept_path
from skerry.scheduler.store import ended
from skerry.scheduler.store.store import Store

log = logging.getLogger(__name__)

# Also the least that a job is kept, so that whoever waits for it sees its end.
_SWEEP_SECONDS = 5.0
_BATCH = 500
_SAVE_SECONDS = 600.0  # the most of an idle daemon's time that a power cut takes off jobs' ages


class Retention:
    """Deletes the jobs that ended over `seconds` ago, and all but the last `jobs` to end."""

    def __init__(
        self, store: Store, clock: Clock, state: Path, seconds: float | None, jobs: int | None
    ) -> None:
        self._store, self._clock, self._state = store, clock, state
        self._seconds, self._jobs = inf if seconds is None else seconds, jobs
        self._done_with = 0  # no job that is still here ended by this row of `events`

    async def run(self) -> None:
        saved_at = self._clock.monotonic()
        while True:
            try:
                await self._sweep()
                if self._clock.monotonic() - saved_at > _SAVE_SECONDS:
                    saved_at = self._clock.monotonic()
                    self._store.timebase.save()
            except (StoreError, OSError) as error:
                log.error("cannot delete old jobs: %s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        database = self._store.database
        excess = ended.count(database) - self._jobs if self._jobs else 0
        while jobs := self._due(excess):
            excess -= len(jobs)
            # Output goes first: that frees a full disk, and a crash leaves no file without a job.
            await asyncio.to_thread(self._delete_output, jobs)
            ended.remove(database, jobs)

    def _due(self, excess: int) -> list[ended.EndedJob]:
        """Return the next jobs to delete, of which the first `excess` need not be old."""
        jobs = ended.after(self._store.database, self._done_with, _BATCH)
        self._done_with = jobs[0].seq - 1 if jobs else self._store.reader.last_seq()
        for position, job in enumerate(jobs):
            kept_for = max(0 if position < excess else self._seconds, _SWEEP_SECONDS)
            if self._store.timebase.age(job.t_inactive, job.seq) < kept_for:
                return jobs[:position]
        return jobs

    def _delete_output(self, jobs: Iterable[ended.EndedJob]) -> None:
        for job in jobs:
            for stream in STREAMS:
                kept_path(self._state, job.id, stream).unlink(missing_ok=True)
