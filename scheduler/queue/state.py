"""The books of one instance's queue. Nothing outside this package sees them."""

from collections import deque
from copy import copy, deepcopy
from itertools import chain, pairwise
from math import inf
from typing import Literal, NamedTuple

from skerry.jobspec.model import Request
from skerry.scheduler.match.calendar import Calendar, Reservation
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Demands, Job
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.groups import Groups
from skerry.scheduler.queue.pending import PendingQueue
from skerry.scheduler.queue.quotas import Quotas, QuotaViolation
from skerry.scheduler.queue.rules import Rules
from skerry.scheduler.queue.size import Size, Sizes

# Why a job may not start, whatever room there is.
Withheld = Literal["no_time_left", "preempting"] | QuotaViolation

_NOTHING = Reservation(inf, Allocation(()), inf)


class Policy(NamedTuple):
    """How many jobs get a reservation, and whether later ones may pass them."""

    name: str
    reservations: int
    backfills: bool = True


class Reservations:
    """The jobs at the front of the queue that do not fit. They are not in the pending queue."""

    def __init__(self, calendar: Calendar) -> None:
        self.calendar = calendar
        self.made: dict[Job, Reservation] = {}  # in turn
        self.deferred: deque[Job] = deque()  # behind those: each is still to get its reservation
        self.made_at = 0.0  # when the first was

    @property
    def first(self) -> Job | None:
        return next(chain(self.made, self.deferred), None)

    def copy(self, resources: Resources) -> "Reservations":
        twin = Reservations(self.calendar.copy(resources.state))
        twin.made, twin.deferred = self.made.copy(), self.deferred.copy()
        twin.made_at = self.made_at
        return twin

    def make_next(self, now: float) -> Reservation:
        """Reserve for the first deferred job. It gets nothing if the search gives up."""
        job = self.deferred.popleft()
        if not self.made:
            self.made_at = now
        self.made[job] = self.calendar.reserve(job.id, job.request, now, job.span) or _NOTHING
        return self.made[job]


class QueueState:
    """What waits, what runs and what is reserved."""

    def __init__(self, resources: Resources, policy: Policy, rules: Rules) -> None:
        self.resources, self.policy, self.rules = resources, policy, rules
        self.sizes = Sizes(resources)
        self.fairshare = FairShare(rules.half_life)
        self.pending = PendingQueue(self.fairshare)
        self.quotas = Quotas(rules, self.sizes, self.pending.goes_before)
        self.groups = Groups()
        self.reservations = Reservations(Calendar(resources.matcher, resources.state))
        self.running: dict[int, tuple[Size, float]] = {}  # with its fraction of the cluster
        self.preemptible: dict[int, Job] = {}  # of the running jobs
        self.yielding: set[int] = set()  # those of them that have been told to stop
        self.demands: dict[int, Demands] = {}  # of the waiting jobs that others have yielded to
        self.deadline = inf  # A job whose time limit would pass this does not start.
        self.clock_offset = 0.0  # the sum of the clock's steps
        self.revision = 0  # changes whenever a waiting job's reason or a node may have
        self.may_preempt = True  # Something has happened since preemption last looked.
        # Since the last reset:
        self.too_long: dict[Request, float] = {}  # the least duration for which each has failed
        self.cost = 0  # of the reservations and the jobs tried in vain, in a pass's units
        self.has_backfilled = False  # A job has started behind a reservation or a cap.
        self.turns: list[tuple[float, str]] = []  # the waiting users in order, with their usage
        self.was_cut_short = False  # The last pass ran out of budget.
        self.restarts = 0  # how many resets in a row have followed such a pass

    def copy(self, reservations: Reservations) -> "QueueState":
        """Return books of their own, with a copy of those reservations. Jobs are shared."""
        twin = copy(self)
        twin.resources, twin.fairshare = self.resources.copy(), deepcopy(self.fairshare)
        twin.reservations = reservations.copy(twin.resources)
        twin.pending = self.pending.copy(twin.fairshare)
        twin.quotas, twin.groups = self.quotas.copy(twin.pending.goes_before), self.groups.copy()
        twin.running, twin.too_long = self.running.copy(), self.too_long.copy()
        twin.preemptible, twin.yielding = self.preemptible.copy(), self.yielding.copy()
        twin.demands = self.demands.copy()
        return twin

    def reset(self) -> None:
        """Drop all reservations, and give every waiting job another try."""
        self.revision += 1
        self.restarts += self.was_cut_short
        self.may_preempt, self.was_cut_short = True, False
        self.cost, self.has_backfilled, self.turns = 0, False, []
        self.quotas.forget_waiting()
        self.too_long.clear()
        reservations = self.reservations
        reservations.calendar.clear()
        for job in chain(reversed(reservations.deferred), reversed(reservations.made)):
            self.pending.add(job)
        reservations.made.clear()
        reservations.deferred.clear()
        self.pending.unpark_all()

    def fair_order_has_turned(self) -> bool:
        """Return whether two waiting users have changed places since this was last asked."""
        front = chain(self.reservations.made, self.reservations.deferred)
        users = {*self.pending.users, *(job.attributes.user for job in front)}
        usage = self.fairshare.usage
        before, self.turns = self.turns, sorted([(usage(user), user) for user in users])
        return not all(
            usage(user) < usage(other) if used < more else usage(user) == usage(other)
            for (used, user), (more, other) in pairwise(before)
        )

    def why_withheld(self, job: Job, now: float) -> Withheld | None:
        if job.duration > 0 and now + job.span > self.deadline:
            return "no_time_left"
        # It would take the room that is being made for a more urgent job.
        if self.yielding and job.attributes.preemptible_after is not None:
            return "preempting"
        return self.quotas.violation(job) if self.quotas.covers(job) else None

    def withhold(self, job: Job, why: Withheld) -> None:
        """Park the job, and with it all that are withheld for the same reason."""
        if isinstance(why, QuotaViolation):
            self.quotas.note_waiting(job, why)
        # A shorter job may have time, and a more urgent one would not be behind.
        if why == "no_time_left" or (isinstance(why, QuotaViolation) and why.behind):
            self.pending.of(job).park_duration_class(job)
        else:
            self.pending.of(job).park_request_class(job)
