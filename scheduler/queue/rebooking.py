"""Booking the running jobs on a changed cluster, which can be done in steps before the move."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.view import QueueView


class Rebooking:
    """New books for the jobs that run in a queue. Until `finish`, it changes nothing else."""

    def __init__(self, queue: QueueView, cluster: Cluster, jobs: Mapping[int, Job]) -> None:
        self._old, self._jobs, self._end_of = queue.resources, jobs, queue.end_of
        self.before, matcher = self._old.cluster, self._old.matcher
        self.resources = Resources(
            cluster, matcher.policy, mig_as_gpu=matcher.mig_as_gpu, mps=matcher.mps
        )
        self.calendar = Calendar(self.resources.matcher, self.resources.state)
        pairs = zip_longest(self.before.nodes, cluster.nodes)
        self._changed = {node.name for a, b in pairs if a is not b for node in (a, b) if node}
        self._booked: dict[int, Allocation] = {}  # as they are in the old books

    def steps(self) -> Iterator[None]:
        """Book the jobs that run now, one a step. Any may end or start meanwhile."""
        for job, allocation in dict(self._old.held).items():
            if job in self._jobs and self._jobs[job].allocation is allocation:
                self._book(self._jobs[job], allocation)
            yield

    def finish(self) -> set[int]:
        """Bring the books up to date. Give jobs what is left of their grants, and return those."""
        held, moved = self._old.held, set()
        for id in [id for id, booked in self._booked.items() if held.get(id) is not booked]:
            del self._booked[id]
            self.resources.release(id)
            self.calendar.remove(id)
        for id, allocation in held.items():
            if id in self._booked:
                self.calendar.set_end(id, self._end_of(id))
            else:
                self._book(self._jobs[id], allocation)
            if (new := self.resources.held[id]) is not allocation:
                job = self._jobs[id]
                job.record, job.allocation = job.record or to_record(allocation, self.before), new
                moved.add(id)
        return moved

    def _book(self, job: Job, allocation: Allocation) -> None:
        self._booked[job.id] = allocation
        if job.record:  # It names even the nodes that are missing now.
            names = [name for names, _ in job.record["nodes"] for name in names]
        else:
            names = [self.before.nodes[grant.rank].name for grant in allocation.grants]
        if not self._changed.isdisjoint(names) or allocation.pools or "pools" in (job.record or ()):
            # From the first grant each time, so that hardware that comes back is theirs again.
            record = job.record or to_record(allocation, self.before)
            allocation = from_record(record, self.resources.cluster)
        self.resources.take(job.id, allocation)
        self.calendar.add(job.id, allocation, self._end_of(job.id))
