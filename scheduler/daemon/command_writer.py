"""Storing what the core has decided in one turn."""

from collections.abc import Sequence
from typing import assert_never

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
    RecordUse,
    Start,
    Stop,
)
from skerry.scheduler.queue.size import size_of
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.writer import Writer


class CommandWriter:
    """Turns the facts among the core's commands into rows."""

    def __init__(self, writer: Writer, jobspecs: JobspecCache) -> None:
        self._writer, self._jobspecs = writer, jobspecs

    def write(self, commands: Sequence[Command]) -> None:
        """Store the facts among the commands, inside a transaction."""
        if records := [command for command in commands if isinstance(command, Record)]:
            self._writer.update_jobs(records)
        for command in commands:
            if not isinstance(command, Record):
                self._write(command)

    def _write(self, command: Command) -> None:
        writer = self._writer
        match command:
            case Start() | Forget() | Stop() | Dismiss() | Record():
                pass
            case RecordAllocation():
                self._write_allocation(command)
            case RecordUse(user, at, used):
                writer.set_recent_use(user, at, used)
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

    def _write_allocation(self, command: RecordAllocation) -> None:
        job, allocation, cluster = command.job, command.allocation, command.cluster
        self._writer.add_allocation(
            job,
            sum([len(grant.slots) for grant in allocation.grants]),
            job.record or to_record(allocation, cluster),
            placement.describe(self._jobspecs.get(job.jobspec_id), allocation, cluster),
            size_of(allocation, cluster),
        )
