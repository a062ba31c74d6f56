"""Storing what the core has decided in one turn."""

from collections.abc import Hashable, Sequence

from skerry.scheduler.daemon import placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.commands import (
    Action,
    Command,
    Record,
    RecordAllocation,
    RecordAttempt,
    RecordUse,
    SimpleFact,
)
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.launch.layout import task_counts
from skerry.scheduler.queue.size import size_of
from skerry.scheduler.store import grants
from skerry.scheduler.store.grants import Placed, StoredGrant
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.writer import Writer

_MOST_REMEMBERED = 1024
# The most of a user's recent use that a restart loses. Storing it costs a commit one more page.
_USE_SECONDS = 1.0


class CommandWriter:
    """Hands the facts among the core's commands to the store."""

    def __init__(self, writer: Writer, jobspecs: JobspecCache) -> None:
        self._writer, self._jobspecs = writer, jobspecs
        self._grant_of = cached(self._describe_part, _MOST_REMEMBERED, by_id=1, decisive=2)
        self._stored_use: dict[str, RecordUse] = {}

    def write(self, commands: Sequence[Command]) -> None:
        """Store them, inside a transaction. mypy refuses a command that `apply` does not take."""
        records, placed, facts = [], {}, list[SimpleFact]()
        for command in commands:
            if isinstance(command, Record):
                records.append(command)
            elif isinstance(command, RecordAllocation):
                placed[command.job.id, command.job.attempt] = self._recall(command)
            elif not isinstance(command, Action):
                facts.append(command)
        if records:
            ended = [fact for fact in facts if isinstance(fact, RecordAttempt)]
            self._writer.update_jobs(records, placed, ended)
        for fact in facts:
            if not isinstance(fact, RecordUse) or self._is_news(fact):
                self._writer.apply(fact)

    def note_committed(self, use: RecordUse) -> None:
        if self._is_news(use):
            self._stored_use[use.user] = use

    def _is_news(self, use: RecordUse) -> bool:
        old = self._stored_use.get(use.user)
        return not (old and abs(use.at - old.at) < _USE_SECONDS > abs(use.used - old.used))

    def _recall(self, command: RecordAllocation) -> Placed:
        """Return what `_describe` does, but work it out once for equal parts of equal nodes."""
        job, allocation = command.job, command.allocation
        if len(allocation.grants) != 1 or job.record:
            return self._describe(command)
        (grant,) = allocation.grants
        node = command.cluster.nodes[grant.rank]
        (tasks,) = task_counts(self._jobspecs.get(job.jobspec_id), allocation, (node,))
        part = node.properties, grant[1:], allocation.pools, tasks
        return self._grant_of(node.inventory, part, command), node.name, grant.rank

    def _describe_part(self, _: Inventory, _part: Hashable, first: RecordAllocation) -> StoredGrant:
        return self._describe(first)[0]

    def _describe(self, command: RecordAllocation) -> Placed:
        job, allocation, cluster = command.job, command.allocation, command.cluster
        return grants.encode(
            sum(len(grant.slots) for grant in allocation.grants),
            job.record or to_record(allocation, cluster),
            placement.describe(self._jobspecs.get(job.jobspec_id), allocation, cluster),
            size_of(allocation, cluster),
        )
