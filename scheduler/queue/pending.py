"""Things that wait their turn. One that is parked is passed over until it is listed again."""

import heapq
from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from math import inf
from typing import Generic, TypeVar

from skerry.scheduler.model.job import MAX_URGENCY, Job
from skerry.scheduler.queue.fairshare import FairShare

Turn = tuple[int, int]  # the lower goes first
Member = TypeVar("Member", bound=Hashable)


class Turns(Generic[Member]):
    __slots__ = ("_heap", "_listed", "_pushes", "parked")

    def __init__(self) -> None:
        self._heap: list[tuple[Turn, int, Member]] = []  # with stale entries
        self._listed: dict[Member, Turn] = {}
        self._pushes = 0  # breaks ties between a stale entry and a valid one
        self.parked: dict[Member, None] = {}

    def copy(self, twin_of: Callable[[Member], Member] = lambda member: member) -> "Turns[Member]":
        twin: Turns[Member] = Turns()
        for member, turn in self._listed.items():
            twin.list(twin_of(member), turn)
        twin.parked = dict.fromkeys(map(twin_of, self.parked))
        return twin

    def first(self) -> tuple[Turn, Member] | None:
        while self._heap:
            turn, _, member = self._heap[0]
            if self._listed.get(member) == turn:
                return turn, member
            heapq.heappop(self._heap)
        return None

    def list(self, member: Member, turn: Turn) -> None:
        if self._listed.get(member) != turn:
            self._listed[member] = turn
            self._pushes += 1
            heapq.heappush(self._heap, (turn, self._pushes, member))

    def park(self, member: Member) -> None:
        self._listed.pop(member, None)
        self.parked[member] = None

    def drop(self, member: Member) -> None:
        self._listed.pop(member, None)
        self.parked.pop(member, None)


_Kind = tuple[float, int]  # duration and urgency


class _DurationClass(dict[int, Job]):
    """By id. Jobs join in any order, as when they are released or queued again."""

    __slots__ = ("ids",)

    def __init__(self) -> None:
        self.ids: list[int] = []  # a heap, with some that have left

    def copy(self) -> "_DurationClass":
        twin = _DurationClass()
        twin.update(self)
        twin.ids += self.ids
        return twin

    def oldest(self) -> int:
        while self.ids[0] not in self:
            heappop(self.ids)
        return self.ids[0]


class _RequestClass:
    __slots__ = ("jobs", "key", "kinds", "shortest")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.jobs: dict[_Kind, _DurationClass] = {}
        self.kinds: Turns[_Kind] = Turns()
        self.shortest: float | None = None  # of its durations, once that has been worked out

    def copy(self) -> "_RequestClass":
        twin = _RequestClass(self.key)
        twin.jobs = {kind: jobs.copy() for kind, jobs in self.jobs.items()}
        twin.kinds, twin.shortest = self.kinds.copy(), self.shortest
        return twin

    def list_kind(self, kind: _Kind) -> None:
        self.kinds.list(kind, (-kind[1], self.jobs[kind].oldest()))


class UserQueue:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, _RequestClass] = {}
        self._family_of: dict[int, _RequestClass] = {}
        self._families: Turns[_RequestClass] = Turns()
        self._with_parking: dict[_RequestClass, None] = {}
        self._kinds_at = [0] * (MAX_URGENCY + 1)  # how many there are of each urgency
        self._last: Job | None = None  # the last to be added

    def __contains__(self, job: Job) -> bool:
        return job.id in self._family_of

    def __len__(self) -> int:
        return len(self._family_of)

    def copy(self) -> "UserQueue":
        """What is parked stays so."""
        twin, twins = UserQueue(), {family: family.copy() for family in self._by_key.values()}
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
            family = self._by_key.get(key) or self._by_key.setdefault(key, _RequestClass(key))
        self._family_of[job.id] = family
        kind = _kind_of(job)
        jobs = family.jobs.get(kind)
        if jobs is None:
            jobs = family.jobs[kind] = _DurationClass()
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

    def _relist(self, family: _RequestClass, changed: _Kind | None) -> None:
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


class PendingQueue:
    def __init__(self, fairness: FairShare) -> None:
        self._fairness = fairness
        self._by_user: dict[str, UserQueue] = {}
        self.are_shared = False  # whether a second user has ever waited here

    def __contains__(self, job: Job) -> bool:
        return job in self._by_user.get(job.attributes.user, ())

    def __len__(self) -> int:
        return sum(map(len, self._by_user.values()))

    def copy(self, fairness: FairShare) -> "PendingQueue":
        twin = PendingQueue(fairness)
        twin._by_user = {user: line.copy() for user, line in self._by_user.items()}
        twin.are_shared = self.are_shared
        return twin

    @property
    def top_urgency(self) -> int:
        return max((line.top_urgency for line in self._by_user.values()), default=0)

    def users_at(self, urgency: int) -> list[str]:
        return [user for user, line in self._by_user.items() if line.has_urgency(urgency)]

    def of(self, job: Job) -> UserQueue:
        """The line that it waits in."""
        return self._by_user[job.attributes.user]

    def goes_before(self, job: Job, other: Job) -> bool:
        if job.urgency != other.urgency:
            return job.urgency > other.urgency
        if job.attributes.user == other.attributes.user:
            return job.id < other.id
        standing = self._fairness.standing
        return (standing(job.attributes.user), job.id) < (standing(other.attributes.user), other.id)

    def add(self, job: Job) -> None:
        line = self._by_user.get(job.attributes.user)
        if line is None:
            self.are_shared |= bool(self._by_user)
            self._by_user = {user: line for user, line in self._by_user.items() if line}
            line = self._by_user[job.attributes.user] = UserQueue()
        line.add(job)

    def remove(self, job: Job) -> None:
        self._by_user[job.attributes.user].remove(job)

    def first(self) -> Job | None:
        """Among those that are not parked."""
        best = None
        for line in self._by_user.values():
            job = line.first()
            if job and (best is None or self.goes_before(job, best)):
                best = job
        return best

    def unpark_all(self) -> None:
        for line in self._by_user.values():
            line.unpark_all()
