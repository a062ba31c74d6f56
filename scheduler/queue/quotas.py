"""What keeps a job from starting although there is room, and the books that this is judged by."""

from collections.abc import Callable
from copy import copy, deepcopy
from math import inf
from typing import Literal, NamedTuple

from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.pending import PendingQueue
from skerry.scheduler.queue.rules import Caps, Rules
from skerry.scheduler.queue.size import Size, Sizes, at_least

_ROUNDING = 1e-6  # of sums of fractions of GPUs


class Scope(NamedTuple):
    kind: Literal["user", "queue", "copies"]
    name: str | int


class QuotaViolation(NamedTuple):
    """The cap that keeps a job from starting."""

    scope: Scope
    resource: str  # a field of Caps
    cap: float
    held: float
    wanted: float
    behind: Job | None = None  # if there is room, which an earlier job is waiting to use


class QuotaUsage:
    """Jobs pass a cap in turn: else a user's small jobs could starve their own large one."""

    def __init__(self, rules: Rules, goes_before: Callable[[Job, Job], bool]) -> None:
        self._rules = rules
        self._goes_before = goes_before
        self._has_rules = bool(rules.user_caps) or any(q.caps for q in rules.queues.values())
        self._held: dict[Scope, tuple[float, ...]] = {}
        self._blocked: dict[tuple[Scope, str], Job] = {}  # the first job to wait at each cap
        # The users and urgencies that are parked behind it: fair order may turn meanwhile.
        self._behind: set[tuple[Scope, str, str, int]] = set()
        self._promised: dict[Scope, list[tuple[Job, Size]]] = {}  # to jobs with a reservation

    @property
    def has_waiting(self) -> bool:
        return bool(self._blocked)

    def copy(self, goes_before: Callable[[Job, Job], bool]) -> "QuotaUsage":
        twin = QuotaUsage(self._rules, goes_before)
        twin._held, twin._blocked = self._held.copy(), self._blocked.copy()
        twin._behind = self._behind.copy()
        twin._promised = {scope: jobs.copy() for scope, jobs in self._promised.items()}
        return twin

    def forget_waiting(self) -> None:
        self._behind.clear()
        self._blocked.clear()
        self._promised.clear()

    def promise(self, job: Job, size: Size) -> None:
        for scope, _ in self._caps_on(job):
            self._promised.setdefault(scope, []).append((job, size))

    def covers(self, job: Job) -> bool:
        return self._has_rules or job.attributes.max_running > 0

    def add(self, job: Job, size: Size, sign: int = 1) -> None:
        for scope, _ in self._caps_on(job):
            before = self._held.pop(scope, (0, 0, 0))
            after = tuple(held + sign * more for held, more in zip(before, size, strict=False))
            if after[0]:
                self._held[scope] = after

    def breach(self, job: Job, size: Size, *, alone: bool = False) -> QuotaViolation | None:
        """`alone`: as if nothing else ran or waited."""
        for scope, caps in self._caps_on(job):
            holding = (0, 0, 0) if alone else self._held.get(scope, (0, 0, 0))
            for resource, cap, held, wanted in zip(Caps._fields, caps, holding, size, strict=False):
                if not wanted:
                    continue
                if held + wanted > cap + _ROUNDING:
                    return QuotaViolation(scope, resource, cap, held, wanted)
                if not alone and (first := self._ahead(job, scope, resource, cap - held - wanted)):
                    return QuotaViolation(scope, resource, cap, held, wanted, first)
        return None

    def note(self, job: Job, breach: QuotaViolation) -> None:
        first = self._blocked.get(cap := (breach.scope, breach.resource))
        if breach.behind:
            if first is breach.behind and first.attributes.user != job.attributes.user:
                self._behind.add((*cap, job.attributes.user, job.urgency))
        # One that is over the cap by itself, as after a change of rules, must hold up nobody.
        elif breach.wanted <= breach.cap and (first is None or self._goes_before(job, first)):
            self._blocked[cap] = job

    def _ahead(self, job: Job, scope: Scope, resource: str, spare: float) -> Job | None:
        """An earlier job that needs what this one would take."""
        first = self._blocked.get((scope, resource))
        is_parked = (scope, resource, job.attributes.user, job.urgency) in self._behind
        if first and (is_parked or self._goes_before(first, job)):
            return first
        for other, size in self._promised.get(scope, ()):
            if other is job:
                break
            if (spare := spare - getattr(size, resource)) < -_ROUNDING:
                return other
        return None

    def _caps_on(self, job: Job) -> list[tuple[Scope, Caps]]:
        terms, found = job.attributes, []
        if terms.max_running:
            found.append((Scope("copies", terms.submission_id), Caps(jobs=terms.max_running)))
        if caps := self._rules.caps_of(terms.user):
            found.append((Scope("user", terms.user), caps))
        queue = self._rules.queues.get(terms.queue or "")
        if queue and queue.caps:
            found.append((Scope("queue", queue.name), queue.caps))
        return found


