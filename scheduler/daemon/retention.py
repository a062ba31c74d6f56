"""Deleting old jobs and their output, a little at a time."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from pathlib import Path

from skerry.scheduler.host.clock import Clock
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.node.launch.output import STREAMS, archive_directory, kept_path
from skerry.scheduler.store import ended
from skerry.scheduler.store.store import Store

log = logging.getLogger(__name__)

# Also the least that a job is kept, so that whoever waits for it sees its end.
_SWEEP_SECONDS = 5.0
_SAVE_SECONDS = 600.0  # the most of an idle daemon's time that a power cut takes off jobs' ages


class Retention:
    """Deletes the jobs that ended over `seconds` ago, and all but the last `jobs` to end.

    None goes while the daemon `is_behind`: after a restart, its dependants would need its result.
    """

    def __init__(
        self,
        store: Store,
        clock: Clock,
        state: Path,
        is_behind: Callable[[], bool],
        seconds: float | None,
        jobs: int | None,
    ) -> None:
        self._store, self._clock, self._state, self._is_behind = store, clock, state, is_behind
        self._seconds, self._jobs = inf if seconds is None else seconds, jobs
        self._done_with = 0  # no job that is still here ended by this append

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
        database, time_slice = self._store.database, TimeSlice()
        for _ in ended.finish_removal(database):
            await time_slice.pause()
        excess = ended.count(database) - self._jobs if self._jobs else 0
        while not self._is_behind() and (stretch := ended.after(database, self._done_with)):
            if jobs := self._due(stretch.jobs, excess):
                excess -= len(jobs)
                # Output goes first: that frees a full disk, and a crash leaves no orphaned file.
                await asyncio.to_thread(self._delete_output, jobs)
                for _ in ended.remove(database, jobs):
                    await time_slice.pause()
            if len(jobs) < len(stretch.jobs):
                self._done_with = stretch.jobs[len(jobs)].seq - 1
                return
            self._done_with = stretch.seq
            if time_slice.is_over:
                await time_slice.pause()

    def _due(self, jobs: list[ended.EndedJob], excess: int) -> list[ended.EndedJob]:
        """Return those of the jobs that are to go. The first `excess` need not be old."""
        for position, job in enumerate(jobs):
            kept_for = max(0 if position < excess else self._seconds, _SWEEP_SECONDS)
            if self._store.timebase.age(job.t_inactive, job.seq) < kept_for:
                return jobs[:position]
        return jobs

    def _delete_output(self, jobs: Iterable[ended.EndedJob]) -> None:
        for job in jobs:
            for stream in STREAMS:
                kept_path(self._state, job.id, stream).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(archive_directory(self._state, job.id))
