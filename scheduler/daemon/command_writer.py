"""Storing what the core has decided in one turn."""

import time
from collections.abc import Sequence

import orjson

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.commands import (
    Command,
    ForgetFailures,
    Record,
    RecordAttempt,
    RecordChange,
    RecordDrain,
    RecordFailure,
    RecordUndrain,
    Start,
)
from skerry.scheduler.model.job import Job
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.timebase import RECENT_USE, Timebase
from skerry.scheduler.store.writer import Writer

_USE_SECONDS = 60.0  # of users' recent use that a crash may lose


class CommandWriter:
    def __init__(
        self, reader: Reader, writer: Writer, shelf: JobspecCache, roster: JobTable, clock: Timebase
    ) -> None:
        self._writer, self._shelf, self._roster, self._clock = writer, shelf, roster, clock
        self._fairness = roster.top.scheduler.rationing.fairness
        self._fairness.resume(orjson.loads(reader.setting(RECENT_USE) or "{}"))
        self._use_due = time.monotonic() + _USE_SECONDS

    def write(self, commands: Sequence[Command]) -> None:
        """Inside a transaction."""
        writer = self._writer
        writer.update_jobs([command for command in commands if isinstance(command, Record)])
        for command in commands:
            if isinstance(command, Record):
                continue
            if isinstance(command, Start):
                self._write_allocation(command.job)
            elif isinstance(command, RecordAttempt):
                writer.add_attempt(command)
            elif isinstance(command, RecordChange):
                writer.change_job(command.job)
            elif isinstance(command, RecordFailure):
                writer.set_failure(command.instance, command.failure)
            elif isinstance(command, ForgetFailures):
                writer.remove_failures(command.instance)
            elif isinstance(command, RecordDrain):
                writer.add_drain(command.node, command.gpu, command.why)
            elif isinstance(command, RecordUndrain):
                writer.remove_drains(command.node)
        if time.monotonic() > self._use_due:
            self.write_recent_use()

    def write_recent_use(self) -> None:
        self._use_due = time.monotonic() + _USE_SECONDS
        use = self._fairness.snapshot(self._clock.now())
        self._writer.set_setting(RECENT_USE, orjson.dumps(use))

    def _write_allocation(self, job: Job) -> None:
        if not is_launchable(job):
            return
        assert job.allocation is not None, f"job {job.id} starts without an allocation"
        planner = self._roster.scheduler_of(job)
        cluster, jobspec = planner.resources.cluster, self._shelf.get(job.jobspec_id)
        self._writer.add_allocation(
            job,
            sum([len(grant.slots) for grant in job.allocation.grants]),
            job.record or to_record(job.allocation, cluster),
            placement.describe(jobspec, job.allocation, cluster),
            planner.rationing.size_of(job),
        )


def is_launchable(job: Job) -> bool:
    """While commits fail, a job can lose its node between its allocation and its launch."""
    return bool(job.open_ranks)


def is_last(record: Record) -> bool:
    """A commit may hold several records of a job that has ended, but only one of its end."""
    return bool(record.entries) and record.entries[-1]["name"] == "clean"
