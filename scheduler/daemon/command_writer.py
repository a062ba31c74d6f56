"""Storing what the core has decided in one turn."""

import time
from collections.abc import Sequence
from typing import assert_never

import orjson

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.commands import (
    Command,
    Dismiss,
    Forget,
    ForgetFailures,
    Record,
    RecordAllocation,
    RecordAttempt,
    RecordChange,
    RecordDrain,
    RecordFailure,
    RecordUndrain,
    Start,
    Stop,
)
from skerry.scheduler.queue.size import size_of
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.timebase import RECENT_USE, Timebase
from skerry.scheduler.store.writer import Writer

_USE_SECONDS = 60.0  # of users' recent use that a crash may lose


class CommandWriter:
    def __init__(
        self, reader: Reader, writer: Writer, shelf: JobspecCache, roster: JobTable, clock: Timebase
    ) -> None:
        self._writer, self._shelf, self._clock = writer, shelf, clock
        self._queue = roster.top.scheduler.view
        roster.top.scheduler.resume_use(orjson.loads(reader.setting(RECENT_USE) or "{}"))
        self._use_due = time.monotonic() + _USE_SECONDS

    def write(self, commands: Sequence[Command]) -> None:
        """Store the facts among the commands, inside a transaction."""
        if records := [command for command in commands if isinstance(command, Record)]:
            self._writer.update_jobs(records)
        for command in commands:
            if not isinstance(command, Record):
                self._write(command)
        if time.monotonic() > self._use_due:
            self.write_recent_use()

    def _write(self, command: Command) -> None:
        writer = self._writer
        match command:
            case Start() | Forget() | Stop() | Dismiss() | Record():
                pass
            case RecordAllocation():
                self._write_allocation(command)
            case RecordAttempt():
                writer.add_attempt(command)
            case RecordChange():
                writer.change_job(command)
            case RecordFailure(instance, failure):
                writer.set_failure(instance, failure)
            case ForgetFailures(instance):
                writer.remove_failures(instance)
            case RecordDrain(node, gpu, why):
                writer.add_drain(node, gpu, why)
            case RecordUndrain(node):
                writer.remove_drains(node)
            case _:
                assert_never(command)

    def write_recent_use(self) -> None:
        self._use_due = time.monotonic() + _USE_SECONDS
        use = self._queue.recent_use(self._clock.now())
        self._writer.set_setting(RECENT_USE, orjson.dumps(use))

    def _write_allocation(self, command: RecordAllocation) -> None:
        job, allocation, cluster = command.job, command.allocation, command.cluster
        self._writer.add_allocation(
            job,
            sum([len(grant.slots) for grant in allocation.grants]),
            job.record or to_record(allocation, cluster),
            placement.describe(self._shelf.get(job.jobspec_id), allocation, cluster),
            size_of(allocation, cluster),
        )
