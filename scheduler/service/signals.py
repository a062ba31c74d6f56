"""Sending a user's signal to running jobs, and finding out beforehand whether it would arrive.

A job that owns an instance is signaled together with all that run inside it.
"""

import asyncio
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from skerry.jobspec import hostlist, jobid
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import ForEach, JobSignaled, PartKey, open_parts
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.parts import Delivery, Miss
from skerry.scheduler.service.errors import ConflictError, NotApplicableError

_WARNINGS = signal.SIGUSR1, signal.SIGUSR2  # In an instance they end nothing that is not ready.
_PAUSES = 0.02, 0.1, 0.9  # seconds before further looks at a job that starts, as most soon have
_CAUSES: Mapping[Miss, str] = {
    "down": "it is out of touch on {}",
    "silent": "no answer has come from {}",
    "frozen": "it is frozen on {}, which has been out of touch",
    "starting": "it is still starting on {}",
    "outdated": "an earlier release of Skerry started it on {}, and cannot do that",
    "unrun": "no task is run on {} (--exec none)",
}


class Outcome(NamedTuple):
    """What has become of a signal to one job."""

    reached: Sequence[PartKey]
    missed: Mapping[Miss, Sequence[PartKey]]  # of the parts that have tasks, or will


class Signals:
    """Reaches the tasks of running jobs, on all their nodes."""

    def __init__(self, daemon: Daemon, table: JobTable, router: Router) -> None:
        self._daemon, self._table, self._router = daemon, table, router

    async def send(self, jobs: Sequence[Job], number: int, uid: int) -> dict[int, ConflictError]:
        """Log the signal and send it. Return why, for each job that has not had it everywhere.

        A job is left alone unless all of its nodes can be reached, so a refusal is safe to repeat.
        """
        outcomes = await self.probe(jobs)
        for pause in _PAUSES:
            if starting := [job for job, found in outcomes.items() if "starting" in found.missed]:
                await asyncio.sleep(pause)
                outcomes |= await self.probe(starting)
        refusals, targets = dict[int, ConflictError](), dict[Job, Sequence[PartKey]]()
        async for job, outcome in TimeSlice().paced(outcomes.items()):
            if refusal := self._refusal(job, outcome, "was not signaled"):
                refusals[job.id] = refusal
            else:
                targets[job] = outcome.reached
        if logged := sorted({part.job for parts in targets.values() for part in parts}):
            event = JobSignaled(logged[0], self._router.clock.wall(), uid, number)
            with suppress(StoreError):  # The line is kept for later, and so must come true.
                await self._daemon.apply(ForEach(logged, event))
        async for job, outcome in TimeSlice().paced((await self._deliver(targets, number)).items()):
            if refusal := self._refusal(job, outcome, "may not have got the signal everywhere"):
                refusals[job.id] = refusal
        return refusals

    async def probe(self, jobs: Iterable[Job]) -> dict[Job, Outcome]:
        """Return what would become of a signal to each of the jobs."""
        parts: dict[Job, list[PartKey]] = {job: [] for job in jobs}
        pairs = ((job, each) for job in parts for each in self._family(job))
        async for job, each in TimeSlice().paced(pairs):
            parts[job] += open_parts(each)
        return await self._deliver(parts, 0)

    def describe(self, miss: Miss, parts: Iterable[PartKey]) -> str:
        nodes = self._table.cluster.nodes
        ranks = sorted({part.rank for part in parts if part.rank < len(nodes)})
        return _CAUSES[miss].format(hostlist.encode(nodes[rank].name for rank in ranks))

    def _family(self, job: Job) -> Iterator[Job]:
        yield job
        if instance := self._table.nested.get(job.id):
            for inner in instance.running():
                yield from self._family(inner)

    async def _deliver(
        self, targets: Mapping[Job, Sequence[PartKey]], number: int
    ) -> dict[Job, Outcome]:
        deliveries: dict[PartKey, Delivery] = {}  # A job may be named beside its owner.
        async for job, parts in TimeSlice().paced(targets.items()):
            is_warning = job.attributes.nested and number in _WARNINGS
            for part in parts:
                if part.job == job.id or part not in deliveries:
                    deliveries[part] = Delivery(part, number, is_warning)
        misses, outcomes = await self._router.signal(deliveries.values()), {}
        async for job, parts in TimeSlice().paced(targets.items()):
            missed = defaultdict[Miss, list[PartKey]](list)
            for part in filter(misses.__contains__, parts):
                # In a busy instance some job is always starting. It counts as not there yet.
                if (miss := misses[part]) != "ended" and (miss != "starting" or part.job == job.id):
                    missed[miss].append(part)
            outcomes[job] = Outcome([part for part in parts if part not in misses], dict(missed))
        return outcomes

    def _refusal(self, job: Job, outcome: Outcome, result: str) -> ConflictError | None:
        if outcome.missed:
            causes = "; ".join(self.describe(*each) for each in outcome.missed.items())
            return ConflictError(f"job {jobid.encode(job.id)} {result}: {causes}")
        if not outcome.reached:
            return NotApplicableError(f"job {jobid.encode(job.id)} has no task left to signal")
        return None
