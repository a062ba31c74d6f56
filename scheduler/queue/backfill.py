"""Which waiting jobs start, and which get a reservation.

Jobs are taken in turn. One that fits now, and delays no reservation, starts. One that does not
is *deferred* to get a reservation while the policy has any left, and is otherwise parked, with
all that would fare no better. Reservations and parking last until resources come back or a job
jumps the queue, so nothing is tried again in vain.

Deferred jobs are reserved for only as far as it takes to rule out a later job that fits, since
more reservations could not let it in. A job starts once all ahead of it have theirs, but for many
that could get none before it ends.

Each exit sends the next pass back to the front. Where the walk takes several passes, as with many
reservations, exits could keep it from ever ending. A *scout*, a copy of the queue, then finishes
one, and its starts are those that would have been made had the exits been heard of that much later.

Reservations are not stored, so for a restart to change nothing, each start must be one that a new
scheduler would make. A backfilled start leaves most reservations as they would be made anew. The
others are made again after the pass, unless one would then be later: backfill must delay none.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import groupby
from math import inf
from operator import attrgetter
from weakref import ref

from skerry.jobspec.model import Request
from skerry.scheduler.match.compiled import Joined
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.match.search import Interrupted, tally
from skerry.scheduler.match.state import Outages, State
from skerry.scheduler.match.unreserved import Paused
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import HOLD_URGENCY, Job, JobState, Memo, Setback
from skerry.scheduler.queue.backoff import Backoff, nodes_to_avoid
from skerry.scheduler.queue.parking import Parking
from skerry.scheduler.queue.pending import PendingQueue
from skerry.scheduler.queue.preemption import Preemption
from skerry.scheduler.queue.rebooking import Rebooking
from skerry.scheduler.queue.rules import Rules
from skerry.scheduler.queue.segment import Lane
from skerry.scheduler.queue.state import Policy, QueueState
from skerry.scheduler.queue.view import QueueView

_POLICIES = (
    Policy("fcfs", 1, backfills=False),  # its one reservation only gives the estimate
    Policy("easy", 1),
    Policy("hybrid", 64),
    Policy("conservative", 1000),  # rebuilding more after every exit would cost seconds
)
POLICIES = tuple(policy.name for policy in _POLICIES)

# A pass stops after about this much work, some 20 ms with its commit, so that requests are
# answered in between. The unit is about 10 microseconds.
_PASS_BUDGET = 2000
_COST_OF_MATCH = 8  # beyond what the matcher counts
_COST_OF_LAUNCH = 4  # the part of that which is spared where no task is run
_COST_OF_RESERVATION = 20
_MOST_CHOICES = 1000  # that a match replays in one pass, beyond those on one node
# A wide match on nodes that all differ is made in parts too, but in no more than the memo holds.
_MOST_PLACEMENTS, _MOST_PARTS = 800, 20
_RESTARTS = 2  # in a row, before a scout may set out
_REACH = 2500  # The pass after those may try so much more, which mostly spares a scout.
# The most work that is thrown away although it is still sound. It is well within one pass, since
# work that spans two could be thrown away between them for ever.
_MOST_REDONE = _PASS_BUDGET * 9 // 10
# A look for jobs to preempt waits for the passes to end, since what they start may spare some. On a
# busy queue they may never, so it waits for so many seconds at most.
_LOOK_DELAY = 0.25
_LATE_SECONDS = 1.0  # a launch that takes less is not worth new reservations

_Starts = list[tuple[Job, Allocation]]
_lane_and_group = attrgetter("urgency", "attributes.user", "attributes.together")


class BackfillScheduler:
    """One instance's queue, as the core drives it. Everyone else reads its `view`.

    The core takes things out of service in `resources`, which tells the scheduler.
    """

    def __init__(
        self, resources: Resources, policy: str = "easy", rules: Rules | None = None
    ) -> None:
        self._open(QueueState(resources, _POLICIES[POLICIES.index(policy)], rules or Rules()))
        resources.on_outage = self._start_over
        self._in_service = resources.state.emptied()
        self._fitted: tuple[Request | None, Outages | None] = None, None  # the last in service
        # Whether spare passes reserve for deferred jobs. A lone reservation is left to the view.
        self.keeps_estimates = self._state.policy.reservations > 1
        self.runs_tasks = True  # Else starts cost less, and a pass makes more of them.
        # Passes before the next scout: as many as the last one took, so that what comes free
        # waits for a scout half of the time at most.
        self._scout_rests: float = 0

    def _open(self, state: QueueState) -> None:
        self._state, self._backoff, self._preemption = state, Backoff(), Preemption(state)
        self.resources, self.view = state.resources, QueueView(state)
        self._frozen: list[ref[QueueState]] = []  # the books of copies that `freeze` has made
        self._scout: BackfillScheduler | None = None
        self._interruptions = 0  # of the try that is under way
        self._busy_since = inf  # with passes, while preemptible jobs run
        self._is_waking = False  # The last pass only ended pauses.

    def copy(self, now: float) -> "BackfillScheduler":
        """Return a scheduler with books of its own. It shares the jobs, and changes none."""
        twin = copy(self)
        twin._open(self.view.scratch(now))
        twin._scout_rests = inf
        return twin

    def freeze(self, now: float) -> "BackfillScheduler":
        """Return a copy on which to try new jobs. No later change to a real job reaches it."""
        twin = self.copy(now)
        self._frozen.append(ref(twin._state, self._frozen.remove))
        return twin

    def preserve(self, job: Job) -> None:
        """Let frozen copies keep the job as it is, since it is about to change."""
        for each in self._frozen[:]:
            if state := each():
                state.detach(job)

    @property
    def is_scouting(self) -> bool:
        """Whether a copy decides what starts next."""
        return self._scout is not None

    @property
    def has_work(self) -> bool:
        """Whether a pass has a job to try, a reservation to make or jobs to describe."""
        front = self._state.reservations
        is_reserving = (front.deferred and self.keeps_estimates) or front.is_cold
        if self._scout or self._is_waking or is_reserving:
            return True
        return self._next() is not None or not self._state.pending.is_described

    @property
    def is_looking(self) -> bool:
        """Whether `preempt` has begun a look, and not finished it."""
        return self._preemption.is_looking

    @property
    def next_due(self) -> float:
        """When to call `schedule` and `preempt` if nothing happens first; 0 means at once."""
        return 0.0 if self.has_work else min(self._preemption.next_look, self._backoff.next_alarm)

    def set_deadline(self, deadline: float) -> None:
        """Start no job whose time limit would pass the deadline."""
        self._state.deadline = deadline

    def resume_use(self, use: Mapping[str, tuple[float, float]]) -> None:
        """Take back what `view.recent_use` gave, after the running jobs."""
        self._state.fairshare.resume(use)

    def enqueue(self, job: Job) -> None:
        """Add a job that has no open dependency. One that is held is left out."""
        if job.urgency == HOLD_URGENCY:
            return
        if job.setback:
            self._backoff.add(job)
            if job.setback.paused_until is not None:
                return
        self._add(self._state.groups.ready(job) if job.attributes.together else job)

    def enqueue_new(self, jobs: Iterable[Job]) -> None:
        """Do what `enqueue` does for each of some jobs that have never run, oldest first."""
        for (urgency, _, together), alike in groupby(jobs, _lane_and_group):
            if together or urgency == HOLD_URGENCY or self._scout:
                for job in alike:
                    self.enqueue(job)
            else:
                self._add(*alike)

    def dequeue(self, job: Job) -> None:
        """Undo `enqueue`, before the job's urgency, duration or setback changes."""
        self.preserve(job)
        if job.urgency == HOLD_URGENCY:
            return
        if job.setback:
            self._backoff.discard(job)
            if job.setback.paused_until is not None:
                return
        state = self._state
        if waiting := state.groups.unready(job) if job.attributes.together else job:
            if waiting not in state.pending or state.quotas.holds_up_others(waiting):
                state.parking.lift_caps_on(waiting)
                state.reset()
            state.pending.remove(waiting)
            if self._scout and not self._scout._can_do_without(waiting):
                self._scout = None

    def withdraw(self, job: Job) -> None:
        """Take a waiting job out for good."""
        self.dequeue(job)
        self._state.demands.pop(job.id, None)

    def recall(self, job: Job, memo: Memo) -> None:
        """Take back what the view said of a job before a restart."""
        if memo.demands:
            self._state.demands[job.id] = memo.demands
        if job.allocation is not None:
            self._move_end(job, memo.expected_end)
        if memo.is_yielding:
            self._state.yielding.add(job.id)

    def join_group(self, job: Job) -> None:
        """Add a job to its group. Every member must have joined before any is enqueued."""
        self._state.groups.join(job)

    def leave_group(self, job: Job) -> None:
        self._add(self._state.groups.leave(job))

    def occupy(self, job: Job) -> None:
        """Book the allocation of a job that was running before a restart."""
        assert job.allocation is not None, f"job {job.id} has no allocation to occupy"
        start, self._scout = job.t_run or 0.0, None
        self._take(job, job.allocation, start, start + (job.span or inf))

    @contextmanager
    def as_if_ended(self, job: Job) -> Iterator[PendingQueue]:
        """Give the waiting jobs, in the order that they would have if that running job ended."""
        state, user = self._state, job.attributes.user
        fraction = state.running[job.id][1] if state.pending.is_shared else 0
        if fraction:
            state.fairshare.change(user, -fraction, -inf)
        yield state.pending
        if fraction:
            state.fairshare.change(user, fraction, -inf)

    def has_room_for(self, job: Job) -> bool:
        """Return whether the job fits what is free, whatever is reserved."""
        state = self.resources.state
        return not state.index.is_full and self.resources.matcher.fits(job.request, state)

    def note_start(self, job: Job) -> None:
        """Count the job's limit from its real start, so that a slow launch moves the estimates."""
        if (end := job.expiration) is not None:
            self.note_stay(job, end + (job.attributes.grace or 0))

    def note_stay(self, job: Job, until: float) -> None:
        """Expect a running job to hold its resources until then, if that is later than thought."""
        if until > self._state.reservations.calendar.end_of(job.id) + _LATE_SECONDS:
            self._move_end(job, until)

    def expect_end(self, job: Job, end: float) -> None:
        """Follow a change of a running job's time limit. The reservations are made again."""
        if job.id not in self._state.yielding:
            self._scout = None
            self._move_end(job, end)

    def release(self, job: Job, at: float) -> None:
        """Take back the resources of a job whose attempt has ended."""
        state, user = self._state, job.attributes.user
        if self._frozen:
            self.preserve(job)
        state.parking.note_release(state.resources.held[job.id])
        state.resources.release(job.id)
        state.reservations.calendar.remove(job.id)
        size, fraction = state.running.pop(job.id)
        state.fairshare.change(user, -fraction, at)
        if job.is_void:
            state.fairshare.refund(user, fraction, max(at - (job.t_run or 0.0), 0.0))
        state.discharge(job, size)
        if state.preemptible.pop(job.id, None):
            state.yielding.discard(job.id)
        state.reset()

    def change_cluster(self, rebooking: Rebooking) -> set[int]:
        """Move to another cluster, and return the running jobs whose grants that touches."""
        state, resources, moved = self._state, self.resources, rebooking.finish()
        resources.take_over(rebooking.resources)
        state.sizes.forget()
        self._preemption.abandon()
        state.parking.reset(at_caps_too=True)
        state.pending.forget_traits()
        state.parking = Parking(resources, state.pending, state.quotas, state.sizes)
        state.reservations.calendar = rebooking.calendar
        self._start_over()
        return moved

    def shift(self, by: float) -> None:
        """Follow a step of the clock, once the jobs have."""
        state, calendar = self._state, self._state.reservations.calendar
        for job in state.running:
            calendar.set_end(job, calendar.end_of(job) + by)
        for rank in self.resources.down_since:
            self.resources.down_since[rank] += by
        state.deadline += by
        self._busy_since += by
        state.fairshare.shift(by)
        self._preemption.shift(by)
        self._backoff.shift(by)
        self._preemption.abandon()
        self._start_over()

    def schedule(
        self, now: float, budget: int = _PASS_BUDGET, *, to_come: Mapping[Lane, int] | None = None
    ) -> Iterator[tuple[Job, Allocation]]:
        """Make one bounded pass, and yield each job that starts. It is booked already.

        It passes no job that is still `to_come`: in one of those lanes, from that id on.
        """
        state, front = self._state, self._state.reservations
        state.fairshare.tick(now)
        if self._scout:
            yield from self._follow(self._scout, now, budget, to_come)
            return
        self._is_waking = not self._end_pauses(now)
        if self._is_waking:  # One of the others may be first in line.
            return
        if not state.was_cut_short and (front.made or state.pending.is_shared):
            starts = (each.start for each in front.made.values() if now > front.made_at)
            self._reset_if_outdated(now, is_overdue=any(start <= now for start in starts))
        self._scout_rests = max(self._scout_rests - 1, 0)
        is_stuck = state.restarts >= _RESTARTS and state.pending.is_described
        is_last_try = is_stuck and not self._scout_rests
        reach = _REACH if is_last_try else 0
        left = yield from self._walk(now, budget, reach, self._start, to_come)
        if is_last_try:
            state.restarts = 0
            if state.was_in_vain and not self.resources.state.index.is_full:
                self._scout = self.copy(now)
                state.reset()
        if not state.was_cut_short and (state.has_backfilled or state.pending.is_shared):
            self._reset_if_outdated(now)
        if left > 0:
            left -= self._reserve_ahead(now, left)
        if not state.pending.is_described:
            state.parking.describe_for(10 * max(left, budget // 4))

    def preempt(self, now: float, grace_of: Callable[[Job], float]) -> list[tuple[Job, Job]]:
        """Return each job that must now be stopped, with the more urgent one that it yields to."""
        is_busy = bool(self._state.preemptible) and self.has_work
        self._busy_since = min(self._busy_since, now) if is_busy else inf
        is_early = is_busy and not self.is_looking and now - self._busy_since < _LOOK_DELAY
        chosen = [] if is_early or self._scout or self._is_waking else self._preemption.choose(now)
        for job, _ in chosen:
            self._state.yielding.add(job.id)
            self._move_end(job, now + grace_of(job))  # What it holds can be reserved from then on.
        return chosen

    def _walk(
        self,
        now: float,
        budget: int,
        reach: int,
        start: Callable[[Job, Allocation, float], _Starts],
        to_come: Mapping[Lane, int] | None,
    ) -> Generator[tuple[Job, Allocation], None, int]:
        """Try jobs in turn, and return what is left of the budget. `reach` is not for starts."""
        state, front, matcher = self._state, self._state.reservations, self.resources.matcher
        left, on_starts, effort = budget + reach, 0, state.effort
        while left > 0 and on_starts < budget and (job := self._next()):
            if to_come and not state.pending.goes_before_all(job, to_come):
                break
            # Each time it gets a little longer, in case not all that it has found is remembered.
            matcher.patience = _MOST_CHOICES + 10 * self._interruptions
            matcher.most_placements = _MOST_PLACEMENTS if self._interruptions < _MOST_PARTS else inf
            try:
                found, self._interruptions = self._try(job, now), 0
            except (Interrupted, Paused):
                self._interruptions += 1
                left, state.revision = 0, state.revision + 1
                break
            finally:
                matcher.patience = inf
            cost, may_start = _COST_OF_MATCH, not front.deferred
            if found and not may_start:
                spent = front.calendar.effort
                may_start = front.are_made_until(now + (job.span or inf), now, left)
                cost += int(front.calendar.effort - spent)
            starts = start(job, found, now) if found and may_start else ()
            before, effort = effort, state.effort
            cost += effort - before
            if found and starts:
                cost += len(found.grants) - (0 if self.runs_tasks else _COST_OF_LAUNCH)
                on_starts += cost
                yield from starts
            elif found:
                # Ever more at once, so that a job that does start is matched only a few times.
                cost += self._reserve(now, len(front.made) // 2 + 1, left - cost)
                effort = state.effort  # The calendar has counted that.
            left -= cost
        left = min(left, budget - on_starts)
        state.was_cut_short = left <= 0 and self._next() is not None
        state.was_in_vain = state.was_cut_short and 2 * on_starts < budget
        if not state.was_cut_short:
            state.restarts = 0
        return left

    def _try(self, job: Job, now: float) -> Allocation | None:
        """Return where the job can start, or else take a step towards deferring or parking it."""
        state, is_capped = self._state, self._state.quotas.covers(job)
        if is_capped and state.parking.look_back(job):
            return None
        found = state.why_withheld(job, now) or self._match(job.request, job.span or inf, now)
        if is_capped and isinstance(found, Allocation):
            found = state.quotas.confine(job, found, state.reservations.calendar, now)
        if found is None:
            self._defer(job, now)
        elif not isinstance(found, Allocation):
            state.cost += _COST_OF_MATCH
            state.withhold(job, found, now)
        elif not job.setback or (found := self._steer(job, job.setback, found, now)):
            return found
        else:
            state.has_withheld = True
            state.parking.for_other_nodes(job)
        return None

    def _follow(
        self,
        scout: "BackfillScheduler",
        now: float,
        budget: int,
        to_come: Mapping[Lane, int] | None,
    ) -> Iterator[tuple[Job, Allocation]]:
        """Let the scout make a pass, and start what it does: here no less is free than there."""

        def start(job: Job, allocation: Allocation, now: float) -> _Starts:
            scout._start(job, allocation, now)
            return self._start(job, allocation, now)

        scout._state.fairshare.tick(now)
        yield from scout._walk(now, budget, 0, start, to_come)
        self._scout_rests += 1
        if not scout._state.was_in_vain:
            self._start_over()

    def _can_do_with(self, job: Job) -> bool:
        """Tell a scout of a new job. Return False if it is too urgent to wait for the walk."""
        if job.urgency > (self._next() or job).urgency:
            return False
        state = self._state
        if job.request.members or job.id in state.running:  # Its books of those are out of date.
            return True
        # Others too wait for the next walk, or arrivals could keep this one from ending.
        if state.pending.is_described and not state.jumps_the_queue(job):
            self._add(job)
        return True

    def _can_do_without(self, job: Job) -> bool:
        """Take a job out of a scout's queue. Return False if its walk would have to begin again."""
        state = self._state
        if job in state.pending and not state.quotas.holds_up_others(job):
            state.pending.remove(job)
        return not state.pending.knows(job)

    def _start_over(self) -> None:
        """Reset after a change that no start may overlook."""
        self._scout = None
        self._state.reset()

    def _end_pauses(self, now: float) -> bool:
        """Queue jobs whose pause is over. Return False if more are left than one pass takes."""
        for _ in range(_PASS_BUDGET):
            if not ((job := self._backoff.due(now)) and job.setback):
                return True
            self.dequeue(job)
            job.setback.advance()
            self.enqueue(job)
        return False

    def _reset_if_outdated(self, now: float, *, is_overdue: bool = False) -> None:
        """Begin again if a new scheduler, given the same jobs, might start one that waits."""
        state, front = self._state, self._state.reservations
        if state.cost > _MOST_REDONE:
            return  # What is dear to make again is kept: it is sound, and the next exit drops it.
        if state.pending.is_shared:
            state.compare_standings()
        if state.has_turned or is_overdue:
            state.reset()
        elif state.has_backfilled:
            state.has_backfilled, is_settled = False, front.calendar.is_settled
            if not is_settled and front.would_slip(state.resources, now):
                return
            might_fit = not is_settled and any(state.too_long.values())  # beside new reservations
            if might_fit or state.has_withheld or state.preemptible:
                state.reset()
            elif not is_settled:
                state.cost, state.revision = 0, state.revision + 1
                front.defer_all()

    def _add(self, job: Job | None, *behind: Job) -> None:
        if job is None:
            return
        state = self._state
        state.may_preempt = True
        if state.jumps_the_queue(job):
            state.reset()
        if self._scout and not self._scout._can_do_with(job):
            self._scout = None
        state.pending.add(job, *behind)
        if state.pending.is_shared and job.attributes.user not in state.standings:
            state.add_standing(job.attributes.user)

    def _move_end(self, job: Job, end: float) -> None:
        self._state.reservations.calendar.set_end(job.id, end)
        self._state.reset()

    def _next(self) -> Job | None:
        """Return the next job that could start, or be deferred."""
        state = self._state
        may_start = state.policy.backfills and not state.resources.state.index.is_full
        return state.pending.first() if may_start or self._may_defer() else None

    def _may_defer(self) -> bool:
        front = self._state.reservations
        return len(front.made) + len(front.deferred) < self._state.policy.reservations

    def _match(self, request: Request, duration: float, now: float) -> Allocation | None:
        if self.resources.state.index.is_full:
            return None
        too_long = self._state.too_long
        # Hashing a request costs about as much as matching it, so not while nothing has failed.
        if too_long and (least := too_long.get(request)) is not None and duration >= least:
            return None
        matcher, front = self.resources.matcher, self._state.reservations
        self._state.revision += front.calendar.has_paused
        allocation = front.calendar.match(request, now, duration, budget=_PASS_BUDGET)
        if allocation is None:
            fits_briefly = front.made and matcher.fits(request, self.resources.state)
            too_long[request] = duration if fits_briefly else 0
        return allocation

    def _steer(
        self, job: Job, setback: Setback, found: Allocation, now: float
    ) -> Allocation | None:
        """Return an allocation off the nodes where the job has failed, or None if it would wait."""
        state, cluster, matcher = self._state, self.resources.cluster, self.resources.matcher
        is_wary = setback.wary_until is not None
        for ranks in nodes_to_avoid(setback, cluster):
            if not any(ranks >> grant.rank & 1 for grant in found.grants):
                break
            others = (1 << len(cluster.nodes)) - 1 ^ ranks
            other = state.reservations.calendar.match(job.request, now, job.span, others)
            if other and not state.quotas.violation(job, state.sizes.of(job.request, other)):
                return other
            if is_wary and matcher.match(job.request, self._emptied(), others):
                return None
            is_wary = False  # A node on which it failed longer ago is not worth waiting for.
        return found

    def _defer(self, job: Job, now: float) -> None:
        """Put a job that does not fit in line for a reservation, or else park it."""
        state, front = self._state, self._state.reservations
        state.cost += _COST_OF_MATCH
        if not self._may_defer():
            if state.too_long.get(job.request):
                starts = (reservation.start for reservation in front.made.values())
                state.parking.for_time(job, now, starts, front.calendar)
            else:
                state.parking.for_room(job)
        elif self._is_in_service(job.request):
            state.pending.set_aside(job)
            front.defer(job)
            state.promise(job)
            state.revision += 1
        else:
            state.parking.for_service(job, self._emptied())

    def _is_in_service(self, request: Request) -> bool:
        """Return False if the request waits for a drained node, and so should hold up nobody."""
        state, matcher = self.resources.state, self.resources.matcher
        if not any(state.outages):
            return matcher.can_ever_fit(request)
        # A wide job is asked about after every exit.
        if self._fitted[0] != request or self._fitted[1] is not state.outages:
            if not matcher.fits(request, self._emptied()):
                return False
            self._fitted = request, state.outages
        return True

    def _emptied(self) -> State:
        """Return all that is in service, with nothing running."""
        if self._in_service.outages is not self.resources.state.outages:
            self._in_service = self.resources.state.emptied()
        return self._in_service

    def _reserve_ahead(self, now: float, budget: int) -> int:
        """Spend the rest of a pass on estimates, and return the cost."""
        front = self._state.reservations
        if not front.calendar.has_paused:
            most = len(front.deferred) if self.keeps_estimates else int(front.is_cold)
            return self._reserve(now, most, budget)
        front.calendar.resume(budget)
        self._state.revision += 1
        return budget

    def _reserve(self, now: float, most: int, budget: int) -> int:
        """Reserve for deferred jobs, as far as the budget goes, and return the cost."""
        state, front, cost = self._state, self._state.reservations, 0
        for _ in range(min(most, len(front.deferred))):
            effort, upkeep, choices = front.calendar.effort, front.calendar.upkeep, tally.choices
            front.make_next(now, max(budget - cost, _COST_OF_RESERVATION))
            state.revision += 1
            cost += (own := _COST_OF_RESERVATION + int(front.calendar.effort - effort))
            cost += tally.choices - choices
            if state.policy.backfills:  # Else no start waits for it, and it is never worth keeping.
                state.cost += own - int(front.calendar.upkeep - upkeep)
            if cost >= budget:
                break
        return cost

    def _start(self, job: Job, allocation: Allocation, now: float) -> _Starts:
        state, starts = self._state, [(job, allocation)]
        if state.reservations.made or state.has_withheld:
            state.has_backfilled = True
            if state.pending.is_shared:  # This start may turn back what the last one turned.
                state.compare_standings()
        state.pending.remove(job)
        if isinstance(allocation, Joined):
            starts = list(zip(state.groups.start(job), allocation.members, strict=True))
        for member, own in starts:
            state.demands.pop(member.id, None)
            if member.setback:  # Its alarm would else take a running job out of the queue.
                self._backoff.discard(member)
            self._take(member, own, now, now + (member.span or inf))
        return starts

    def _take(self, job: Job, allocation: Allocation, start: float, end: float) -> None:
        state = self._state
        if self._frozen:
            self.preserve(job)
        state.resources.take(job.id, allocation)
        state.reservations.calendar.add(job.id, allocation, end)
        state.revision += 1
        size = state.sizes.of(job.request, allocation)
        fraction = state.sizes.fraction(size)
        state.running[job.id] = size, fraction
        state.fairshare.change(job.attributes.user, fraction, start)
        state.charge(job, size)
        if job.attributes.preemptible_after is not None:
            state.preemptible[job.id], state.may_preempt = job, True
            if job.state is JobState.CLEANUP and job.reason and job.reason["code"] == "preempted":
                state.yielding.add(job.id)
