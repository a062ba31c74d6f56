"""What a reader sees of a queue. Nothing that is asked here changes which job starts, or where.

A pass makes a reservation only once a later job could get in its way. Until then, the view
*drafts* the first reservation on a copy of the calendar, which no pass ever sees.
"""

from collections.abc import Iterator, Mapping
from math import inf

from skerry.jobspec.model import Request
from skerry.scheduler.match.reservation_table import Reservation
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Demands, Job
from skerry.scheduler.queue.extensions import ExtensionTrial
from skerry.scheduler.queue.quotas import QuotaViolation
from skerry.scheduler.queue.size import Size
from skerry.scheduler.queue.state import QueueState, Reservations, Withheld

_DRAFT_SECONDS = 1  # for which a draft whose start has passed still serves
_MOST_MATCHED = 16  # nodes or slots; for more, counting is quicker


class QueueView:
    """The read-only side of a `BackfillScheduler`."""

    def __init__(self, state: QueueState) -> None:
        self._state, self._draft = state, state.reservations
        self._drafted_at, self._draft_expires = -1, 0.0  # a revision, and a time
        self.resources: ReadOnlyResources = state.resources
        self.rules, self.sizes = state.rules, state.sizes
        self.policy, self.backfills = state.policy.name, state.policy.backfills

    @property
    def revision(self) -> int:
        """A number that changes with what runs, what is reserved and what is in service."""
        return self._state.revision

    @property
    def deadline(self) -> float:
        return self._state.deadline

    @property
    def is_preempting(self) -> bool:
        return bool(self._state.yielding)

    @property
    def waiting(self) -> int:
        """How many jobs are ready to start. A group counts as one."""
        front = self._state.reservations
        return len(front.made) + len(front.deferred) + len(self._state.pending)

    @property
    def first_in_line(self) -> Job | None:
        """The first job that has a reservation, or is to get one."""
        return self._state.reservations.first

    @property
    def next_to_try(self) -> Job | None:
        """The job at which the next pass begins."""
        return self._state.pending.first()

    @property
    def reserved(self) -> Mapping[Job, Reservation]:
        """The reservations that are made or drafted so far, in turn."""
        return self._known().made

    @property
    def is_fully_reserved(self) -> bool:
        """Whether every job that is to get a reservation has one, or is the one to be drafted."""
        front = self._state.reservations
        return len(front.deferred) <= (not front.made) and not front.is_cold

    def is_next(self, job: Job) -> bool:
        """Return whether the next pass comes to the job before anything is started or reserved."""
        is_let_pass = self.backfills or self.first_in_line is None
        return is_let_pass and self.is_fully_reserved and job is self.next_to_try

    def next_ahead_of(self, job: Job) -> Job | None:
        """Return the first job ahead that is still to have its turn, or else the first in line."""
        deferred, pending = self._state.reservations.deferred, self._state.pending
        unreserved = deferred[0] if deferred and not self.is_fully_reserved else None
        others = filter(None, (unreserved, self.next_to_try, self.first_in_line))
        return next((other for other in others if pending.goes_before(other, job)), None)

    def reservations(self, now: float) -> Mapping[Job, Reservation]:
        """Return the reservations in turn. The first is drafted if no pass has needed it."""
        return self._current(now).made

    def estimate(self, job: Job, now: float) -> float:
        """Return when the job's reservation starts; math.inf if it has none, or no known start."""
        front = self._current(now) if job is self.first_in_line else self._state.reservations
        return front.made[job].start if job in front.made else inf

    def match(self, request: Request, now: float, duration: float) -> Allocation | None:
        """Return where a job could start now without delaying a reservation."""
        return self._current(now).calendar.match(request, now, duration)

    def has_room(self, request: Request, now: float, duration: float) -> bool:
        """Return whether `match` would find a place. It drafts nothing if too little is free."""
        matcher, live, end = self.resources.matcher, self.resources.state, now + (duration or inf)
        if not matcher.has_room(request, live):
            return False
        front = self._current(now)
        if front.is_cold:  # Passes are still finding out.
            return True
        if all(end <= each.start and end < inf for each in front.made.values()):
            return True
        # A match looks at only as many reserved nodes as it needs, but places the job on each.
        if matcher.units_of(request) <= _MOST_MATCHED:
            return front.calendar.match(request, now, duration) is not None
        left = front.calendar.free_until(end, among := matcher.with_room(request, live))
        return left is None or matcher.has_room(request, left, among)

    def narrowing(
        self, reserved: Mapping[Job, Reservation], now: float, end: float, among: int
    ) -> Iterator[tuple[Job, ReadOnlyState]]:
        """Yield what stays free on some nodes until the end, as each reservation is added."""
        return self._current(now).calendar.narrowing(reserved, end, among)

    def end_of(self, job: int) -> float:
        """Return when a running job is expected to be gone."""
        return self._state.reservations.calendar.end_of(job)

    def size_of(self, job: int) -> Size:
        return self._state.running[job][0]

    def members_with(self, job: Job) -> list[Job]:
        """Return the active jobs of the job's group, oldest first."""
        return self._state.groups.members_with(job)

    def stand_in_for(self, job: Job) -> Job | None:
        """Return what waits for the job's group, or None while a member is not ready."""
        return self._state.groups.stand_in_for(job)

    def first_unready(self, job: Job) -> Job:
        return self._state.groups.first_unready(job)

    def why_withheld(self, job: Job, now: float) -> Withheld | None:
        """Return what keeps the job from starting, whatever room there is."""
        return self._state.why_withheld(job, now)

    def has_quota(self, job: Job) -> bool:
        return self._state.quotas.covers(job)

    def violation(self, job: Job, size: Size, *, alone: bool = False) -> QuotaViolation | None:
        """Return the quota that the job would exceed at that size; if `alone`, by itself."""
        return self._state.quotas.violation(job, size, alone=alone)

    def violation_now(self, job: Job, now: float) -> QuotaViolation | None:
        """Return the quota that the allocation which the job would get now exceeds."""
        calendar = self._current(now).calendar
        found = calendar.match(job.request, now, job.span)
        verdict = found and self._state.quotas.confine(job, found, calendar, now)
        return verdict if isinstance(verdict, QuotaViolation) else None

    def users_ahead_of(self, job: Job) -> list[str]:
        """Return the users with equally urgent jobs waiting who have used less, the least first."""
        state, usage = self._state, self._state.fairshare.usage
        if not state.pending.is_shared:
            return []
        users = {each.attributes.user for each in state.reservations if each.urgency == job.urgency}
        users.update(state.pending.users_at(job.urgency))
        own = usage(job.attributes.user)
        return sorted((user for user in sorted(users) if usage(user) < own), key=usage)

    def recent_use(self, user: str) -> tuple[float, float] | None:
        """Return a time, and the user's use until then, for `BackfillScheduler.resume_use`."""
        return self._state.fairshare.account_of(user)

    def is_yielding(self, job: int) -> bool:
        return job in self._state.yielding

    def demands_of(self, job: int) -> Demands | None:
        return self._state.demands.get(job)

    def scratch(self, now: float) -> QueueState:
        """Return a copy of the books. It has the draft, which then serves the next copy too."""
        return self._state.copy(self._current(now))

    def extension_trial(self, now: float) -> ExtensionTrial:
        """Return a copy on which to try giving running jobs more time."""
        state, waiting = self._state, list(self._state.reservations)
        # Just after an exit, no pass may have come to the job that will get the reservation.
        if len(waiting) < state.policy.reservations and (untried := self.next_to_try):
            waiting.append(untried)
        resources = state.resources.copy()
        calendar = state.reservations.calendar.copy(resources.state)
        return ExtensionTrial(resources, calendar, waiting, now)

    def _known(self) -> Reservations:
        state = self._state
        return self._draft if self._drafted_at == state.revision else state.reservations

    def _current(self, now: float) -> Reservations:
        state, real = self._state, self._state.reservations
        if real.made or not real.deferred or real.is_cold:
            return real
        # A draft whose start has passed waits for a job that has overrun, so others may end first.
        if self._drafted_at != state.revision or now >= self._draft_expires:
            self._draft, self._drafted_at = real.copy(state.resources), state.revision
            self._draft.make_next(now)
            self._draft_expires = self._draft.made[real.deferred[0]].start + _DRAFT_SECONDS
        return self._draft
