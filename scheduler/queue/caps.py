"""Caps on what runs at once: a user's, a queue's, or that of one submission's copies."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.rules import Caps, Rules
from skerry.scheduler.queue.size import Size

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
