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
# The copy may first have to redo the plan for the real jobs, which the daemon does in slices.
_SECONDS_FOR_OTHERS = 0.25
_ID = re.compile(rf"\bf\w{{{len(jobid.encode(FIRST_ID)) - 1}}}\b")
_NOT_REACHED: Reason = {
    "code": "unplanned",
    "estimated_start": None,
    "message": "enough is free, but the jobs ahead of it are still to be planned, and may take it",
}


class Trial(NamedTuple):
    status: Literal["fits", "busy", "unsatisfiable"]
    allocation: Allocation | None = None
    reason: Reason | None = None


def try_together(
    roster: JobTable,
    submitted: JobsSubmitted,
    now: float,
    pace: Callable[[int], None] = lambda _: None,
    clock: Callable[[], float] = lambda: 0.0,
) -> list[Trial]:
    """Changes neither the roster nor the jobs. Those that would be refused are left out.

    `pace` is called between steps with a job's position, and may raise if it all takes too long.
    `clock` limits the work that goes on other jobs.
    """
    jobs = submitted.jobs
    realm = roster.instance(jobs[0].attributes.parent)
    assert realm is not None, "jobs are tried in an instance that has ended"
    refusals = _refusals(realm, jobs, pace)
    rehearsal = _DryRun(roster, realm, jobs, now)
    rehearsal.submit(refusals, submitted.outcomes)
    is_settled = rehearsal.run(pace, clock)
    names = {
        jobid.encode(j.id): f"jobspec {n} ({j.attributes.name})" for n, j in enumerate(jobs, 1)
    }
    trials = []
    for position, job in enumerate(rehearsal.jobs):
        pace(position)
        if allocation := rehearsal.started.get(job.id):
            trials.append(Trial("fits", allocation))
        elif reason := refusals.get(job.id) or job.reason:  # which is that of a failed dependency
            trials.append(Trial("unsatisfiable", reason=_renamed(reason, names)))
        else:
            reason = why_waiting(job, rehearsal.roster, now)
            if reason["code"] == "starting" and not is_settled:
                reason = _NOT_REACHED
            trials.append(Trial("busy", reason=_renamed(reason, names)))
    return trials


def _refusals(
    realm: Instance, jobs: Sequence[Job], pace: Callable[[int], None]
) -> dict[int, Reason]:
    refusals = {}
    for position, job in enumerate(jobs):
        pace(position)
        if reason := realm.explainer.why_refused(job):
            refusals[job.id] = reason
    if not (together := jobs[0].attributes.together):
        return refusals
    if refusals:
        name = jobid.encode(next(iter(refusals)))
        message = f"it starts with {name}, which can never run here"
        reason = {"code": "group", "job": name, "message": message}
    else:
        request = joint_request([job.request for job in jobs], together)
        reason = realm.explainer.why_refused(replace(jobs[0], request=request))
    return {job.id: refusals.get(job.id, reason) for job in jobs} if reason else {}


class _DryRun:
    """The copy is the top of a roster of its own, so that nothing can reach a real job."""

    def __init__(self, real: JobTable, realm: Instance, jobs: Sequence[Job], now: float) -> None:
        self._real, self._now = real, now
        realm.scheduler.estimate(now)  # There it serves the next question too.
        self.roster = JobTable(realm.scheduler.copy())
        self.roster.top.is_closed = realm.is_closed
        self._transitions = Transitions(self.roster, Outbox(self.roster))
        self.jobs = [_seen_from(job.attributes.parent, job) for job in jobs]
        self._new = {job.id for job in jobs}
        self.started: dict[int, Allocation] = {}  # of those
        self._unseen: list[Job] = []  # any that have started, but whose dependants do not know it
        # Of the real jobs it needs only those that the new ones may wait for, oldest first.
        others = {each for job in jobs for each in jobs_among(job.dependencies)}
        names = {job.attributes.name for job in jobs if SINGLETON in job.dependencies}
        owner = jobs[0].attributes.user, jobs[0].attributes.parent
        for job in real.active.values() if names else ():
            if (
                job.attributes.name in names
                and (job.attributes.user, job.attributes.parent) == owner
            ):
                names.remove(job.attributes.name)  # A singleton waits for the oldest first.
                others.add(job.id)
        for id in sorted(others & real.active.keys()):
            self.roster.active[id] = _seen_from(jobs[0].attributes.parent, real.active[id])

    def submit(self, refused: Mapping[int, Reason], outcomes: Mapping[int, Outcome]) -> None:
        roster, transitions = self.roster, self._transitions
        # One that is refused stands aside, and whatever depends on it waits.
        roster.active |= {job.id: job for job in self.jobs if job.id in refused}
        jobs = [job for job in self.jobs if job.id not in refused]
        transitions.admit(JobsSubmitted(jobs, outcomes))
        transitions.propagate()
        transitions.decide(roster.dependencies.due(self._now), self._now)
        transitions.propagate()

    def run(self, pace: Callable[[int], None], clock: Callable[[], float]) -> bool:
        """Whether the new jobs' fate is settled, before the time for the others has run out."""
        lines, left = self.roster.top.scheduler.lines, _SECONDS_FOR_OTHERS
        while left > 0:
            first, began = lines.first(), clock()
            if not self._step() or len(self.started) == len(self.jobs):
                return True
            pace(len(self.started))
            if first is None or first.id not in self._new or lines.first() is first:
                left -= clock() - began
        return False

    def _step(self) -> bool:
        """As little as the planner can do at once. False when there is no more to do."""
        top, now = self.roster.top, self._now
        if top.is_closed:
            return False
        # As in the core, a job is seen to start only after the pass, and the look that follows it.
        if top.scheduler.has_work:
            for job, allocation in top.scheduler.plan(now, budget=1):
                if job.id in self._new:
                    self.started[job.id] = allocation
                self._unseen.append(job)
            return True
        yields = top.preemption.choose(now) if top.scheduler.rationing.preemptible else []
        for job, _ in yields:
            top.scheduler.note_yield(job, now + self._real.longest_grace(job))
        newly, self._unseen = self._unseen, []
        for job in newly:
            self._transitions.decide(self.roster.dependencies.job_starts(job), now)
        self._transitions.propagate()
        return top.scheduler.has_work


def _seen_from(instance: int, job: Job) -> Job:
    """A copy, for a roster that has that instance as its top."""
    parent = 0 if job.attributes.parent == instance else _ELSEWHERE
    return replace(job, attributes=job.attributes._replace(parent=parent))


def _renamed(data: Any, names: Mapping[str, str]) -> Any:
    """A job that is only tried has no id that would mean anything."""
    if isinstance(data, str):
        return _ID.sub(lambda found: names.get(found[0], found[0]), data)
    if isinstance(data, list):
        return [_renamed(each, names) for each in data]
    if isinstance(data, dict):
        return {key: _renamed(value, names) for key, value in data.items()}
    return data
