"""Whether running jobs can be given more time without delaying a reservation.

The reservations are made again, on a copy of one moment, with the job's later end. So one that can
start as early on other nodes is not in the way. Work comes in short steps.
"""

from collections.abc import Generator, Iterable
from math import inf
from typing import NamedTuple

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.reservation_table import Reservation
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.job import Job

_EFFORT_A_STEP = 500  # the calendar's: some 5 ms


class Delay(NamedTuple):
    """A waiting job that would start later."""

    job: Job
    start: float  # as it is reserved; math.inf if that is not known


class ExtensionTrial:
    """Tries extensions in turn, each beside those that have passed. It owns what it is given."""

    def __init__(
        self, resources: Resources, calendar: Calendar, waiting: Iterable[Job], now: float
    ) -> None:
        self._resources, self._calendar, self._now = resources, calendar, now
        self._spans = {job: job.span for job in waiting}  # The real jobs may change meanwhile.
        self._reserved: dict[Job, Reservation] = {}

    def __contains__(self, job: Job) -> bool:
        return job.id in self._resources.held

    def extend(self, job: Job, end: float) -> Generator[None, None, Delay | None]:
        """Let the running job end then, or else return the first job that this would delay."""
        calendar, index = self._calendar, self._resources.state.cluster_index
        if not self._reserved:
            yield from self._reserve()
        nodes = to_mask(grant.rank for grant in index.bookings(self._resources.held[job.id]))
        before, is_in_the_way = calendar.end_of(job.id), False
        for other, reservation in self._reserved.items():
            if reservation.nodes & nodes and before < end:
                # A claim has no start, but counts on every job with a limit to end.
                if reservation.start == end == inf:
                    return Delay(other, inf)
                is_in_the_way |= reservation.start < end
        calendar.set_end(job.id, end)
        if is_in_the_way and (delay := (yield from self._reserve())):
            calendar.set_end(job.id, before)
            return delay
        return None

    def _reserve(self) -> Generator[None, None, Delay | None]:
        """Make the reservations again, and keep them unless one is later than it was."""
        calendar, made = self._calendar, {}
        calendar.clear()
        for job, span in self._spans.items():
            asked = job.id, job.request, self._now, span
            while not (reservation := calendar.reserve_within(_EFFORT_A_STEP, *asked)):
                yield
            if (old := self._reserved.get(job)) and reservation.start > old.start:
                return Delay(job, old.start)
            made[job] = reservation
            yield
        self._reserved = made
        return None
