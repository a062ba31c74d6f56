"""The books of one instance's queue. Nothing outside this package sees them."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, pairwise, starmap
from math import inf
from typing import Literal, NamedTuple

from skerry.jobspec.model import Request
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.reservation_table import Reservation
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.job import Demands, Job
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.groups import Groups
from skerry.scheduler.queue.parking import Parking
from skerry.scheduler.queue.pending import PendingQueue
from skerry.scheduler.queue.quotas import Quotas, QuotaViolation
from skerry.scheduler.queue.rules import Rules
from skerry.scheduler.queue.size import Size, Sizes

# Why a job may not start, whatever room there is.
Withheld = Literal["no_time_left", "preempting"] | QuotaViolation

_MOST_AT_ONCE = 3000  # of the calendar's effort: some 30 ms
# So many reservations take little time, so a job waits for them even if it would end before them.
_MOST_AWAITED = 64


class Policy(NamedTuple):
    """How many jobs get a reservation, and whether later ones may pass them."""

    name: str
    reservations: int
    backfills: bool = True


class Reservations:
    """The jobs at the front of the queue that do not fit. The pending queue has them set aside."""

    def __init__(self, calendar: Calendar) -> None:
        self.calendar = calendar
        self.made: dict[Job, Reservation] = {}  # in turn
        self.deferred: deque[Job] = deque()  # behind those: each is still to get its reservation
        self.made_at = 0.0  # when the first was
        self._horizon = -inf  # No deferred job can get a start before it.
        self._next_look = 0  # for a later one, once so many are made

    def __iter__(self) -> Iterator[Job]:
        return chain(self.made, self.deferred)

    @property
    def first(self) -> Job | None:
        return next(iter(self), None)

    def copy(self, resources: Resources) -> "Reservations":
        twin = Reservations(self.calendar.copy(resources.state))
        twin.made, twin.deferred = self.made.copy(), self.deferred.copy()
        twin.made_at = self.made_at
        return twin

    def substitute(self, job: Job, double: Job) -> None:
        if job in self.made:
            self.made = {double if key is job else key: each for key, each in self.made.items()}
        elif job in self.deferred:
            self.deferred[self.deferred.index(job)] = double

    def defer(self, job: Job) -> None:
        self.deferred.append(job)
        self._horizon = -inf

    def are_made_until(self, end: float, now: float, budget: float) -> bool:
        """Return whether no deferred job can get a start by then. False is not certain."""
        if len(self.deferred) <= _MOST_AWAITED:
            return not self.deferred
        if self._horizon <= end < inf and len(self.made) >= self._next_look:
            waiting = ((job.request, job.span) for job in self.deferred)
            self._horizon = self.calendar.horizon(waiting, now, end, budget)
            if self._horizon <= end:  # Looking in vain must not crowd out reserving.
                self._next_look = len(self.made) * 3 // 2 + 1
        return end < self._horizon

    def defer_all(self) -> None:
        """Drop the reservations. Their jobs keep their turns."""
        self.calendar.clear()
        self.deferred.extendleft(reversed(self.made))
        self.made.clear()
        self._horizon, self._next_look = -inf, 0

    @property
    def is_cold(self) -> bool:
        """Whether passes must do more before a reader may ask what the reservations leave."""
        if self.calendar.has_paused:
            return True
        if self.made or not self.deferred:
            return False
        # A reader drafts the first reservation in one go, so passes must make one that is dear.
        return self.calendar.effort_for_first(self.deferred[0].request) > _MOST_AT_ONCE

    def make_next(self, now: float, budget: float = inf) -> None:
        """Reserve for the first deferred job, or get as far with that as the budget allows."""
        job = self.deferred[0]
        if reservation := self.calendar.reserve_within(budget, job.id, job.request, now, job.span):
            if not self.made:
                self.made_at = now
            self.made[self.deferred.popleft()] = reservation

    def would_slip(self, resources: Resources, now: float) -> bool:
        """Return whether some reservation would start later if all were made again."""
        if len(self.made) < 2:
            return False
        trial = self.copy(resources)
        trial.defer_all()
        for job, reservation in self.made.items():
            trial.make_next(now)
            if trial.made[job].start > reservation.start:
                return True
        return False


class QueueState:
    """What waits, what runs and what is reserved."""

    def __init__(self, resources: Resources, policy: Policy, rules: Rules) -> None:
        self.resources, self.policy, self.rules = resources, policy, rules
        self.sizes = Sizes(resources)
        self.fairshare = FairShare(rules.half_life)
        self.pending = PendingQueue(self.fairshare)
        self.quotas = Quotas(rules, self.sizes, self.pending.goes_before)
        self.parking = Parking(resources, self.pending, self.quotas, self.sizes)
        self.groups = Groups()
        self.reservations = Reservations(Calendar(resources.matcher, resources.state))
        self.running: dict[int, tuple[Size, float]] = {}  # with its fraction of the cluster
        self.preemptible: dict[int, Job] = {}  # of the running jobs
        self.yielding: set[int] = set()  # those of them that have been told to stop
        self.demands: dict[int, Demands] = {}  # of the waiting jobs that others have yielded to
        self.deadline = inf  # A job whose time limit would pass this does not start.
        self.revision = 0  # changes whenever a waiting job's reason or a node may have
        self.may_preempt = True  # Something has happened since preemption last looked.
        # Since the last reset:
        self.too_long: dict[Request, float] = {}  # the least for which each failed; 0 if for room
        self.cost = 0  # of the reservations and the jobs tried in vain, in a pass's units
        self.has_withheld = False  # A job is parked that room alone would not let start.
        self.has_backfilled = False  # In this pass, a job has started behind a reservation or cap.
        self.has_turned = False  # Fair order has, among users whose order has decided something.
        self.standings: dict[str, float] = {}  # each waiting user's usage, when last compared
        self._compared_at = -1, -1  # No usage has changed while the epoch and revision are these.
        self.was_cut_short = False  # The last pass ran out of budget.
        self.was_in_vain = False  # It did so, and mostly not by starting jobs.
        self.restarts = 0  # how many resets in a row have followed such a pass

    def copy(self, reservations: Reservations) -> "QueueState":
        """Return books of their own, with a copy of those reservations. Jobs are shared."""
        twin = copy(self)
        twin.resources, twin.fairshare = self.resources.copy(), self.fairshare.copy()
        twin.reservations = reservations.copy(twin.resources)
        twin.pending = self.pending.copy(twin.fairshare)
        twin.sizes, twin.groups = self.sizes.copy(twin.resources), self.groups.copy()
        twin.quotas = self.quotas.copy(twin.sizes, twin.pending.goes_before)
        twin.parking = self.parking.copy(twin.resources, twin.pending, twin.quotas, twin.sizes)
        twin.running, twin.too_long = self.running.copy(), self.too_long.copy()
        twin.preemptible, twin.yielding = self.preemptible.copy(), self.yielding.copy()
        twin.demands, twin.standings = self.demands.copy(), self.standings.copy()
        return twin

    def detach(self, job: Job) -> None:
        """In a copy, go on with a double of a job that is about to change in the real queue."""
        is_preemptible, is_waiting = self.preemptible.get(job.id) is job, self.pending.knows(job)
        if not (is_preemptible or is_waiting or job.attributes.together):
            return
        double = replace(job, setback=copy(job.setback))
        if is_preemptible:
            self.preemptible[job.id] = double
        if is_waiting and job not in self.pending:
            self.reservations.substitute(job, double)
        for books in self.pending, self.quotas, self.groups:
            books.substitute(job, double)

    @property
    def effort(self) -> int:
        """The work of matching, parking and ordering so far, in a pass's units."""
        return (self.resources.matcher.effort + self.parking.effort + self.pending.effort) // 10

    def reset(self) -> None:
        """Drop all reservations, and give every waiting job another try that could start."""
        self.revision += 1
        self.restarts += self.was_in_vain
        self.may_preempt, self.was_cut_short, self.was_in_vain = True, False, False
        self.has_withheld = self.has_backfilled = self.has_turned = False
        self.cost, self.standings = 0, {}
        self.too_long.clear()
        self.reservations.defer_all()
        self.reservations.deferred.clear()
        self.parking.reset(at_caps_too=bool(self.yielding))

    def jumps_the_queue(self, job: Job) -> bool:
        """Return whether a new job goes before one that has a reservation, or is to get one."""
        front = self.reservations
        last = next(reversed(front.deferred or front.made), None)
        return last is not None and self.pending.goes_before(job, last)

    def compare_standings(self) -> None:
        """Set `has_turned` if waiting users have changed places since this was last called.

        Behind the reservations their order does not matter, as all their jobs are parked for room.
        """
        is_decisive = self.reservations.first or self.has_withheld
        if self.has_turned or not (self.rules.half_life and is_decisive):
            return
        front = {job.attributes.user for job in self.reservations}
        self._compared_at = self.fairshare.epoch, self.revision
        self.pending.effort += len(self.pending.lanes)
        before, usage = self.standings, self.fairshare.usage
        now = self.standings = {user: usage(user) for user in (*front, *self.pending.users)}
        users = sorted((user for user in now if user in before), key=before.__getitem__)
        counted = now if self.has_withheld or self.preemptible else front
        last = max((place for place, user in enumerate(users) if user in counted), default=-1)

        def keep_order(one: str, other: str) -> bool:
            return now[one] < now[other] if before[one] < before[other] else now[one] == now[other]

        # One that was level with the last in front may fall behind it.
        behind = (user for user in users[last + 1 :] if last >= 0 and now[user] <= now[users[last]])
        pairs = chain(pairwise(users[: last + 1]), ((users[last], user) for user in behind))
        self.has_turned = not all(starmap(keep_order, pairs))

    def add_standing(self, user: str) -> None:
        """Note the place of a user who has begun to wait."""
        if self.standings and self._compared_at == (self.fairshare.epoch, self.revision):
            self.standings[user] = self.fairshare.usage(user)
        else:
            self.compare_standings()

    def why_withheld(self, job: Job, now: float) -> Withheld | None:
        if job.duration > 0 and now + job.span > self.deadline:
            return "no_time_left"
        # It would take the room that is being made for a more urgent job.
        if self.yielding and job.attributes.preemptible_after is not None:
            return "preempting"
        return self.quotas.violation(job) if self.quotas.covers(job) else None

    def withhold(self, job: Job, why: Withheld, now: float) -> None:
        """Park the job, and with it all that are withheld for the same reason."""
        is_lasting = False
        if why == "no_time_left":
            self.parking.for_deadline(job, now, self.deadline)
        elif why == "preempting":
            self.parking.for_preemption(job)
        else:
            may_last = self.deadline == inf and not self.yielding
            is_lasting = self.parking.for_cap(job, why, may_last=may_last)
        self.has_withheld |= not is_lasting

    def promise(self, job: Job) -> None:
        """Keep room under its caps for a job that is to get a reservation."""
        if self.quotas.covers(job):
            self.quotas.promise(job)
            self.parking.note_claim(job, has_started=False)

    def charge(self, job: Job, size: Size) -> None:
        """Count a job towards its caps."""
        if self.quotas.covers(job):
            self.quotas.add(job, size)
            self.parking.note_claim(job, has_started=True)

    def discharge(self, job: Job, size: Size) -> None:
        """Undo `charge`. A reset must follow."""
        if self.quotas.covers(job):
            self.quotas.add(job, size, -1)
            self.parking.lift_caps_on(job)
