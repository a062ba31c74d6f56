"""Which waiting jobs start, and which get a reservation.

Jobs are taken in turn. One that fits now, and delays no reservation, starts. One that does not
gets a reservation while the policy has any left, and is otherwise parked. Reservations and parking
last until resources come back or a job jumps the queue, so nothing is tried again in vain.
"""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from skerry.jobspec.model import Request
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.job import HOLD_URGENCY, Job
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.match.calendar import Calendar, Reservation
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.queue.line import Line, turn_of
from skerry.scheduler.resources import Resources


class _Policy(NamedTuple):
    reservations: int
    backfills: bool = True


_BY_NAME = {
    "fcfs": _Policy(1, backfills=False),  # its one reservation only gives the estimate
    "easy": _Policy(1),
    "hybrid": _Policy(64),
    "conservative": _Policy(1000),  # rebuilding more after every exit would cost seconds
}
POLICIES = tuple(_BY_NAME)

# A pass stops after about this much work, some 20 ms with its commit, so that requests are
# answered in between. The unit is about 10 microseconds.
_PASS_BUDGET = 2000
_COST_OF_MATCH = 8
_COST_OF_RESERVATION = 50


class Planner:
    def __init__(self, resources: Resources, policy: str = "easy") -> None:
        self.resources = resources
        self.policy = policy
        self.calendar = Calendar(resources.matcher, resources.state)
        self.reserved: dict[Job, Reservation] = {}  # in turn; these are not in the line
        self.ends: dict[int, float] = {}  # when each running job is expected to end
        self.revision = 0  # changes whenever a waiting job's reason may
        self._policy = _BY_NAME[policy]
        self._line = Line()
        self._too_long: dict[Request, float] = {}  # the least duration for which each has failed

    @property
    def blocker(self) -> Job | None:
        """The job that, without backfill, holds up all the others."""
        return None if self._policy.backfills else next(iter(self.reserved), None)

    @property
    def has_work(self) -> bool:
        return self._next() is not None

    def enqueue(self, job: Job) -> None:
        if job.urgency == HOLD_URGENCY:
            return
        if self.reserved and turn_of(job) < turn_of(next(reversed(self.reserved))):
            self.replan()
        self._line.add(job)

    def dequeue(self, job: Job) -> None:
        if job in self.reserved:
            self.replan()
        if job.urgency != HOLD_URGENCY:
            self._line.remove(job)

    def occupy(self, job: Job) -> None:
        """For a job that was running before a restart or a rescan."""
        assert job.allocation is not None, f"job {job.id} has no allocation to occupy"
        self._take(job, job.allocation, job.expiration or inf)

    def release(self, job: Job) -> None:
        assert job.allocation is not None, f"job {job.id} has no allocation to release"
        self.resources.release(job.id)
        self.calendar.remove(job.id)
        del self.ends[job.id]
        self.replan()

    def change_cluster(self, cluster: Cluster, running: Sequence[Job]) -> None:
        """Running jobs keep whatever of their grants the new cluster has."""
        before, held = self.resources.cluster, self.resources.held
        self.resources.start_over(cluster)
        self.calendar = Calendar(self.resources.matcher, self.resources.state)
        for job in running:
            # From the first grant each time, so that hardware that comes back is theirs again.
            job.record = job.record or to_record(held[job.id], before)
            job.allocation = from_record(job.record, cluster)
            self.occupy(job)
        self.replan()

    def replan(self) -> None:
        """Drop all reservations, and give every waiting job another try."""
        self.revision += 1
        self.calendar.clear()
        self._too_long.clear()
        for job in reversed(self.reserved):
            self._line.add(job)
        self.reserved.clear()
        self._line.unpark_all()

    def plan(self, now: float) -> Iterator[tuple[Job, Allocation]]:
        """One bounded pass. What it yields is already booked."""
        budget = _PASS_BUDGET
        while budget > 0 and (job := self._next()):
            budget -= _COST_OF_MATCH
            if allocation := self._match(job.request, job.duration or inf, now):
                self._line.remove(job)
                self._take(job, allocation, now + (job.duration or inf))
                budget -= len(allocation.grants)
                yield job, allocation
            elif self._reserve(job, now):
                budget -= _COST_OF_RESERVATION
            elif self._match(job.request, self._line.shortest_like(job), now):
                self._line.park_kind_of(job)
            else:
                self._line.park_family_of(job)

    def estimate(self, now: float) -> None:
        """Makes the reservation that a pass leaves out on a full cluster."""
        for _ in range(_PASS_BUDGET // _COST_OF_RESERVATION):
            job = self._line.first()
            if not job or self.reserved or not self.resources.state.index.is_full:
                return
            if not self._reserve(job, now):
                self._line.park_family_of(job)

    def _next(self) -> Job | None:
        """The next job worth a try. On a full cluster that is none, however long the line."""
        left = self._policy.reservations - len(self.reserved)
        if self.resources.state.index.is_full:
            # A lone reservation would now protect nothing, so it is left to `estimate`.
            return self._line.first() if left and self._policy.reservations > 1 else None
        return self._line.first() if left or self._policy.backfills else None

    def _match(self, request: Request, duration: float, now: float) -> Allocation | None:
        too_long = self._too_long.get(request)
        if too_long is not None and duration >= too_long:
            return None
        allocation = self.calendar.match(request, now, duration)
        if allocation is None:
            fits_briefly = self.resources.matcher.fits(request, self.resources.state)
            self._too_long[request] = duration if fits_briefly else 0
        return allocation

    def _reserve(self, job: Job, now: float) -> bool:
        if len(self.reserved) >= self._policy.reservations:
            return False
        reservation = self.calendar.reserve(job.id, job.request, now, job.duration)
        if reservation is None:  # It waits for a drained node, and so holds up nobody.
            return False
        self._line.remove(job)
        self.reserved[job] = reservation
        self.revision += 1
        return True

    def _take(self, job: Job, allocation: Allocation, end: float) -> None:
        self.resources.take(job.id, allocation)
        self.calendar.add(job.id, allocation, end)
        self.ends[job.id] = end
        self.revision += 1
