"""Which jobs need not be tried, because one that was could not start.

A job that finds no room stands for all that need what it lacked, whatever else they ask for. If
counting shows no lack, it stands only for those that differ from it in memory or time. One that
waits at a cap stands for all that must wait behind it. Both findings outlast a reset for as long as
they hold, so that an exit costs only what it has changed. Nothing is parked here that a try would
have let start, or have given a reservation.
"""

from collections.abc import Iterable
from copy import copy
from math import inf, ulp

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.footprint import ANYWHERE, Footprint, Footprints, Hosts, Room
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue import traits
from skerry.scheduler.queue.pending import JobSet, PendingQueue, union, without
from skerry.scheduler.queue.quotas import Quotas, QuotaViolation, Scope
from skerry.scheduler.queue.rules import Caps
from skerry.scheduler.queue.segment import Query
from skerry.scheduler.queue.size import ROUNDING, Sizes

# In microseconds, roughly:
_JOB_DESCRIBED, _SEGMENT_SEARCHED, _ROOM = 4, 6, 40
_MOST_LACKS = 512  # for the same hosts. Each is counted again after an exit there.
_MOST_HOSTS = 8192  # sets of them. Past that, all lacks are found anew.
# A job is judged by the deadline and by preemption, and then by its caps in this order.
_CHECKS = [(kind, resource) for kind in ("copies", "user", "queue") for resource in Caps._fields]
_BEFORE_CAPS = "", ""

_Check = tuple[str, str]
_Finding = tuple[Footprint, JobSet]


class _Lacks:
    """What a state has no room for, with the jobs that were parked for each lack."""

    def __init__(self, footprints: Footprints) -> None:
        self._footprints = footprints
        self._by_hosts: dict[Hosts, tuple[int, tuple[_Finding, ...]]] = {}  # with their ranks
        self._outages: object = None
        self.jobs: JobSet = {}  # all of those
        self.freed = 0  # the nodes on which something has come free since the last review
        self.are_parked = False

    def copy(self) -> "_Lacks":
        twin = copy(self)
        twin._by_hosts = self._by_hosts.copy()
        return twin

    def review(self, room: Room, pending: PendingQueue) -> None:
        """Forget the lacks for which there is room now."""
        freed = self.freed if room.state.outages is self._outages else -1
        self._outages, self.freed = room.state.outages, 0
        self.jobs = pending.still_waiting(self.jobs)
        if not self.jobs or len(self._by_hosts) > _MOST_HOSTS:
            self._by_hosts, self.jobs = {}, {}
        for hosts, (ranks, findings) in self._by_hosts.items() if freed else ():
            if ranks & freed or freed < 0:
                kept: list[_Finding] = []
                for lack, jobs in findings:
                    if room.has(lack.amounts, ranks) or len(kept) == _MOST_LACKS:
                        self.jobs = without(self.jobs, jobs)
                    else:
                        kept.append((lack, jobs))
                self._by_hosts[hosts] = ranks, tuple(kept)

    def find(self, footprint: Footprint, room: Room) -> Footprint | None:
        """Return a lack that the footprint covers, or None if there is room for it."""
        ranks, findings = self._of(footprint.hosts)
        if footprint.hosts != ANYWHERE:
            findings = self._of(ANYWHERE)[1] + findings
        room.steps += len(findings)
        known = next((lack for lack, _ in findings if footprint.covers(lack)), None)
        return known or room.lack(footprint, ranks)

    def add(self, lack: Footprint, jobs: JobSet, pending: PendingQueue) -> None:
        self.jobs, (ranks, findings) = union(self.jobs, jobs), self._of(lack.hosts)
        kept = []
        for other, theirs in findings:
            if other.covers(lack):
                jobs = union(jobs, theirs)
            else:
                kept.append((other, theirs))
        self._by_hosts[lack.hosts] = ranks, ((lack, pending.still_waiting(jobs)), *kept)

    def _of(self, hosts: Hosts) -> tuple[int, tuple[_Finding, ...]]:
        return self._by_hosts.get(hosts) or (self._footprints.ranks(hosts), ())


