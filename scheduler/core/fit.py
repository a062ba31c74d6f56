"""What would become of a submission now. It is made for real, but to a copy of the queue.

The copy is of one moment. Work on it comes in short steps, between which the real queue moves on.
"""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from skerry.jobspec import jobid
from skerry.scheduler.core.arrivals import Arrivals
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.core.transitions import Transitions
from skerry.scheduler.core.waiting import why_waiting
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.dependencies import SINGLETON, jobs_among
from skerry.scheduler.queue.groups import joint_request
from skerry.scheduler.why.explainer import Explainer

FIRST_ID = 2**64 - 2**20  # for jobs that are only tried: they are newer than any
_ELSEWHERE = -1
_ID = re.compile(rf"\bf\w{{{len(jobid.encode(FIRST_ID)) - 1}}}\b")


class Trial(NamedTuple):
    """What would become of one job."""

    status: Literal["fits", "busy", "unsatisfiable"]
    allocation: Allocation | None = None
    reason: Reason | None = None


class DryRun:
    """A submission to a copy of the queue, in a table of its own, so that it can change no job."""

    def __init__(self, real: JobTable, submitted: JobsSubmitted, now: float) -> None:
        """Take the copy. Neither the table nor the jobs are ever changed."""
        self._submitted, self._now, jobs = submitted, now, submitted.jobs
        instance = real.instance_of(jobs[0])
        self._table = JobTable(instance.scheduler.freeze(now))
        self._table.top.is_closed = instance.is_closed
        self.cluster = self._table.cluster
        self._transitions = Transitions(self._table, Outbox(self._table))
        # A job that yields takes as long as the jobs that run inside it at this moment.
        self._graces = {
            owner: real.longest_grace(nested.owner)
            for owner, nested in real.nested.items()
            if nested.outer is instance and nested.owner.attributes.preemptible_after is not None
        }
        # Of the real jobs it needs only those that the new ones may wait for, oldest first.
        others = {each for job in jobs for each in jobs_among(job.dependencies)}
        parent, oldest = jobs[0].attributes.parent, real.dependencies.namesakes.oldest
        others.update(oldest(job) for job in jobs if SINGLETON in job.dependencies)
        for id in sorted(others & real.active.keys()):
            other = self._table.active[id] = _seen_from(parent, real.active[id])
            self._table.dependencies.namesakes.add([other])

    def steps(self) -> Iterator[Trial | None]:
        """Yield None after each step of the work, and then what would become of each job in turn.

        Jobs that would be refused are left out of the trial of the others.
        """
        asked = self._submitted.jobs
        refusals = yield from _refusals(self._table.top.explainer, asked)
        jobs = [_seen_from(job.attributes.parent, job) for job in asked]
        self._submit(jobs, refusals)
        started = yield from self._schedule({job.id for job in jobs if job.id not in refusals})
        numbered = enumerate(jobs, 1)
        names = {jobid.encode(job.id): f"jobspec {n} ({job.name})" for n, job in numbered}
        for job in jobs:
            if allocation := started.get(job.id):
                yield Trial("fits", allocation)
            elif reason := refusals.get(job.id) or job.reason:  # that of a failed dependency
                yield Trial("unsatisfiable", reason=_renamed(reason, names))
            else:
                reason = why_waiting(job, self._table, self._now)
                yield Trial("busy", reason=_renamed(reason, names))

    def _submit(self, jobs: Sequence[Job], refused: Mapping[int, Reason]) -> None:
        table, transitions = self._table, self._transitions
        # One that is refused stands aside, and whatever depends on it waits.
        table.active |= {job.id: job for job in jobs if job.id in refused}
        taken = [job for job in jobs if job.id not in refused]
        Arrivals(table, transitions).admit(JobsSubmitted(taken, self._submitted.outcomes))
        transitions.agenda.work_on_all()
        transitions.decide(table.dependencies.due(self._now), self._now)
        transitions.agenda.work_on_all()

    def _schedule(self, new: Set[int]) -> Generator[None, None, dict[int, Allocation]]:
        """Start all that would start, and return the allocations of the new jobs among them."""
        top, now, started = self._table.top, self._now, dict[int, Allocation]()
        while not top.is_closed:
            unseen = []
            while top.scheduler.has_work:
                if len(started) == len(new):
                    return started
                yield
                for job, allocation in top.scheduler.schedule(now, budget=1):
                    unseen.append(job)
                    if job.id in new:
                        started[job.id] = allocation
            # As in the core, a job is seen to start only after the pass and the look that follows.
            top.scheduler.preempt(now, self._grace_of)
            while top.scheduler.is_looking:
                yield
                top.scheduler.preempt(now, self._grace_of)
            for job in unseen:
                yield
                self._transitions.decide(self._table.dependencies.job_starts(job), now)
            self._transitions.agenda.work_on_all()
            if top.scheduler.next_due != 0:
                break
            yield
        return started

    def _grace_of(self, job: Job) -> float:
        return self._graces.get(job.id, job.attributes.grace or 0)


def _refusals(
    explainer: Explainer, jobs: Sequence[Job]
) -> Generator[None, None, dict[int, Reason]]:
    refusals = {}
    for job in jobs:
        yield
        if reason := explainer.why_refused(job):
            refusals[job.id] = reason
    if not (together := jobs[0].attributes.together):
        return refusals
    if refusals:
        name = jobid.encode(next(iter(refusals)))
        message = f"it starts with {name}, which can never run here"
        reason = {"code": "group", "job": name, "message": message}
    else:
        request = joint_request([job.request for job in jobs], together)
        reason = explainer.why_refused(replace(jobs[0], request=request))
    return {job.id: refusals.get(job.id, reason) for job in jobs} if reason else {}


def _seen_from(owner: int, job: Job) -> Job:
    """Return a copy of the job, for a table that has that owner's instance as its top."""
    parent = 0 if job.attributes.parent == owner else _ELSEWHERE
    return replace(job, attributes=job.attributes._replace(parent=parent))


def _renamed(data: Any, names: Mapping[str, str]) -> Any:
    """Return the data with names for the ids of jobs that are only tried, which mean nothing."""
    if isinstance(data, str):
        return _ID.sub(lambda found: names.get(found[0], found[0]), data)
    if isinstance(data, list):
        return [_renamed(each, names) for each in data]
    if isinstance(data, dict):
        return {key: _renamed(value, names) for key, value in data.items()}
    return data
