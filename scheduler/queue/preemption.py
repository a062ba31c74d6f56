"""Which preemptible jobs must yield, so that more urgent ones can start.

Jobs yield only if that makes enough room, the least urgent and the youngest first.
That is a forecast: once they have left, a reservation or a cap may still keep the urgent job out.
They would then start and yield for ever, so one job's further demands come ever more slowly.

A look that is dear goes on in slices, on a copy of the books. What it chooses is then checked
against the real ones.
"""

from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from math import inf

from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.free import BookingError
from skerry.scheduler.match.reservation_table import Reservation
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Demands, Job, JobState
from skerry.scheduler.queue.size import Size
from skerry.scheduler.queue.state import QueueState

_MOST_SERVED = 256  # in one look; the exits that follow bring another
_MOST_FAILURES = 8
_SLICE = 1500  # in a pass's units: some 15 ms
_MOST_SLICES = 50  # After these, a look takes up no further job: its books are a second old.
_COST_OF_TRY = 8  # beyond what the matcher counts. Taking or releasing a grant costs 1.
_COST_OF_IDS = 6  # of a reservation, on one node
_REST_SECONDS = 0.0002  # after a look, for each preemptible job: some ten times what it costs
# After each time that jobs have yielded to one job. At first a newcomer may have taken its room.
_PAUSES = (0.0, 10.0, 60.0, 600.0, 3600.0)


class Preemption:
    """Chooses the jobs that must yield, and paces the looks for them."""

    def __init__(self, queue: QueueState) -> None:
        self._queue = queue
        self._rests_until = -inf
        self._ripens = inf  # when the next job that could help becomes preemptible
        self._look: _Look | None = None  # one that is unfinished

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    @property
    def next_look(self) -> float:
        if self._look:
            return 0.0
        # A look passes over jobs in sets, so it waits for the passes that describe them.
        if not self._queue.preemptible or not self._queue.pending.is_described:
            return inf
        return max(self._rests_until, 0.0 if self._queue.may_preempt else self._ripens)

    def abandon(self) -> None:
        """Drop an unfinished look."""
        self._look = None

    def shift(self, by: float) -> None:
        self._rests_until += by
        self._ripens += by
        for job, demands in self._queue.demands.items():
            self._queue.demands[job] = demands._replace(next_at=demands.next_at + by)

    def choose(self, now: float) -> list[tuple[Job, Job]]:
        """Return each job that must yield, with the one that it yields to."""
        if now < self.next_look:
            return []
        queue, chosen = self._queue, []
        if look := self._look or self._begin(now):
            self._look = look if look.advance() else None
            chosen = [pair for pair in look.take_chosen() if self._still_holds(*pair, look)]
            self._rests_until = now + _REST_SECONDS * len(queue.preemptible)
            if look.slices == 1:  # What happens from now on is not in its books.
                queue.may_preempt = False
        for urgent in {urgent.id for _, urgent in chosen}:
            made = queue.demands.get(urgent, Demands()).made
            queue.demands[urgent] = Demands(made + 1, now + _PAUSES[min(made, len(_PAUSES) - 1)])
            if queue.demands[urgent].next_at > now:
                self._ripens = min(self._ripens, queue.demands[urgent].next_at)
        return chosen

    def _begin(self, now: float) -> "_Look | None":
        queue, top = self._queue, self._queue.pending.top_urgency
        running = queue.preemptible.values() if top else ()
        lower = [job for job in running if job.urgency < top and job.state is JobState.RUN]
        moments = *map(_ripe_at, lower), *(each.next_at for each in queue.demands.values())
        self._ripens = min((at for at in moments if at > now), default=inf)
        # Listing them costs little.
        self._rests_until = now + _REST_SECONDS / 100 * len(queue.preemptible)
        queue.may_preempt = False
        ripe = [job for job in lower if _ripe_at(job) <= now]
        return _Look(queue, ripe, now) if ripe else None

    def _still_holds(self, victim: Job, urgent: Job, look: "_Look") -> bool:
        queue = self._queue
        is_same_run = queue.resources.held.get(victim.id) is look.held[victim.id]
        is_wanted = queue.pending.knows(urgent) and urgent.urgency > victim.urgency
        return is_same_run and is_wanted and victim.state is JobState.RUN


def _ripe_at(job: Job) -> float:
    return (job.t_run or 0.0) + (job.attributes.preemptible_after or 0.0)