class Parking:
    """Parks the first open job, and with it the others that would fare no better.

    A job must be described for that. If it is not, a method only describes a batch, and leaves the
    job to be tried again.
    """

    def __init__(
        self, resources: ReadOnlyResources, pending: PendingQueue, quotas: Quotas, sizes: Sizes
    ) -> None:
        self._resources, self._pending, self._quotas = resources, pending, quotas
        self._sizes, self._footprints = sizes, Footprints(resources.matcher)
        self._describer = traits.Describer(self._footprints, quotas, sizes)
        self._busy, self._out_of_service = _Lacks(self._footprints), _Lacks(self._footprints)
        self._stopped_at: dict[_Check, JobSet] = {}  # by the check that withholds them
        self._stopped_by: dict[Scope, JobSet] = {}
        self._until_reset: set[Scope] = set()  # of those; the others last while their caps are full
        self._within: dict[_Check, JobSet] = {}  # found not to be over a cap, since the last start
        self.effort = 0  # all that it has done, in microseconds

    def copy(
        self, resources: ReadOnlyResources, pending: PendingQueue, quotas: Quotas, sizes: Sizes
    ) -> "Parking":
        twin = copy(self)
        twin._resources, twin._pending, twin._quotas = resources, pending, quotas
        twin._sizes, twin._describer = sizes, traits.Describer(self._footprints, quotas, sizes)
        twin._busy, twin._out_of_service = self._busy.copy(), self._out_of_service.copy()
        twin._stopped_at, twin._stopped_by = self._stopped_at.copy(), self._stopped_by.copy()
        twin._until_reset, twin._within = self._until_reset.copy(), self._within.copy()
        return twin

    def reset(self, *, at_caps_too: bool) -> None:
        """Open every job but those whose own caps are still full."""
        self._busy.are_parked = self._out_of_service.are_parked = False
        self._stopped_at.pop(_BEFORE_CAPS, None)
        for scope in list(self._stopped_by if at_caps_too else self._until_reset):
            self._lift(scope)
        self._quotas.forget_promises()
        self._pending.unpark_all()
        for check, jobs in self._stopped_at.items():
            self._stopped_at[check] = self._pending.still_waiting(jobs)
            self._pending.park(jobs)

    def describe_for(self, effort: int) -> None:
        """Describe jobs before that is needed, until that has taken so much effort."""
        effort += self.effort
        while not self._pending.is_described:
            self._describe()
            if self.effort >= effort:
                break

    def note_release(self, allocation: Allocation) -> None:
        """Note what has come free. A reset must follow."""
        if self._busy.jobs:
            ranks = (grant.rank for grant in allocation.grants)
            self._busy.freed |= -1 if allocation.pools else to_mask(ranks)

    def lift_caps_on(self, job: Job) -> None:
        """Open the jobs that wait at any of that job's caps."""
        for scope, _ in self._quotas.caps_on(job) if self._stopped_by else ():
            self._lift(scope)

    def note_claim(self, job: Job, *, has_started: bool) -> None:
        """Note that a job counts towards its caps, or has been promised that it may.

        One that holds up others at a cap may then stop at an earlier one, or lose its turn.
        """
        if has_started and self._within:
            self._within = {}
        quotas, user = self._quotas, job.attributes.user
        for scope, resource, first in quotas.first_in_line(job) if self._stopped_by else ():
            if has_started or self._pending.goes_before(job, first):
                now = quotas.violation(first)
                is_shared = scope[0] == "queue" and self._pending.is_shared
                is_same = now and (now.scope, now.resource, now.behind) == (scope, resource, None)
                if not is_same or (is_shared and first.attributes.user == user):
                    self._lift(scope)

    def for_room(self, job: Job) -> None:
        """Park a job that does not fit what is free.

        Nothing may get a reservation from now until the next reset.
        """
        self._for_lack(job, self._busy, self._resources.state)

    def for_service(self, job: Job, in_service: ReadOnlyState) -> None:
        """Park a job that does not fit all that is in service."""
        self._for_lack(job, self._out_of_service, in_service)

    def for_time(self, job: Job, now: float, starts: Iterable[float], calendar: Calendar) -> None:
        """Park a job that fits what is free, but would delay a reservation with one of the starts.

        Nothing may get a reservation from now until the next reset.
        """
        if not self._park_alone(job):
            return
        span, reading = job.span or inf, self._footprints.read(job.request)
        crossed = max((start for start in starts if start < now + span), default=None)
        left = calendar.free_until(now + span)
        if span < inf and crossed is not None:  # Whatever ends after that start meets all it does.
            span = min(span, max(crossed - now, 0) + 2 * ulp(crossed))
        room = left and Room(left)
        ranks = self._footprints.ranks(reading.footprint.hosts)
        if lack := room and room.lack(reading.footprint, ranks):
            query = traits.covering(lack)
        elif reading.sizes and not calendar.match(reading.bare, now, job.span):
            query = traits.of_form(reading)
        else:
            query = traits.no_smaller(reading)
        self.effort += _ROOM + room.steps if room else 0
        self._park(traits.no_shorter(query, span))

    def for_equals(self, job: Job) -> None:
        """Park a job with those that have the same request."""
        if self._park_alone(job):
            self._park(self._equal(job))

    def for_other_nodes(self, job: Job) -> None:
        """Park a job that fits only on nodes of which it is wary."""
        if self._park_alone(job):
            self._park(traits.as_wary(self._placed_alike(job), job))

    def for_deadline(self, job: Job, now: float, deadline: float) -> None:
        span = min(job.span, max(deadline - now, 0) + 2 * ulp(deadline))
        self._before_caps(job, traits.limited(traits.no_shorter(Query(), span)))

    def for_preemption(self, job: Job) -> None:
        self._before_caps(job, traits.PREEMPTIBLE)

    def for_cap(self, job: Job, violation: QuotaViolation, *, may_last: bool) -> bool:
        """Park a job at a cap. Return whether that lasts until the cap's own jobs change."""
        if not self._has_traits(job):
            return True
        quotas, pending, (scope, resource, *_) = self._quotas, self._pending, violation
        is_least = violation == quotas.violation(job)  # and not only over with what it would get
        quotas.note_waiting(job, violation)
        first = quotas.first_at(scope, resource)
        if first and (first is job or first is violation.behind or pending.goes_before(first, job)):
            query = traits.surely_over(scope, resource, -inf)  # All that want any are behind it.
            passed = pending.behind(job, self._select(query, pending.parked()))
            jobs = union(self._select(query, pending.opened()), passed)
            if scope[0] == "queue" and pending.is_shared:
                quotas.note_behind(scope, resource, pending.lanes_in(jobs))
        else:
            spare = violation.cap - violation.held - quotas.promised(scope, resource)
            query = traits.surely_over(scope, resource, spare)
            jobs = self._select(query, union(pending.opened(), pending.parked()))
            may_last &= not quotas.promised(scope, resource)
        if without(pending.only(job), jobs):  # Bounds did not show it.
            alike = traits.under([scope], self._equal(job)) if is_least else self._placed_alike(job)
            jobs = union(jobs, pending.only(job), self._select(alike, pending.opened()))
        check = scope[0], resource
        pending.park(jobs)
        self._stopped_at[check] = union(self._stopped_at.get(check, {}), jobs)
        before = pending.still_waiting(self._stopped_by.get(scope, {}))
        self._stopped_by[scope] = union(before, jobs)
        if not (may_last and is_least and scope[0] != "queue"):
            self._until_reset.add(scope)
        return scope not in self._until_reset

    def look_back(self, job: Job) -> bool:
        """Find an earlier job that was passed over, but would hold this one up at a cap.

        Return False if there is none. Otherwise a step has been taken, which may have opened it.
        """
        quotas, pending = self._quotas, self._pending
        if not (parked := pending.parked()):
            return False
        for scope, resource, cap, spare in quotas.open_to(job):
            query = traits.perhaps_over(scope, resource, spare, cap)
            if not (over := self._select(query, parked)):
                continue
            for check in _BEFORE_CAPS, *_CHECKS[: _CHECKS.index((scope[0], resource))]:
                over = without(over, self._stopped_at.get(check, {}))
            seen = self._within.get(key := (scope[0], resource), {})
            self.effort += len(pending.lanes) // 2
            if earlier := pending.first_ahead(job, without(over, seen)):
                wanted = getattr(self._sizes.least(earlier.request), resource)
                if max(spare + ROUNDING, 0) < wanted <= cap:
                    pending.unpark(pending.only(earlier))
                else:
                    alike = self._select(self._equal(earlier), over)
                    self._within[key] = union(seen, pending.only(earlier), alike)
                return True
        return False

    def _for_lack(self, job: Job, lacks: _Lacks, state: ReadOnlyState) -> None:
        pending, room = self._pending, Room(state)
        if not lacks.are_parked:
            lacks.review(room, pending)
            lacks.are_parked = True
            pending.park(lacks.jobs)
        if pending.is_open(job) and self._has_traits(job):
            reading = self._footprints.read(job.request)
            if lack := lacks.find(reading.footprint, room):
                lacks.add(lack, self._park(traits.covering(lack)), pending)
            elif reading.sizes and not self._resources.matcher.match(reading.bare, state):
                self._park(traits.of_form(reading))
            else:
                self._park(traits.no_smaller(reading))
            pending.park(pending.only(job))
        self.effort += _ROOM + room.steps

    def _before_caps(self, job: Job, query: Query) -> None:
        if self._has_traits(job):
            pending = self._pending
            jobs = union(pending.only(job), self._select(query, pending.opened()))
            pending.park(jobs)
            passed = self._select(query, pending.parked())
            self._stopped_at[_BEFORE_CAPS] = union(self._stopped_at.get(_BEFORE_CAPS, {}), passed)

    def _lift(self, scope: Scope) -> None:
        """Open the jobs that wait at a scope's caps."""
        if (jobs := self._stopped_by.pop(scope, None)) is not None:
            self._until_reset.discard(scope)
            self._quotas.forget_waiting(scope)
            self._stopped_at = {at: without(each, jobs) for at, each in self._stopped_at.items()}
            self._pending.unpark(jobs)

    def _equal(self, job: Job) -> Query:
        return traits.equal(self._footprints.read(job.request))

    def _placed_alike(self, job: Job) -> Query:
        """Return the query for the jobs to which no more places are open than to that one.

        A shorter one may fit a gap on another node, and one under fewer caps may take more.
        """
        scopes = [scope for scope, _ in self._quotas.caps_on(job)]
        return traits.no_shorter(traits.under(scopes, self._equal(job)), job.span or inf)

    def _describe(self, near: Job | None = None) -> None:
        effort = self._footprints.effort
        self.effort += _JOB_DESCRIBED * self._pending.describe(self._describer.of, near)
        self.effort += self._footprints.effort - effort

    def _has_traits(self, job: Job) -> bool:
        if not self._pending.has_traits(job):
            self._describe(job)
        return self._pending.has_traits(job)

    def _park_alone(self, job: Job) -> bool:
        """Park only the job, if it is described. Return whether others might go with it."""
        if not self._has_traits(job):
            return False
        self._pending.park(self._pending.only(job))
        return bool(self._pending.opened())

    def _park(self, query: Query) -> JobSet:
        self._pending.park(jobs := self._select(query, self._pending.opened()))
        return jobs

    def _select(self, query: Query, jobs: JobSet) -> JobSet:
        self.effort += _SEGMENT_SEARCHED * len(jobs)
        return self._pending.select(query, jobs)
