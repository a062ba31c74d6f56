"""Storing what the core has decided in one turn."""

from collections.abc import Sequence

from skerry.scheduler.daemon import placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.commands import Action, Command, Record, RecordAllocation
from skerry.scheduler.queue.size import size_of
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.writer import Writer


class CommandWriter:
    """Hands the facts among the core's commands to the store."""

    def __init__(self, writer: Writer, jobspecs: JobspecCache) -> None:
        self._writer, self._jobspecs = writer, jobspecs

    def write(self, commands: Sequence[Command]) -> None:
        """Store them, inside a transaction. mypy refuses a command that `apply` does not take."""
        records = []
        for command in commands:
            if isinstance(command, Record):
                records.append(command)
            elif isinstance(command, RecordAllocation):
                job, allocation, cluster = command.job, command.allocation, command.cluster
                self._writer.add_allocation(
                    job,
                    sum([len(grant.slots) for grant in allocation.grants]),
                    job.record or to_record(allocation, cluster),
                    placement.describe(self._jobspecs.get(job.jobspec_id), allocation, cluster),
                    size_of(allocation, cluster),
                )
            elif not isinstance(command, Action):
                self._writer.apply(command)
        if records:
            self._writer.update_jobs(records)
