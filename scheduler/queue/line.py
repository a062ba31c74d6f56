"""Waiting jobs in order: the most urgent first, and then the oldest.

Jobs with the same request form a *family*, and those of them with the same duration and urgency a
*kind*. A whole kind or family is parked at once, so 100,000 equal jobs cost one failed match.
"""

from collections import OrderedDict
from math import inf

from skerry.jobspec.model import Request
from skerry.scheduler.job import Job
from skerry.scheduler.queue.turns import Turn, Turns

_Kind = tuple[float, int]  # duration and urgency


def turn_of(job: Job) -> Turn:
    return -job.urgency, job.id


class _Family:
    __slots__ = ("jobs", "kinds", "request", "shortest")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.jobs: dict[_Kind, OrderedDict[int, Job]] = {}
        self.kinds: Turns[_Kind] = Turns()
        self.shortest: float | None = None  # of its durations, once that has been worked out

    def list_kind(self, kind: _Kind) -> None:
        self.kinds.list(kind, (-kind[1], next(iter(self.jobs[kind]))))


class Line:
    def __init__(self) -> None:
        self._by_request: dict[Request, _Family] = {}
        self._family_of: dict[int, _Family] = {}
        self._families: Turns[_Family] = Turns()
        self._with_parking: dict[_Family, None] = {}

    def __contains__(self, job: Job) -> bool:
        return job.id in self._family_of

    def add(self, job: Job) -> None:
        """The job must be newer than all of its kind, or else older than all of them."""
        before = self._family_of.get(job.id - 1)  # For copies, this spares hashing the request.
        is_copy = before and before.request is job.request
        family = before if is_copy else self._by_request.get(job.request)
        if family is None:
            family = self._by_request[job.request] = _Family(job.request)
        self._family_of[job.id] = family
        kind = _kind_of(job)
        jobs = family.jobs.get(kind)
        if jobs is None:
            jobs = family.jobs[kind] = OrderedDict()
            if family.shortest is None or kind[0] < family.shortest:
                family.shortest = family.shortest and kind[0]
                self._families.parked.pop(family, None)  # It may fit where longer ones did not.
        is_first = not jobs or job.id < next(iter(jobs))
        jobs[job.id] = job
        if is_first:
            jobs.move_to_end(job.id, last=False)
            self._relist(family, kind)

    def remove(self, job: Job) -> None:
        family, kind = self._family_of.pop(job.id), _kind_of(job)
        del family.jobs[kind][job.id]
        if not family.jobs[kind]:
            del family.jobs[kind]
            family.kinds.drop(kind)
            if kind[0] == family.shortest:
                family.shortest = None
        if family.jobs:
            self._relist(family, kind)
        else:
            del self._by_request[family.request]
            self._families.drop(family)
            self._with_parking.pop(family, None)

    def first(self) -> Job | None:
        """Among those that are not parked."""
        listed = self._families.first()
        if listed is None:
            return None
        (_, job), family = listed
        first_kind = family.kinds.first()
        assert first_kind, "a family with no kind to offer is listed"
        return family.jobs[first_kind[1]][job]

    def shortest_like(self, job: Job) -> float:
        """The least duration in its family; math.inf if none has a limit."""
        family = self._family_of[job.id]
        if family.shortest is None:
            family.shortest = min(family.jobs)[0]
        return family.shortest

    def park_kind_of(self, job: Job) -> None:
        family, kind = self._family_of[job.id], _kind_of(job)
        family.kinds.park(kind)
        self._with_parking[family] = None
        self._relist(family, kind)

    def park_family_of(self, job: Job) -> None:
        family = self._family_of[job.id]
        self._families.park(family)
        self._with_parking[family] = None

    def unpark_all(self) -> None:
        self._families.parked.clear()
        for family in self._with_parking:
            for kind in family.kinds.parked:
                family.list_kind(kind)
            family.kinds.parked.clear()
            self._relist(family, None)
        self._with_parking.clear()

    def _relist(self, family: _Family, changed: _Kind | None) -> None:
        if changed in family.jobs and changed not in family.kinds.parked:
            family.list_kind(changed)
        if family in self._families.parked:
            return
        if first := family.kinds.first():
            self._families.list(family, first[0])
        else:
            self._families.drop(family)


def _kind_of(job: Job) -> _Kind:
    return job.duration or inf, job.urgency
