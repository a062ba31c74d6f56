"""What keeps a job from starting although there is room, and the books that this is judged by."""

from copy import copy, deepcopy
from math import inf

from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.queue.caps import QuotaUsage, QuotaViolation
from skerry.scheduler.queue.fairshare import Fairness
from skerry.scheduler.queue.lines import Lines
from skerry.scheduler.queue.rules import Rules
from skerry.scheduler.queue.size import Size, Sizes, at_least


class Quotas:
    def __init__(self, rules: Rules, resources: Resources) -> None:
        self.last_end = inf  # A job whose time limit would pass this does not start.
        self.fairness = Fairness(rules.half_life)
        self.lines = Lines(self.fairness)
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
