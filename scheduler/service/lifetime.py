"""Use cases of whoever runs a private instance, as `skerry start` does: to await and to end it."""

import asyncio
from collections.abc import Mapping

from skerry.scheduler.core import leftovers
from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.events import ForEach, InstanceEnding, JobCanceled
from skerry.scheduler.model.job import USUAL_GRACE

_POLL_SECONDS = 0.01


class LifetimeService:
    """Tells how the top instance's jobs stand, and ends them. No route offers it."""

    def __init__(self, daemon: Daemon, core: Core, clock: Clock) -> None:
        self._daemon, self._core, self._table, self._now = daemon, core, core.table, clock.wall
        self.crashed, self.warn_all = daemon.crashed, daemon.warn_all

    @property
    def active(self) -> int:
        """How many jobs have not ended, at any depth."""
        return len(self._table.active)

    @property
    def cluster(self) -> Cluster:
        return self._table.cluster

    @property
    def down(self) -> Mapping[int, str]:
        """Why each node that is down is, by rank."""
        return self._core.scheduler.view.resources.down

    @property
    def is_closed(self) -> bool:
        """Whether it starts no more jobs."""
        return self._table.top.is_closed

    def time_left(self) -> float:
        """Return the seconds until its jobs must be stopped, which may be infinite."""
        return self._table.stops_at() - self._now()

    def longest_grace(self) -> float:
        running = map(self._table.active.__getitem__, self._table.running())
        return max([USUAL_GRACE, *(job.attributes.grace or 0 for job in running)])

    def is_stalled(self) -> bool:
        """Return whether nothing runs, and what waits is held, or too long, big or late."""
        due, jobs = self._core.next_tick(), self._table.active.values()
        is_quiet = due is None or due > self._table.end_of(0)
        # A node that was unfit to start a job may be well again in a moment.
        return is_quiet and not any(job.allocation or job.is_void for job in jobs)

    def verdict(self) -> tuple[int, str | None]:
        """Return the worst exit code of the jobs that fail its script, and words that name them."""
        if failures := leftovers.counted((self._table.top.failures or {}).values()):
            return max(each.exit_code for each in failures), leftovers.describe_failures(failures)
        return 0, None

    def interrupt(self, why: str) -> None:
        """Have its jobs stopped before anything more is heard of them."""
        self._daemon.post(InstanceEnding(self._now(), why))

    async def leave_only_on_end(self) -> int | None:
        """Cancel all jobs but the on-end jobs, and return how many; or None if none is such."""
        jobs = [job for job in self._table.active.values() if not job.attributes.parent]
        others = [job for job in jobs if not job.attributes.on_end_of]
        if len(others) == len(jobs):
            return None
        # Those that wait go first, or they would start on what the running ones give up.
        others.sort(key=lambda job: (job.allocation is not None, -job.id))
        cancel = JobCanceled(0, self._now(), jobs[0].uid, jobs[0].attributes.user, within=0)
        await self._daemon.apply(ForEach([job.id for job in others], cancel))
        return len(others)

    async def end(self, why: str) -> None:
        """Stop its jobs, and return once they are gone."""
        await self._daemon.apply(InstanceEnding(self._now(), why))
        await self.until_idle()

    async def until_idle(self) -> None:
        """Return once nothing runs on any node that is up."""
        table = self._table
        while any(
            rank not in self.down
            for job in table.running()
            for rank in table.active[job].open_ranks or ()
        ):
            await asyncio.sleep(_POLL_SECONDS)
