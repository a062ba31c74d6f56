"""What the core has decided since the last commit."""

from collections.abc import Container

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.model.commands import (
    Action,
    Command,
    HandOver,
    NoteStart,
    Record,
    RecordAllocation,
    RecordAttempt,
    RecordFailure,
    RecordUse,
)
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.job import Job, JobState, Outcome
from skerry.scheduler.queue.dependencies import outcome_of


class Outbox:
    """Collects a batch of commands, and keeps it until it has been committed.

    Jobs are read only when the batch is asked for, so no command is out of date, however many
    events a batch spans while commits are failing.
    """

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._changed: dict[int, tuple[Job, list[LogEntry]]] = {}
        self._queued: list[Command | tuple[Job, int]] = []  # A pair is an attempt to start.
        self.users: set[str] = set()  # whose recent use has changed
        self.add = self._queued.append

    def __bool__(self) -> bool:
        return bool(self._changed or self._queued)

    def __contains__(self, job: int) -> bool:
        return job in self._changed

    def record(self, job: Job) -> list[LogEntry]:
        """Mark the job as changed, and return its new log entries, to be added to."""
        if job.id not in self._changed:
            self._changed[job.id] = job, []
        return self._changed[job.id][1]

    def start(self, job: Job) -> None:
        self._queued.append((job, job.attempt))

    def commands(self) -> list[Command]:
        """Return one `Record` for each job that has changed, and then the rest, in order."""
        table, records = self._table, {}
        for id, (job, entries) in self._changed.items():
            records[id] = Record(job.snapshot(), tuple(entries), table.memo_of(job))
        commands: list[Command] = [*records.values()]
        for queued in self._queued:
            if not isinstance(queued, tuple):
                commands.append(queued)
                continue
            job, attempt = queued
            # While commits fail, a job can lose its node between its allocation and its launch.
            if job.allocation is not None and job.open_ranks and job.attempt == attempt:
                snapshot, cluster = records[job.id].job, table.cluster_of(job)
                commands.append(RecordAllocation(snapshot, job.allocation, cluster))
                if table.runs_tasks:
                    commands.append(table.start_of(job, snapshot))
                else:
                    commands.append(NoteStart(snapshot, table.cluster))
        for user in self.users:
            if use := table.top.scheduler.view.recent_use(user):
                commands.append(RecordUse(user, *use))
        return commands

    def clear(self) -> None:
        self._changed.clear()
        self._queued.clear()
        self.users.clear()

    def starting(self) -> list[Job]:
        """Return the jobs that this batch allocates, for a caller that needs no commands."""
        return [queued[0] for queued in self._queued if isinstance(queued, tuple)]

    def requeued(self) -> list[int]:
        """Return the jobs that this batch puts back in the queue."""
        return [queued.job for queued in self._queued if isinstance(queued, RecordAttempt)]

    def outcomes(self) -> dict[int, Outcome]:
        """Return the outcomes of the jobs that end in this batch, which the store lacks."""
        jobs = (job for job, _ in self._changed.values())
        return {job.id: outcome_of(job) for job in jobs if job.state is JobState.INACTIVE}

    def drop_actions(self) -> None:
        self._queued[:] = [queued for queued in self._queued if not isinstance(queued, Action)]

    def drop_handovers(self) -> list[int]:
        """Forget that jobs are to be handed over, and return them."""
        jobs = [queued.start.job.id for queued in self._queued if isinstance(queued, HandOver)]
        self._queued[:] = [queued for queued in self._queued if not isinstance(queued, HandOver)]
        return jobs

    def drop(self, jobs: Container[int]) -> None:
        """Forget what was decided about new jobs."""
        self._changed = {id: change for id, change in self._changed.items() if id not in jobs}
        self._queued[:] = [
            queued
            for queued in self._queued
            if not (isinstance(queued, tuple) and queued[0].id in jobs)
            if not (isinstance(queued, RecordFailure) and queued.failure.job in jobs)
        ]
