"""Jobs entering the core: new ones, and those that the store held at a restart."""

from collections.abc import Sequence

from skerry.jobspec import jobid
from skerry.scheduler.core import lifecycle
from skerry.scheduler.core.endings import Endings
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.lifecycle import Cause
from skerry.scheduler.match.record import from_record
from skerry.scheduler.model.commands import Command, Record
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.queue.dependencies import Verdict, outcome_of


def admit(event: JobsSubmitted, table: JobTable, endings: Endings) -> list[Command]:
    commands: list[Command] = []
    jobs, outcomes = [], dict(event.outcomes)
    for job in event.jobs:
        instance = table.instance(job.attributes.parent)
        if job.attributes.parent and (instance is None or instance.is_closed):
            commands.append(_turn_away(job))
            outcomes[job.id] = outcome_of(job)
            continue
        table.add(job)
        jobs.append(job)
        if job.dependencies:
            job.state = JobState.DEPEND
            at, added = job.t_submit, dict.fromkeys(job.dependencies)
            entries = [lifecycle.note_dependency(job, at, "add", each) for each in added]
            commands.append(Record(job, entries))
    if verdicts := _line_up(JobsSubmitted(jobs, outcomes), table):
        endings.decide(verdicts, jobs[-1].t_submit)
    return commands


def restore(stored: JobsSubmitted, table: JobTable, endings: Endings, now: float) -> None:
    for job in stored.jobs:
        table.add(job)
        if job.record is not None:
            scheduler = table.scheduler_of(job)
            job.allocation = from_record(job.record, scheduler.resources.cluster)
            scheduler.occupy(job)
            if job.attributes.nested:
                table.open_nested(job)
    for verdict in _line_up(stored, table):
        if verdict.failure or len(table.dependencies.unmet[verdict.job.id]) == 1:
            endings.decide([verdict], now)
        else:
            table.dependencies.settle(verdict)  # Its event log says so already.


def retract(jobs: Sequence[Job], table: JobTable) -> None:
    for job in jobs:
        if (instance := table.instance(job.attributes.parent)) and instance.failures:
            instance.failures.pop(job.id, None)
    jobs = [job for job in jobs if job.id in table.active]
    for job in jobs:
        if job.allocation is None:
            table.withdraw(job)
        else:
            table.release(job, job.t_submit)
    for job in reversed(jobs):
        table.remove(job)
        table.dependencies.job_ends(job)  # Only jobs as new as this one can depend on it.


def _line_up(event: JobsSubmitted, table: JobTable) -> list[Verdict]:
    for job in event.jobs:
        if job.state is JobState.SCHED:
            table.scheduler_of(job).enqueue(job)
    return table.dependencies.arrive(event.jobs, event.outcomes)


def _turn_away(job: Job) -> Record:
    """Its instance ended while it was on its way in."""
    name, at = jobid.encode(job.attributes.parent), job.t_submit
    cause = Cause({"code": "cancel", "message": f"its instance, {name}, ended", "instance": name})
    return Record(job, lifecycle.fail(job, at, cause) + lifecycle.end(job, at))
