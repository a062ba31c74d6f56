"""Which preemptible jobs must yield, so that more urgent ones can start.

Jobs yield only if that makes enough room, the least urgent and the youngest first.
That is a forecast: once they have left, a reservation or a cap may still keep the urgent job out.
They would then start and yield for ever, so one job's further demands come ever more slowly.
"""

from bisect import bisect_left
from collections.abc import Container
from math import inf
from typing import NamedTuple

from skerry.scheduler.match.state import BookingError, State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.size import Size

_MOST_SERVED = 256  # in one look; the exits that follow bring another
_MOST_FAILURES = 8
_REST_SECONDS = 0.0002  # after a look, for each preemptible job: some ten times what it costs
# After each time that jobs have yielded to one job. At first a newcomer may have taken its room.
_PAUSES = (0.0, 10.0, 60.0, 600.0, 3600.0)


class _Demands(NamedTuple):
    made: int = 0
    next_at: float = 0.0


class Preemption:
    def __init__(self, planner: BackfillScheduler) -> None:
        self._planner = planner
        self._seen = -1  # the planner's `changes` at the last look
        self._rests_until = -inf
        self._ripens = inf  # when the next job that could help becomes preemptible
        self._demands: dict[Job, _Demands] = {}  # of the waiting jobs that others have yielded to

    @property
    def next_look(self) -> float:
        if not self._planner.rationing.preemptible:
            return inf
        has_changed = self._seen != self._planner.changes
        return max(self._rests_until, 0.0 if has_changed else self._ripens)

    def shift(self, by: float) -> None:
        self._rests_until += by
        self._ripens += by
        for job, demands in self._demands.items():
            self._demands[job] = demands._replace(next_at=demands.next_at + by)

    def choose(self, now: float) -> list[tuple[Job, Job]]:
        """Each job that must yield, with the one that it yields to."""
        planner = self._planner
        if now < self.next_look:
            return []
        top = planner.top_urgency
        lower = (
            [j for j in planner.rationing.preemptible.values() if j.urgency < top] if top else []
        )
        lower = [job for job in lower if job.state is JobState.RUN]
        ripe = [job for job in lower if _ripe_at(job) <= now]
        chosen = self._look(ripe, now) if ripe else []
        moments = *map(_ripe_at, lower), *(each.next_at for each in self._demands.values())
        self._ripens = min((at for at in moments if at > now), default=inf)
        rest = _REST_SECONDS if ripe else _REST_SECONDS / 100  # Listing them costs little.
        self._rests_until = now + rest * len(planner.rationing.preemptible)
        self._seen = planner.changes
        return chosen

    def _look(self, ripe: list[Job], now: float) -> list[tuple[Job, Job]]:
        paused = {job for job, demands in self._demands.items() if demands.next_at > now}
        chosen = _Look(self._planner, ripe, paused, now).choose()
        lines = self._planner.lines  # A look leaves every waiting job in them.
        self._demands = {job: demands for job, demands in self._demands.items() if job in lines}
        for urgent in {urgent for _, urgent in chosen}:
            made = self._demands.get(urgent, _Demands()).made
            self._demands[urgent] = _Demands(made + 1, now + _PAUSES[min(made, len(_PAUSES) - 1)])
        return chosen


def _ripe_at(job: Job) -> float:
    return (job.t_run or 0.0) + (job.attributes.preemptible_after or 0.0)


class _Look:
    def __init__(
        self, planner: BackfillScheduler, ripe: list[Job], paused: Container[Job], now: float
    ) -> None:
        self._planner, self._paused, self._now = planner, paused, now
        self._resources = planner.resources
        self._ripe = sorted(ripe, key=lambda job: (job.urgency, -(job.t_run or 0), -job.id))
        self._state: State = self._resources.state.copy()  # as it will be once they have left
        for job in planner.rationing.yielding:
            self._state.release(self._resources.held[job])
        self._chosen: list[tuple[Job, Job]] = []

    def choose(self) -> list[tuple[Job, Job]]:
        planner, lines = self._planner, self._planner.lines
        planner.estimate(self._now)
        reserved = dict(planner.reserved)
        planner.replan()
        served: list[tuple[Job, Size]] = []
        failures = 0
        while self._ripe and len(served) < _MOST_SERVED and failures < _MOST_FAILURES:
            job = lines.first()
            if job is None or job.urgency <= self._ripe[0].urgency:
                break
            if planner.rationing.park_if_withheld(job, self._now):
                continue
            if allocation := self._make_room(job):
                size = planner.rationing.sizes.of(job.request, allocation)
                lines.remove(job)
                planner.rationing.tally.add(job, size)
                served.append((job, size))
                continue
            failures += 1 if planner.backfills else _MOST_FAILURES
            lines.of(job).park_family_of(job)
            if job in reserved:
                self._keep_off(reserved[job].allocation)
                planner.rationing.keep_room_for(job)
        for job, size in served:
            lines.add(job)
            planner.rationing.tally.add(job, size, -1)
        planner.replan()
        return self._chosen

    def _make_room(self, job: Job) -> Allocation | None:
        state, held, matcher = self._state, self._resources.held, self._resources.matcher
        most = bisect_left(self._ripe, job.urgency, key=lambda victim: victim.urgency)
        if job in self._paused:
            most = 0
        gone = 0  # how many of the ripe jobs are supposed to have left

        def place_without(count: int) -> Allocation | None:
            nonlocal gone
            for victim in self._ripe[gone:count]:
                state.release(held[victim.id])
            for victim in self._ripe[count:gone]:
                state.take(held[victim.id])
            gone = count
            return matcher.least(job.request, state)

        allocation = place_without(0)
        while allocation is None and gone < most:
            allocation = place_without(min(2 * gone + 1, most))
        if allocation and gone:
            counts = range(gone)
            allocation = place_without(bisect_left(counts, 1, key=lambda n: bool(place_without(n))))
        if allocation:
            state.take(allocation)
        for position in reversed(range(gone)):
            try:
                state.take(held[self._ripe[position].id])  # Those not in its way may stay.
            except BookingError:
                self._chosen.append((self._ripe.pop(position), job))
        return allocation

    def _keep_off(self, reservation: Allocation) -> None:
        """Room that is made there would not be given to a later job."""
        for grant in reservation.grants:
            self._state.withdraw(grant.rank, cores=grant.cores, gpus=grant.gpus)