class _Look:
    """One walk down the queue, which supposes that each job gets the room that it needs."""

    def __init__(self, queue: QueueState, ripe: list[Job], now: float) -> None:
        self._queue, self._now = queue, now
        self.held = queue.resources.held
        self.slices = 0  # that it has taken
        self._ripe = sorted(ripe, key=lambda job: (job.urgency, -(job.t_run or 0), -job.id))
        self._state = queue.resources.state.copy()  # as it will be once they have left
        self._most_room: State | None = None  # that any job from here on could be given
        self._served: list[tuple[Job, Size]] = []
        self._chosen: list[tuple[Job, Job]] = []
        self._steps = self._walk()

    def advance(self) -> bool:
        """Work for one slice, and return whether there is more to do."""
        queue, cost = self._queue, -self._queue.effort
        is_over = True
        for step in self._steps:
            if (cost := cost + step) + queue.effort > _SLICE:
                is_over = False
                break
        self.slices += 1
        if self.slices == 1:
            if not is_over:
                self._queue = queue.copy(queue.reservations)
                self.held = self._queue.resources.held
            for job, size in self._served:
                queue.discharge(job, size)
            queue.reset()
        return not is_over

    def take_chosen(self) -> list[tuple[Job, Job]]:
        chosen, self._chosen = self._chosen, []
        return chosen

    def _walk(self) -> Iterator[int]:
        """Yield the cost of each step. After any of them, `_queue` may have become a copy."""
        front = self._queue.reservations
        if front.deferred and not front.made:
            front.make_next(self._now, _SLICE)
        # The real calendar moves on between slices.
        calendar, reserved = front.calendar.copy(self._state.copy()), front.made.copy()
        first, failures = front.first, 0
        unserved: list[Job] = []  # whose reservations are yet to be taken out of `_state`
        self._queue.reset()
        yield from self._release(list(self._queue.yielding))
        while self._ripe and failures < _MOST_FAILURES:
            yield _COST_OF_TRY
            queue, job = self._queue, self._queue.pending.first()
            has_had_enough = len(self._served) == _MOST_SERVED or self.slices >= _MOST_SLICES
            if job is None or job.urgency <= self._ripe[0].urgency or has_had_enough:
                break
            if queue.quotas.covers(job) and queue.parking.look_back(job):
                continue
            if why := queue.why_withheld(job, self._now):
                queue.withhold(job, why, self._now)
                continue
            # Room that is made on their reservations would not be given to a later job.
            for each in unserved:
                yield from self._keep_for(each, reserved.get(each), calendar)
            unserved.clear()
            allocation = yield from self._make_room(job)
            queue = self._queue
            if allocation:
                self._served.append((job, size := queue.sizes.of(job.request, allocation)))
                queue.pending.set_aside(job)
                queue.charge(job, size)
                continue
            failures += 1 if queue.policy.backfills else _MOST_FAILURES
            queue.parking.for_equals(job)
            if job is first or job in reserved:
                unserved.append(job)
                queue.promise(job)

    def _keep_for(self, job: Job, made: Reservation | None, calendar: Calendar) -> Iterator[int]:
        """Withdraw the job's reservation, which is made first if that was too dear until now."""
        while made is None:
            made = calendar.reserve_within(_SLICE, job.id, job.request, self._now, job.span)
            yield _SLICE
        for grant in calendar.grants_of(made):
            self._state.withdraw(grant.rank, cores=grant.cores, gpus=grant.gpus)
            yield _COST_OF_IDS

    def _make_room(self, job: Job) -> Generator[int, None, Allocation | None]:
        """Place the job, and choose the fewest ripe jobs that must leave for that."""
        state, ripe, matcher = self._state, self._ripe, self._queue.resources.matcher
        if allocation := matcher.least(job.request, state):
            state.take(allocation)
            return allocation
        demands = self._queue.demands.get(job.id)
        if demands and demands.next_at > self._now:
            return None
        if self._most_room and not matcher.fits(job.request, self._most_room):
            return None
        most = bisect_left(ripe, job.urgency, key=lambda victim: victim.urgency)
        before = state.copy()
        # So many of the ripe jobs are supposed to have left; and the counts that bound the answer.
        gone, too_few, enough = 0, 0, most + 1
        while too_few + 1 < enough:
            count = (too_few + enough) // 2 if allocation else min(2 * gone + 1, most)
            yield from self._release(victim.id for victim in ripe[gone:count])
            for victim in ripe[count:gone]:
                state.take(self.held[victim.id])
                yield len(self.held[victim.id].grants)
            gone = count
            if found := matcher.least(job.request, state):
                allocation, enough = found, count
            else:
                too_few = count
            yield _COST_OF_TRY
        if allocation is None:
            self._most_room, self._state = state, before
            return None
        yield from self._release(victim.id for victim in ripe[gone:enough])
        state.take(allocation)
        leaving = []
        for position in reversed(range(enough)):
            try:
                state.take(held := self.held[ripe[position].id])  # Those not in its way may stay.
            except BookingError:
                leaving.append((ripe.pop(position), job))
            yield len(held.grants)
        self._chosen += leaving
        return allocation

    def _release(self, jobs: Iterable[int]) -> Iterator[int]:
        for job in jobs:
            self._state.release(self.held[job])
            yield len(self.held[job].grants)
