"""What would become of a submission now. It is made for real, but to a copy of the queue."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from skerry.jobspec import jobid
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.core.transitions import Transitions
from skerry.scheduler.core.waiting import why_waiting
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Job, Outcome
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.dependencies import SINGLETON, jobs_among
from skerry.scheduler.queue.groups import joint_request

FIRST_ID = 2**64 - 2**20  # for jobs that are only tried: they are newer than any
_ELSEWHERE = -1
# The copy may first have to schedule the real jobs anew, which the daemon does in slices.
_SECONDS_FOR_OTHERS = 0.25
_ID = re.compile(rf"\bf\w{{{len(jobid.encode(FIRST_ID)) - 1}}}\b")


class Trial(NamedTuple):
    """What would become of one job."""

    status: Literal["fits", "busy", "unsatisfiable"]
    allocation: Allocation | None = None
    reason: Reason | None = None


def try_together(
    table: JobTable,
    submitted: JobsSubmitted,
    now: float,
    pace: Callable[[int], None] = lambda _: None,
    clock: Callable[[], float] = lambda: 0.0,
) -> list[Trial]:
    """Return what would become of each job. Neither the table nor the jobs are changed.

    Jobs that would be refused are left out of the trial of the others.
    `pace` is called between steps with a job's position, and may raise if it all takes too long.
    `clock` limits the work that goes on other jobs.
    """
    jobs = submitted.jobs
    instance = table.instance_of(jobs[0])
    refusals = _refusals(instance, jobs, pace)
    dry_run = _DryRun(table, instance, jobs, now)
    dry_run.submit(refusals, submitted.outcomes)
    dry_run.run(pace, clock)
    numbered = enumerate(jobs, 1)
    names = {jobid.encode(job.id): f"jobspec {n} ({job.attributes.name})" for n, job in numbered}
    trials = []
    for position, job in enumerate(dry_run.jobs):
        pace(position)
        if allocation := dry_run.started.get(job.id):
            trials.append(Trial("fits", allocation))
        elif reason := refusals.get(job.id) or job.reason:  # which is that of a failed dependency
            trials.append(Trial("unsatisfiable", reason=_renamed(reason, names)))
        else:
            reason = why_waiting(job, dry_run.table, now)
            trials.append(Trial("busy", reason=_renamed(reason, names)))
    return trials


def _refusals(
    instance: Instance, jobs: Sequence[Job], pace: Callable[[int], None]
) -> dict[int, Reason]:
    refusals = {}
    for position, job in enumerate(jobs):
        pace(position)
        if reason := instance.explainer.why_refused(job):
            refusals[job.id] = reason
    if not (together := jobs[0].attributes.together):
        return refusals
    if refusals:
        name = jobid.encode(next(iter(refusals)))
        message = f"it starts with {name}, which can never run here"
        reason = {"code": "group", "job": name, "message": message}
    else:
        request = joint_request([job.request for job in jobs], together)
        reason = instance.explainer.why_refused(replace(jobs[0], request=request))
    return {job.id: refusals.get(job.id, reason) for job in jobs} if reason else {}


class _DryRun:
    """A copy of the queue, at the top of a table of its own, so that it can reach no real job."""

    def __init__(self, real: JobTable, instance: Instance, jobs: Sequence[Job], now: float) -> None:
        self._real, self._now = real, now
        self.table = JobTable(instance.scheduler.copy(now))
        self.table.top.is_closed = instance.is_closed
        self._transitions = Transitions(self.table, Outbox(self.table))
        self.jobs = [_seen_from(job.attributes.parent, job) for job in jobs]
        self._new = {job.id for job in jobs}
        self.started: dict[int, Allocation] = {}  # of those
        self._unseen: list[Job] = []  # any that have started, but whose dependants do not know it
        # Of the real jobs it needs only those that the new ones may wait for, oldest first.
        others = {each for job in jobs for each in jobs_among(job.dependencies)}
        parent, oldest = jobs[0].attributes.parent, real.dependencies.oldest_namesake
        others.update(oldest(job) for job in jobs if SINGLETON in job.dependencies)
        for id in sorted(others & real.active.keys()):
            other = self.table.active[id] = _seen_from(parent, real.active[id])
            self.table.dependencies.namesakes.add(other.attributes, [id])

    def submit(self, refused: Mapping[int, Reason], outcomes: Mapping[int, Outcome]) -> None:
        table, transitions = self.table, self._transitions
        # One that is refused stands aside, and whatever depends on it waits.
        table.active |= {job.id: job for job in self.jobs if job.id in refused}
        jobs = [job for job in self.jobs if job.id not in refused]
        transitions.admit(JobsSubmitted(jobs, outcomes))
        transitions.propagate()
        transitions.decide(table.dependencies.due(self._now), self._now)
        transitions.propagate()

    def run(self, pace: Callable[[int], None], clock: Callable[[], float]) -> bool:
        """Return whether the new jobs' fate was decided before the time for the others ran out."""
        queue, left = self.table.top.scheduler.view, _SECONDS_FOR_OTHERS
        while left > 0:
            first, began = queue.next_to_try, clock()
            if not self._step() or len(self.started) == len(self.jobs):
                return True
            pace(len(self.started))
            if first is None or first.id not in self._new or queue.next_to_try is first:
                left -= clock() - began
        return False

    def _step(self) -> bool:
        """Do as little as the scheduler can do at once. Return False if no more is to be done."""
        top, now = self.table.top, self._now
        if top.is_closed:
            return False
        # As in the core, a job is seen to start only after the pass, and the look that follows it.
        if top.scheduler.has_work:
            for job, allocation in top.scheduler.schedule(now, budget=1):
                if job.id in self._new:
                    self.started[job.id] = allocation
                self._unseen.append(job)
            return True
        top.scheduler.preempt(now, self._real.longest_grace)
        newly, self._unseen = self._unseen, []
        for job in newly:
            self._transitions.decide(self.table.dependencies.job_starts(job), now)
        self._transitions.propagate()
        return top.scheduler.has_work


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
