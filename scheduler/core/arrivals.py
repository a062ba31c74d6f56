"""Jobs entering the core: new ones, and those that the store held at a restart."""

from collections.abc import Sequence

from skerry.jobspec import jobid
from skerry.scheduler.core import lifecycle
from skerry.scheduler.core.endings import Endings
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.lifecycle import Cause
from skerry.scheduler.match.record import from_record
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.messages import Command, JobsSubmitted, Record
from skerry.scheduler.queue.dependencies import Verdict, outcome_of


def admit(event: JobsSubmitted, roster: JobTable, endings: Endings) -> list[Command]:
    commands: list[Command] = []
    jobs, outcomes = [], dict(event.outcomes)
    for job in event.jobs:
        realm = roster.realm(job.terms.parent)
        if job.terms.parent and (realm is None or realm.is_closed):
            commands.append(_turn_away(job))
            outcomes[job.id] = outcome_of(job)
            continue
        roster.add(job)
        jobs.append(job)
        if job.dependencies:
            job.state = JobState.DEPEND
            at, added = job.t_submit, dict.fromkeys(job.dependencies)
            entries = [lifecycle.note_dependency(job, at, "add", each) for each in added]
            commands.append(Record(job, entries))
    if verdicts := _line_up(JobsSubmitted(jobs, outcomes), roster):
        endings.decide(verdicts, jobs[-1].t_submit)
    return commands


def restore(stored: JobsSubmitted, roster: JobTable, endings: Endings, now: float) -> None:
    for job in stored.jobs:
        roster.add(job)
        if job.record is not None:
            planner = roster.planner_of(job)
            job.allocation = from_record(job.record, planner.resources.cluster)
            planner.occupy(job)
            if job.terms.nested:
                roster.open_nest(job)
    for verdict in _line_up(stored, roster):
        if verdict.failure or len(roster.dependencies.unmet[verdict.job.id]) == 1:
            endings.decide([verdict], now)
        else:
            roster.dependencies.settle(verdict)  # Its event log says so already.


def retract(jobs: Sequence[Job], roster: JobTable) -> None:
    for job in jobs:
        if (realm := roster.realm(job.terms.parent)) and realm.failures:
            realm.failures.pop(job.id, None)
    jobs = [job for job in jobs if job.id in roster.active]
    for job in jobs:
        if job.allocation is None:
            roster.withdraw(job)
        else:
            roster.release(job, job.t_submit)
    for job in reversed(jobs):
        roster.remove(job)
        roster.dependencies.job_ends(job)  # Only jobs as new as this one can depend on it.


def _line_up(event: JobsSubmitted, roster: JobTable) -> list[Verdict]:
    for job in event.jobs:
        if job.state is JobState.SCHED:
            roster.planner_of(job).enqueue(job)
    return roster.dependencies.arrive(event.jobs, event.outcomes)


def _turn_away(job: Job) -> Record:
    """Its instance ended while it was on its way in."""
    name, at = jobid.encode(job.terms.parent), job.t_submit
    cause = Cause("cancel", f"its instance, {name}, ended", {"instance": name})
    return Record(job, lifecycle.fail(job, at, cause) + lifecycle.end(job, at))