class Quotas:
    def __init__(self, rules: Rules, resources: Resources) -> None:
        self.last_end = inf  # A job whose time limit would pass this does not start.
        self.fairness = FairShare(rules.half_life)
        self.lines = PendingQueue(self.fairness)
        self.tally = QuotaUsage(rules, self.lines.goes_before)
        self.sizes = Sizes(resources)
        self.preemptible: dict[int, Job] = {}  # of the running jobs
        self.yielding: set[int] = set()  # those of them that have been told to stop
        # With its share of the cluster, and since when it has held that.
        self._running: dict[int, tuple[Size, float, float]] = {}

    def copy(self) -> "Quotas":
        twin = copy(self)
        twin.fairness = deepcopy(self.fairness)
        twin.lines = self.lines.copy(twin.fairness)
        twin.tally = self.tally.copy(twin.lines.goes_before)
        twin.preemptible, twin.yielding = self.preemptible.copy(), self.yielding.copy()
        twin._running = self._running.copy()
        return twin

    def charge(self, job: Job, allocation: Allocation, at: float) -> None:
        if job.id in self._running:  # as after a rescan
            return
        size = self.sizes.of(job.request, allocation)
        share = self.sizes.share(size)
        self._running[job.id] = size, share, at
        self.fairness.change(job.attributes.user, share, at)
        if self.tally.covers(job):
            self.tally.add(job, size)
        if job.attributes.preemptible_after is not None:
            self.preemptible[job.id] = job
            if job.state is JobState.CLEANUP:
                self.yielding.add(job.id)

    def discharge(self, job: Job, at: float) -> None:
        size, share, since = self._running.pop(job.id)
        self.fairness.change(job.attributes.user, -share, at)
        if job.is_void:
            self.fairness.refund(job.attributes.user, share, max(at - since, 0.0))
        if self.tally.covers(job):
            self.tally.add(job, size, -1)
        if self.preemptible.pop(job.id, None):
            self.yielding.discard(job.id)

    def shift(self, by: float) -> None:
        self.last_end += by
        self.fairness.shift(by)
        for job, (size, share, since) in self._running.items():
            self._running[job] = size, share, since + by

    def size_of(self, job: Job) -> Size:
        """Of a running job."""
        return self._running[job.id][0]

    def is_too_long(self, job: Job, now: float) -> bool:
        return job.duration > 0 and now + job.span > self.last_end

    def would_take_room(self, job: Job) -> bool:
        """The room that is being made for a more urgent job."""
        return bool(self.yielding) and job.attributes.preemptible_after is not None

    def breach(self, job: Job) -> QuotaViolation | None:
        """By the least that the job could get."""
        if self.tally.covers(job):
            return self.tally.breach(job, self.sizes.least(job.request))
        return None

    def within_caps(
        self, job: Job, allocation: Allocation, calendar: Calendar, now: float
    ) -> tuple[Allocation, QuotaViolation | None]:
        """Ranges and whole nodes can come to more than that least."""
        if self.tally.breach(job, self.sizes.of(job.request, allocation)) is None:
            return allocation, None
        allocation = calendar.match(at_least(job.request), now, job.span) or allocation
        return allocation, self.tally.breach(job, self.sizes.of(job.request, allocation))

    def park_if_withheld(self, job: Job, now: float) -> bool:
        if self.is_too_long(job, now):
            self.lines.of(job).park_kind_of(job)
        elif self.would_take_room(job):
            self.lines.of(job).park_family_of(job)
        elif breach := self.breach(job):
            self.park_at_cap(job, breach)
        else:
            return False
        return True

    def park_at_cap(self, job: Job, breach: QuotaViolation) -> None:
        self.tally.note(job, breach)
        if breach.behind:  # A more urgent job of its family would not be behind.
            self.lines.of(job).park_kind_of(job)
        else:
            self.lines.of(job).park_family_of(job)

    def keep_room_for(self, job: Job) -> None:
        """Under its caps, while it has a reservation."""
        if self.tally.covers(job):
            self.tally.promise(job, self.sizes.least(job.request))
