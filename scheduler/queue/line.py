"""One user's waiting jobs in order: the most urgent first, and then the oldest.

Jobs with the same request, under the same caps, form a *family*, and those of them with the same
duration and urgency a *kind*. A whole kind or family is parked at once, so 100,000 equal jobs cost
one failed match.
"""

from collections.abc import Hashable
from heapq import heappop, heappush
from math import inf

from skerry.scheduler.model.job import MAX_URGENCY, Job
from skerry.scheduler.queue.turns import Turns

_Kind = tuple[float, int]  # duration and urgency


class _Jobs(dict[int, Job]):
    """By id. Jobs join in any order, as when they are released or queued again."""

    __slots__ = ("ids",)

    def __init__(self) -> None:
        self.ids: list[int] = []  # a heap, with some that have left

    def copy(self) -> "_Jobs":
        twin = _Jobs()
        twin.update(self)
        twin.ids += self.ids
        return twin

    def oldest(self) -> int:
        while self.ids[0] not in self:
            heappop(self.ids)
        return self.ids[0]


class _Family:
    __slots__ = ("jobs", "key", "kinds", "shortest")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.jobs: dict[_Kind, _Jobs] = {}
        self.kinds: Turns[_Kind] = Turns()
        self.shortest: float | None = None  # of its durations, once that has been worked out

    def copy(self) -> "_Family":
        twin = _Family(self.key)
        twin.jobs = {kind: jobs.copy() for kind, jobs in self.jobs.items()}
        twin.kinds, twin.shortest = self.kinds.copy(), self.shortest
        return twin

    def list_kind(self, kind: _Kind) -> None:
        self.kinds.list(kind, (-kind[1], self.jobs[kind].oldest()))


class Line:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Family] = {}
        self._family_of: dict[int, _Family] = {}
        self._families: Turns[_Family] = Turns()
        self._with_parking: dict[_Family, None] = {}
        self._kinds_at = [0] * (MAX_URGENCY + 1)  # how many there are of each urgency
        self._last: Job | None = None  # the last to be added

    def __contains__(self, job: Job) -> bool:
        return job.id in self._family_of

    def __len__(self) -> int:
        return len(self._family_of)

    def copy(self) -> "Line":
        """What is parked stays so."""
        twin, twins = Line(), {family: family.copy() for family in self._by_key.values()}
        twin._by_key = {family.key: family for family in twins.values()}
        twin._family_of = {job: twins[family] for job, family in self._family_of.items()}
        twin._families = self._families.copy(twins.__getitem__)
        twin._with_parking = {twins[family]: None for family in self._with_parking}
        twin._kinds_at = self._kinds_at.copy()
        return twin

    @property
    def top_urgency(self) -> int:
        """Parked jobs count too."""
        return max((urgency for urgency, kinds in enumerate(self._kinds_at) if kinds), default=0)

    def has_urgency(self, urgency: int) -> bool:
        return self._kinds_at[urgency] > 0

    def add(self, job: Job) -> None:
        last, self._last = self._last, job
        # For copies, this spares hashing the request.
        is_copy = (
            last is not None and last.request is job.request and last.attributes is job.attributes
        )
        is_alike = last and is_copy and not (last.setback or job.setback)
        family = self._family_of.get(last.id) if last and is_alike else None
        if family is None:
            key = _family_key(job)
            family = self._by_key.get(key) or self._by_key.setdefault(key, _Family(key))
        self._family_of[job.id] = family
        kind = _kind_of(job)
        jobs = family.jobs.get(kind)
        if jobs is None:
            jobs = family.jobs[kind] = _Jobs()
            self._kinds_at[job.urgency] += 1
            if family.shortest is None or kind[0] < family.shortest:
                family.shortest = family.shortest and kind[0]  # If unknown, it stays so.
                self._families.parked.pop(family, None)  # It may fit where longer ones did not.
        is_first = not jobs or job.id < jobs.oldest()
        jobs[job.id] = job
        heappush(jobs.ids, job.id)
        if is_first:
            self._relist(family, kind)

    def remove(self, job: Job) -> None:
        family, kind = self._family_of.pop(job.id), _kind_of(job)
        del family.jobs[kind][job.id]
        if not family.jobs[kind]:
            del family.jobs[kind]
            family.kinds.drop(kind)
            self._kinds_at[job.urgency] -= 1
            if kind[0] == family.shortest:
                family.shortest = None
        if family.jobs:
            self._relist(family, kind)
        else:
            del self._by_key[family.key]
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
    return job.span or inf, job.urgency


def _family_key(job: Job) -> Hashable:
    terms, setback = job.attributes, job.setback
    shuns = setback.failed_on if setback and setback.wary_until is not None else None
    capped_with = terms.max_running and terms.submission_id
    return job.request, terms.queue, capped_with, terms.preemptible_after, shuns
