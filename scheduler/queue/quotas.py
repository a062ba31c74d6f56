"""Caps on what runs at once: a user's, a queue's, or that of one submission's copies."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from math import inf
from typing import Literal, NamedTuple

from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.rules import EVERYONE, Caps, Rules
from skerry.scheduler.queue.size import ROUNDING, Size, Sizes, at_least

Scope = tuple[Literal["user", "queue", "copies"], str | int]  # whose cap: its kind, and its name


class QuotaViolation(NamedTuple):
    """The cap that keeps a job from starting."""

    scope: Scope
    resource: str  # a field of Caps
    cap: float
    held: float
    wanted: float
    behind: Job | None = None  # if there is room, which an earlier job is waiting to use


class Quotas:
    """What is held under each cap, and who waits at it.

    Jobs pass a cap in turn: else a user's small jobs could starve their own large one.
    """

    def __init__(self, rules: Rules, sizes: Sizes, goes_before: Callable[[Job, Job], bool]) -> None:
        self._rules, self._sizes, self._goes_before = rules, sizes, goes_before
        self._has_rules = bool(rules.user_caps) or any(q.caps for q in rules.queues.values())
        self._held: dict[Scope, tuple[float, ...]] = {}
        self._blocked: dict[tuple[Scope, str], Job] = {}  # the first job to wait at each cap
        # The urgencies and users that are parked behind it: fair order may turn meanwhile.
        self._behind: dict[tuple[Scope, str], frozenset[tuple[int, str]]] = {}
        self._promised: dict[Scope, list[tuple[Job, Size]]] = {}  # to jobs with a reservation
        self._promised_in_all: dict[tuple[Scope, str], float] = {}

    def copy(self, sizes: Sizes, goes_before: Callable[[Job, Job], bool]) -> "Quotas":
        twin = copy(self)
        twin._sizes = sizes
        twin._held, twin._blocked = self._held.copy(), self._blocked.copy()
        twin._behind, twin._goes_before = self._behind.copy(), goes_before
        twin._promised = {scope: jobs.copy() for scope, jobs in self._promised.items()}
        twin._promised_in_all = self._promised_in_all.copy()
        return twin

    def substitute(self, job: Job, double: Job) -> None:
        for scope, _ in self.caps_on(job):
            for cap in ((scope, resource) for resource in Caps._fields):
                if self._blocked.get(cap) is job:
                    self._blocked[cap] = double
            for position, (other, size) in enumerate(self._promised.get(scope, ())):
                if other is job:
                    self._promised[scope][position] = double, size

    def covers(self, job: Job) -> bool:
        """Return False if no cap can apply to the job."""
        return self._has_rules or job.attributes.max_running > 0

    def caps_on(self, job: Job) -> list[tuple[Scope, Caps]]:
        """Return the job's caps, in the order in which they are checked."""
        attributes, rules = job.attributes, self._rules
        found: list[tuple[Scope, Caps]] = []
        if attributes.max_running:
            found.append((("copies", attributes.submission_id), Caps(jobs=attributes.max_running)))
        if caps := rules.user_caps.get(attributes.user) or rules.user_caps.get(EVERYONE):
            found.append((("user", attributes.user), caps))
        if (queue := rules.queues.get(attributes.queue or "")) and queue.caps:
            found.append((("queue", queue.name), queue.caps))
        return found

    def add(self, job: Job, size: Size, sign: int = 1) -> None:
        """Count a job that runs; or, with a sign of -1, count it no longer."""
        for scope, _ in self.caps_on(job):
            before = self._held.pop(scope, (0, 0, 0))
            after = tuple(held + sign * more for held, more in zip(before, size, strict=False))
            if after[0]:
                self._held[scope] = after

    def promise(self, job: Job) -> None:
        """Keep room under its caps for a job that has a reservation."""
        size = self._sizes.least(job.request)
        for scope, _ in self.caps_on(job):
            self._promised.setdefault(scope, []).append((job, size))
            for resource, amount in zip(Caps._fields, size, strict=False):
                self._promised_in_all[scope, resource] = self.promised(scope, resource) + amount

    def promised(self, scope: Scope, resource: str) -> float:
        return self._promised_in_all.get((scope, resource), 0)

    def forget_promises(self) -> None:
        self._promised.clear()
        self._promised_in_all.clear()

    def note_waiting(self, job: Job, violation: QuotaViolation) -> None:
        """Keep later jobs from passing one that is parked at a cap."""
        first = self._blocked.get(cap := (violation.scope, violation.resource))
        # One that is over the cap by itself, as after a change of rules, must hold up nobody.
        may_block = not violation.behind and violation.wanted <= violation.cap
        if may_block and (first is None or self._goes_before(job, first)):
            self._blocked[cap] = job

    def note_behind(self, scope: Scope, resource: str, lanes: Iterable[tuple[int, str]]) -> None:
        """Note the urgencies and users of the jobs that are parked behind the first at a cap."""
        user = self._blocked[cap := (scope, resource)].attributes.user
        others = frozenset(lane for lane in lanes if lane[1] != user)
        self._behind[cap] = others | self._behind.get(cap, others)

    def forget_waiting(self, scope: Scope) -> None:
        for resource in Caps._fields:
            self._blocked.pop((scope, resource), None)
            self._behind.pop((scope, resource), None)

    def first_at(self, scope: Scope, resource: str) -> Job | None:
        return self._blocked.get((scope, resource))

    def first_in_line(self, job: Job) -> list[tuple[Scope, str, Job]]:
        """Return the first job to wait at each of that job's own caps, and at each queue's."""
        own = (scope for scope, _ in self.caps_on(job) if scope[0] != "queue")
        scopes: list[Scope] = [*own, *(("queue", name) for name in self._rules.queues)]
        caps = ((scope, resource) for scope in scopes for resource in Caps._fields)
        return [(*cap, self._blocked[cap]) for cap in caps if cap in self._blocked]

    def holds_up_others(self, job: Job) -> bool:
        return bool(self._blocked) and any(each is job for *_, each in self.first_in_line(job))

    def open_to(self, job: Job) -> Iterator[tuple[Scope, str, float, float]]:
        """Yield each of the job's caps at which no earlier job waits, and how much is spare."""
        for scope, caps in self.caps_on(job):
            holding = self._held.get(scope, (0, 0, 0))
            for resource, cap, held in zip(Caps._fields, caps, holding, strict=True):
                first = self._blocked.get((scope, resource))
                if cap < inf and not (first and self._goes_before(first, job)):
                    yield scope, resource, cap, cap - held

    def violation(
        self, job: Job, size: Size | None = None, *, alone: bool = False
    ) -> QuotaViolation | None:
        """Return the cap that the job would exceed at that size, by default its smallest.

        If `alone`, judge it as if nothing else ran or waited.
        """
        size = size or self._sizes.least(job.request)
        for scope, caps in self.caps_on(job):
            holding = (0, 0, 0) if alone else self._held.get(scope, (0, 0, 0))
            for resource, cap, held, wanted in zip(Caps._fields, caps, holding, size, strict=False):
                if not wanted:
                    continue
                if held + wanted > cap + ROUNDING:
                    return QuotaViolation(scope, resource, cap, held, wanted)
                if not alone and (first := self._ahead(job, scope, resource, cap - held - wanted)):
                    return QuotaViolation(scope, resource, cap, held, wanted, first)
        return None

    def confine(
        self, job: Job, found: Allocation, calendar: Calendar, now: float
    ) -> Allocation | QuotaViolation:
        """Return the allocation, or a smaller one that is within the caps, or else the violation.

        Ranges and whole nodes can come to more than a job's smallest size.
        """
        if self.violation(job, self._sizes.of(job.request, found)) is None:
            return found
        found = calendar.match(at_least(job.request), now, job.span) or found
        return self.violation(job, self._sizes.of(job.request, found)) or found

    def _ahead(self, job: Job, scope: Scope, resource: str, spare: float) -> Job | None:
        """Return an earlier job that needs what this one would take."""
        first = self._blocked.get((scope, resource))
        is_parked = (job.urgency, job.attributes.user) in self._behind.get((scope, resource), ())
        if first and (is_parked or self._goes_before(first, job)):
            return first
        if spare >= self.promised(scope, resource):
            return None
        for other, size in self._promised.get(scope, ()):
            if other is job:
                break
            if (spare := spare - getattr(size, resource)) < -ROUNDING:
                return other
        return None
