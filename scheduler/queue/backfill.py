"""Which waiting jobs start, and which get a reservation.

Jobs are taken in turn. One that fits now, and delays no reservation, starts. One that does not
is owed a reservation while the policy has any left, and is otherwise parked. Reservations and
parking last until resources come back or a job jumps the queue, so nothing is tried again in vain.

What is owed is reserved only as far as it takes to rule out a later job that fits, since more
reservations could not let it in. No job starts until all ahead of it have theirs.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain
from math import inf
from typing import NamedTuple

from skerry.jobspec.model import Request
from skerry.scheduler.match.calendar import Calendar, Reservation
from skerry.scheduler.match.joint import Joined
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.job import HOLD_URGENCY, Job, Setback
from skerry.scheduler.queue.backoff import Backoff, shunned
from skerry.scheduler.queue.groups import Groups
from skerry.scheduler.queue.quotas import Quotas
from skerry.scheduler.queue.rules import Rules
from skerry.scheduler.queue.size import Sizes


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
_COST_OF_RESERVED_NODE = 6
# Each exit sends the next pass back to the front. After this many in a row that never got to the
# end of the line, one pass may look this many times as far.
_MOST_RESTARTS = 32
_LATE_SECONDS = 1.0  # a launch that takes less is not worth new reservations
_NOTHING = Reservation(inf, Allocation(()), inf)


class BackfillScheduler:
    def __init__(
        self, resources: Resources, policy: str = "easy", rules: Rules | None = None
    ) -> None:
        self.resources = resources
        self.policy = policy
        self.rules = rules or Rules()
        self.rationing = Quotas(self.rules, resources)
        self.lines = self.rationing.lines
        self.groups = Groups()
        self.backoff = Backoff()
        self.changes = 0  # counts whatever might call for a preemption
        self.calendar = Calendar(resources.matcher, resources.state)
        self.reserved: dict[Job, Reservation] = {}  # in turn; these are not in the line
        self.ends: dict[int, float] = {}  # when each running job is expected to end
        self.revision = 0  # changes whenever a waiting job's reason may
        self._policy = _BY_NAME[policy]
        # Whether spare passes make what is owed. A lone reservation can wait until someone asks.
        self.keeps_estimates = self._policy.reservations > 1
        self._owed: deque[Job] = deque()  # in turn, behind those; nor are these in the line
        self._in_service = resources.state.emptied()
        self._was_cut_short, self._restarts = False, 0
        self._too_long: dict[Request, float] = {}  # the least duration for which each has failed

    @property
    def backfills(self) -> bool:
        return self._policy.backfills

    @property
    def first_in_line(self) -> Job | None:
        """Of the jobs that have a reservation, or are owed one."""
        return next(chain(self.reserved, self._owed), None)

    @property
    def top_urgency(self) -> int:
        first = self.first_in_line
        return max(self.lines.top_urgency, first.urgency if first else 0)

    @property
    def blocker(self) -> Job | None:
        """The job that, without backfill, holds up all the others."""
        return None if self._policy.backfills else self.first_in_line

    @property
    def has_work(self) -> bool:
        return self._next() is not None or (self.keeps_estimates and bool(self._owed))

    @property
    def waiting(self) -> int:
        return len(self.reserved) + len(self._owed) + len(self.lines)

    @property
    def is_owing(self) -> bool:
        """Whether a reservation is still to be made."""
        return bool(self._owed)

    def copy(self) -> "BackfillScheduler":
        """On which to try new jobs. It shares the jobs, and changes none of them."""
        twin = copy(self)
        twin.resources, twin.rationing = self.resources.copy(), self.rationing.copy()
        twin.calendar = self.calendar.copy(twin.resources.state)
        twin.lines, twin.groups, twin.backoff = twin.rationing.lines, self.groups.copy(), Backoff()
        twin.reserved, twin._owed = self.reserved.copy(), self._owed.copy()
        twin.ends, twin._too_long = self.ends.copy(), self._too_long.copy()
        return twin

    def enqueue(self, job: Job) -> None:
        if job.urgency == HOLD_URGENCY:
            return
        if job.setback:
            self.backoff.add(job)
            if job.setback.paused_until is not None:
                return
        self._line_up(self.groups.ready(job) if job.attributes.together else job)

    def dequeue(self, job: Job) -> None:
        if job.urgency == HOLD_URGENCY:
            return
        if job.setback:
            self.backoff.discard(job)
            if job.setback.paused_until is not None:
                return
        if waiting := self.groups.unready(job) if job.attributes.together else job:
            if waiting not in self.lines or self.rationing.tally.has_waiting:
                self.replan()
            self.lines.remove(waiting)

    def leave_group(self, job: Job) -> None:
        self._line_up(self.groups.leave(job))

    def occupy(self, job: Job) -> None:
        """For a job that was running before a restart or a rescan."""
        assert job.allocation is not None, f"job {job.id} has no allocation to occupy"
        self._take(job, job.allocation, job.t_run or 0.0, _gone_by(job))

    def note_yield(self, job: Job, gone_by: float) -> None:
        """What it holds can be reserved from then on."""
        self.rationing.yielding.add(job.id)
        self._move_end(job, gone_by)

    def note_start(self, job: Job) -> None:
        """A limit runs from the real start, so a slow launch moves the estimates behind it."""
        if (end := _gone_by(job)) < inf:
            self.note_stay(job, end)

    def note_stay(self, job: Job, until: float) -> None:
        """It may hold its resources for longer than was thought."""
        if until > self.ends[job.id] + _LATE_SECONDS:
            self._move_end(job, until)

    def _move_end(self, job: Job, end: float) -> None:
        self.ends[job.id] = end
        self.calendar.set_end(job.id, end)
        self.replan()

    def release(self, job: Job, at: float) -> None:
        assert job.allocation is not None, f"job {job.id} has no allocation to release"
        self.resources.release(job.id)
        self.calendar.remove(job.id)
        del self.ends[job.id]
        self.rationing.discharge(job, at)
        self.replan()

    def change_cluster(self, cluster: Cluster, running: Sequence[Job]) -> None:
        """Running jobs keep whatever of their grants the new cluster has."""
        before, held = self.resources.cluster, self.resources.held
        self.resources.start_over(cluster)
        self.rationing.sizes = Sizes(self.resources)
        self.calendar = Calendar(self.resources.matcher, self.resources.state)
        for job in running:
            # From the first grant each time, so that hardware that comes back is theirs again.
            job.record = job.record or to_record(held[job.id], before)
            job.allocation = from_record(job.record, cluster)
            self.occupy(job)
        self.replan()

    def shift(self, by: float) -> None:
        """After a step of the clock, once the jobs have moved."""
        for job in self.ends:
            self.ends[job] += by
            self.calendar.set_end(job, self.ends[job])
        for rank in self.resources.down_since:
            self.resources.down_since[rank] += by
        self.rationing.shift(by)
        self.backoff.reset_alarms()
        self.replan()

    def replan(self) -> None:
        """Drop all reservations, and give every waiting job another try."""
        self.revision += 1
        self.changes += 1
        self.rationing.tally.forget_waiting()
        self._restarts += self._was_cut_short
        self._was_cut_short = False
        self.calendar.clear()
        self._too_long.clear()
        for job in chain(reversed(self._owed), reversed(self.reserved)):
            self.lines.add(job)
        self.reserved.clear()
        self._owed.clear()
        self.lines.unpark_all()

    def plan(self, now: float, budget: int = _PASS_BUDGET) -> Iterator[tuple[Job, Allocation]]:
        """One bounded pass. What it yields is already booked."""
        reach = _MOST_RESTARTS if self._restarts >= _MOST_RESTARTS else 1
        budget *= reach
        self.rationing.fairness.tick(now)
        while (job := self.backoff.due(now)) and job.setback:
            self.dequeue(job)
            job.setback.advance()
            self.enqueue(job)
        while budget > 0 and (job := self._next()):
            budget -= _COST_OF_MATCH
            if self.rationing.park_if_withheld(job, now):
                continue
            allocation = self._match(job.request, job.span or inf, now)
            if allocation and self.rationing.tally.covers(job):
                allocation, breach = self.rationing.within_caps(job, allocation, self.calendar, now)
                if breach:
                    self.rationing.park_at_cap(job, breach)
                    continue
            if allocation and job.setback:
                budget -= _COST_OF_MATCH
                if not (allocation := self._steer(job, job.setback, allocation, now)):
                    self.lines.of(job).park_family_of(job)
                    continue
            if allocation and self._owed:
                # Ever more at once, so that a job that does start is matched only a few times.
                budget -= self._reserve_owed(now, len(self.reserved) // 2 + 1, budget)
            elif allocation:
                # However far it looks, a pass starts no more than usual.
                budget -= len(allocation.grants) * reach + _COST_OF_MATCH * (reach - 1)
                yield from self._start(job, allocation, now)
            else:
                self._put_off(job, now)
        self._was_cut_short = budget <= 0
        if reach > 1 or not self._was_cut_short:
            self._restarts = 0
        if self.keeps_estimates and budget > 0:
            self._reserve_owed(now, len(self._owed), budget // reach)

    def estimate(self, now: float) -> None:
        """Makes the first reservation, if no pass has needed it yet."""
        if self._owed and not self.reserved:
            self._reserve_owed(now, 1, _PASS_BUDGET)

    def users_ahead_of(self, job: Job) -> list[str]:
        """Those with equally urgent jobs waiting who have used less of late, the least first."""
        if not self.lines.are_shared:
            return []
        users = set(self.lines.users_at(job.urgency))
        users |= {
            j.attributes.user for j in chain(self.reserved, self._owed) if j.urgency == job.urgency
        }
        standing = self.rationing.fairness.standing
        return sorted(
            (u for u in users if standing(u) < standing(job.attributes.user)), key=standing
        )

    def _line_up(self, job: Job | None) -> None:
        if job is None:
            return
        self.changes += 1
        last = next(reversed(self._owed or self.reserved), None)
        if last and self.lines.goes_before(job, last):
            self.replan()
        self.lines.add(job)

    def _steer(
        self, job: Job, setback: Setback, found: Allocation, now: float
    ) -> Allocation | None:
        """Away from the nodes on which it has failed. None if it would rather wait."""
        cluster, matcher, rationing = self.resources.cluster, self.resources.matcher, self.rationing
        is_wary = setback.wary_until is not None
        for ranks in shunned(setback, cluster):
            if not any(ranks >> grant.rank & 1 for grant in found.grants):
                break
            others = (1 << len(cluster.nodes)) - 1 ^ ranks
            other = self.calendar.match(job.request, now, job.span, others)
            if other and not rationing.tally.breach(job, rationing.sizes.of(job.request, other)):
                return other
            if is_wary and matcher.match(job.request, self._emptied(), others):
                return None
            is_wary = False  # A node on which it failed longer ago is not worth waiting for.
        return found

    def _start(self, job: Job, allocation: Allocation, now: float) -> list[tuple[Job, Allocation]]:
        self.lines.remove(job)
        if job.setback:
            self.backoff.discard(job)
        starts = [(job, allocation)]
        if isinstance(allocation, Joined):
            starts = list(zip(self.groups.start(job), allocation.parts, strict=True))
        for member, part in starts:
            self._take(member, part, now, now + (member.span or inf))
        return starts

    def _put_off(self, job: Job, now: float) -> None:
        line = self.lines.of(job)
        if self._reservations_left() and self._is_in_service(job.request):
            line.remove(job)
            self._owed.append(job)
            self.rationing.keep_room_for(job)
            self.revision += 1
        elif self._match(job.request, line.shortest_like(job), now):
            line.park_kind_of(job)
        else:
            line.park_family_of(job)

    def _next(self) -> Job | None:
        """The next job that could start, or be owed a reservation."""
        may_start = self._policy.backfills and not self.resources.state.index.is_full
        return self.lines.first() if may_start or self._reservations_left() else None

    def _reservations_left(self) -> int:
        return self._policy.reservations - len(self.reserved) - len(self._owed)

    def _match(self, request: Request, duration: float, now: float) -> Allocation | None:
        too_long = self._too_long.get(request)
        if too_long is not None and duration >= too_long:
            return None
        allocation = self.calendar.match(request, now, duration)
        if allocation is None:
            fits_briefly = self.resources.matcher.fits(request, self.resources.state)
            self._too_long[request] = duration if fits_briefly else 0
        return allocation

    def _is_in_service(self, request: Request) -> bool:
        """If not, it waits for a drained node, and so holds up nobody."""
        state, matcher = self.resources.state, self.resources.matcher
        if not any(state.outages):
            return matcher.can_ever_fit(request)
        return matcher.fits(request, self._emptied())

    def _emptied(self) -> State:
        """All that is in service, with nothing running."""
        if self._in_service.outages is not self.resources.state.outages:
            self._in_service = self.resources.state.emptied()
        return self._in_service

    def _reserve_owed(self, now: float, most: int, budget: int) -> int:
        """At least one, if any is owed. Returns the cost."""
        cost = 0
        for _ in range(min(most, len(self._owed))):
            job = self._owed.popleft()
            reservation = self.calendar.reserve(job.id, job.request, now, job.span)
            self.reserved[job] = reservation = reservation or _NOTHING  # if its search gave up
            self.revision += 1
            grants = reservation.allocation.grants
            cost += _COST_OF_RESERVATION + _COST_OF_RESERVED_NODE * len(grants)
            if cost >= budget:
                break
        return cost

    def _take(self, job: Job, allocation: Allocation, start: float, end: float) -> None:
        self.resources.take(job.id, allocation)
        self.calendar.add(job.id, allocation, end)
        self.ends[job.id] = end
        self.revision += 1
        self.changes += job.attributes.preemptible_after is not None
        self.rationing.charge(job, allocation, start)


def _gone_by(job: Job) -> float:
    return (job.expiration or inf) + (job.attributes.grace or 0)
