"""Which preemptible jobs must yield, so that more urgent ones can start.

Jobs yield only if that makes enough room, the least urgent and the youngest first.
That is a forecast: once they have left, a reservation or a cap may still keep the urgent job out.
They would then start and yield for ever, so one job's further demands come ever more slowly.
"""

from bisect import bisect_left
from math import inf

from skerry.scheduler.match.free import BookingError
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Demands, Job, JobState
from skerry.scheduler.queue.size import Size
from skerry.scheduler.queue.state import QueueState

_MOST_SERVED = 256  # in one look; the exits that follow bring another
_MOST_FAILURES = 8
_REST_SECONDS = 0.0002  # after a look, for each preemptible job: some ten times what it costs
# After each time that jobs have yielded to one job. At first a newcomer may have taken its room.
_PAUSES = (0.0, 10.0, 60.0, 600.0, 3600.0)


class Preemption:
    """Chooses the jobs that must yield, and paces the looks for them."""

    def __init__(self, queue: QueueState) -> None:
        self._queue = queue
        self._rests_until = -inf
        self._ripens = inf  # when the next job that could help becomes preemptible

    @property
    def next_look(self) -> float:
        # A look passes over jobs in sets, so it waits for the passes that describe them.
        if not self._queue.preemptible or not self._queue.pending.is_described:
            return inf
        return max(self._rests_until, 0.0 if self._queue.may_preempt else self._ripens)

    def shift(self, by: float) -> None:
        self._rests_until += by
        self._ripens += by
        for job, demands in self._queue.demands.items():
            self._queue.demands[job] = demands._replace(next_at=demands.next_at + by)

    def choose(self, now: float) -> list[tuple[Job, Job]]:
        """Return each job that must yield, with the one that it yields to."""
        if now < self.next_look:
            return []
        queue, top = self._queue, self._queue.pending.top_urgency
        running = queue.preemptible.values() if top else ()
        lower = [job for job in running if job.urgency < top and job.state is JobState.RUN]
        ripe = [job for job in lower if _ripe_at(job) <= now]
        chosen = _Look(queue, ripe, now).choose() if ripe else []
        for urgent in {urgent.id for _, urgent in chosen}:
            made = queue.demands.get(urgent, Demands()).made
            queue.demands[urgent] = Demands(made + 1, now + _PAUSES[min(made, len(_PAUSES) - 1)])
        moments = *map(_ripe_at, lower), *(each.next_at for each in queue.demands.values())
        self._ripens = min((at for at in moments if at > now), default=inf)
        rest = _REST_SECONDS if ripe else _REST_SECONDS / 100  # Listing them costs little.
        self._rests_until = now + rest * len(queue.preemptible)
        queue.may_preempt = False
        return chosen


def _ripe_at(job: Job) -> float:
    return (job.t_run or 0.0) + (job.attributes.preemptible_after or 0.0)


class _Look:
    """One walk down the queue, which supposes that each job gets the room that it needs."""

    def __init__(self, queue: QueueState, ripe: list[Job], now: float) -> None:
        self._queue, self._resources, self._now = queue, queue.resources, now
        self._ripe = sorted(ripe, key=lambda job: (job.urgency, -(job.t_run or 0), -job.id))
        self._state = self._resources.state.copy()  # as it will be once they have left
        for job in queue.yielding:
            self._state.release(self._resources.held[job])
        self._chosen: list[tuple[Job, Job]] = []

    def choose(self) -> list[tuple[Job, Job]]:
        queue, pending, front = self._queue, self._queue.pending, self._queue.reservations
        if front.deferred and not front.made:
            front.make_next(self._now)
        reserved = front.made.copy()
        queue.reset()
        served: list[tuple[Job, Size]] = []
        failures = 0
        while self._ripe and len(served) < _MOST_SERVED and failures < _MOST_FAILURES:
            job = pending.first()
            if job is None or job.urgency <= self._ripe[0].urgency:
                break
            if queue.quotas.covers(job) and queue.parking.look_back(job):
                continue
            if why := queue.why_withheld(job, self._now):
                queue.withhold(job, why, self._now)
            elif allocation := self._make_room(job):
                served.append((job, size := queue.sizes.of(job.request, allocation)))
                pending.set_aside(job)
                queue.charge(job, size)
            else:
                failures += 1 if queue.policy.backfills else _MOST_FAILURES
                queue.parking.for_equals(job)
                # Room that is made on its reservation would not be given to a later job.
                if job in reserved:
                    for grant in reserved[job].allocation.grants:
                        self._state.withdraw(grant.rank, cores=grant.cores, gpus=grant.gpus)
                    queue.promise(job)
        for job, size in served:
            queue.discharge(job, size)
        queue.reset()
        return self._chosen

    def _make_room(self, job: Job) -> Allocation | None:
        """Place the job, and choose the fewest ripe jobs that must leave for that."""
        state, held, matcher = self._state, self._resources.held, self._resources.matcher
        most = bisect_left(self._ripe, job.urgency, key=lambda victim: victim.urgency)
        if (demands := self._queue.demands.get(job.id)) and demands.next_at > self._now:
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
