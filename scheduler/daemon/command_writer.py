"""Storing what the core has decided in one turn."""

from collections.abc import Hashable, Sequence

from skerry.scheduler.daemon import placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.commands import Action, Command, Record, RecordAllocation, RecordUse
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.queue.size import size_of
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.writer import StoredAllocation, Writer

_MOST_REMEMBERED = 1024
# The most of a user's recent use that a restart loses. Storing it costs a commit one more page.
_USE_SECONDS = 1.0


class CommandWriter:
    """Hands the facts among the core's commands to the store."""

    def __init__(self, writer: Writer, jobspecs: JobspecCache) -> None:
        self._writer, self._jobspecs = writer, jobspecs
        # Each entry keeps its inventory alive, since its key has that object's id.
        self._known: dict[Hashable, tuple[StoredAllocation, Inventory]] = {}
        self._stored_use: dict[str, RecordUse] = {}

    def write(self, commands: Sequence[Command]) -> None:
        """Store them, inside a transaction. mypy refuses a command that `apply` does not take."""
        records, allocations = [], []
        for command in commands:
            if isinstance(command, Record):
                records.append(command)
            elif isinstance(command, RecordAllocation):
                allocations.append((command.job, self._recall(command)))
            elif isinstance(command, RecordUse):
                if self._is_news(command):
                    self._writer.apply(command)
            elif not isinstance(command, Action):
                self._writer.apply(command)
        if allocations:
            self._writer.add_allocations(allocations)
        if records:
            self._writer.update_jobs(records)

    def note_committed(self, use: RecordUse) -> None:
        if self._is_news(use):
            self._stored_use[use.user] = use

    def _is_news(self, use: RecordUse) -> bool:
        old = self._stored_use.get(use.user)
        return not (old and abs(use.at - old.at) < _USE_SECONDS > abs(use.used - old.used))

    def _recall(self, command: RecordAllocation) -> StoredAllocation:
        """Return what `_describe` does, but work it out once for copies with equal grants."""
        grants, pools = command.allocation
        if len(grants) != 1 or command.job.record:
            return self._describe(command)
        node = command.cluster.nodes[grants[0].rank]
        key = command.job.jobspec_id, id(node.inventory), node.properties, grants[0][1:], pools
        if (known := self._known.get(key)) is None:
            if len(self._known) == _MOST_REMEMBERED:
                self._known.clear()
            known = self._known[key] = self._describe(command), node.inventory
        nslots, record, (entry,), size = known[0]
        record = record | {"nodes": [[[node.name], record["nodes"][0][1]]]}
        return nslots, record, [entry | {"node": node.name, "rank": node.rank}], size

    def _describe(self, command: RecordAllocation) -> StoredAllocation:
        job, allocation, cluster = command.job, command.allocation, command.cluster
        return (
            sum(len(grant.slots) for grant in allocation.grants),
            job.record or to_record(allocation, cluster),
            placement.describe(self._jobspecs.get(job.jobspec_id), allocation, cluster),
            size_of(allocation, cluster),
        )
