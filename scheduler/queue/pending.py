"""The waiting jobs in order: by urgency, then by whose user has used least of late, then by age.

One user's jobs with the same request, under the same caps, form a *request class*, and those of
them with the same duration and urgency a *duration class*. A whole class is *parked*, and so passed
over, at once: 100,000 equal jobs cost one failed match.
"""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from math import inf
from typing import Generic, TypeVar

from skerry.scheduler.model.job import MAX_URGENCY, Job
from skerry.scheduler.queue.fairshare import FairShare

_Priority = tuple[int, int]  # the urgency negated, and a job's id: the lower goes first
_Key = tuple[float, int]  # of a duration class: the duration, and the urgency
_Item = TypeVar("_Item", bound=Hashable)


class _Heap(Generic[_Item]):
    """A priority queue of classes, some of which are parked."""

    __slots__ = ("_heap", "_listed", "_pushes", "parked")

    def __init__(self) -> None:
        self._heap: list[tuple[_Priority, int, _Item]] = []  # with stale entries
        self._listed: dict[_Item, _Priority] = {}
        self._pushes = 0  # breaks ties between a stale entry and a valid one
        self.parked: set[_Item] = set()

    def copy(self, twin_of: Callable[[_Item], _Item] = lambda item: item) -> "_Heap[_Item]":
        twin: _Heap[_Item] = _Heap()
        for item, priority in self._listed.items():
            twin.put(twin_of(item), priority)
        twin.parked = set(map(twin_of, self.parked))
        return twin

    def first(self) -> tuple[_Priority, _Item] | None:
        while self._heap:
            priority, _, item = self._heap[0]
            if self._listed.get(item) == priority:
                return priority, item
            heappop(self._heap)
        return None

    def put(self, item: _Item, priority: _Priority) -> None:
        if self._listed.get(item) != priority:
            self._listed[item] = priority
            self._pushes += 1
            heappush(self._heap, (priority, self._pushes, item))

    def park(self, item: _Item) -> None:
        self._listed.pop(item, None)
        self.parked.add(item)

    def drop(self, item: _Item) -> None:
        self._listed.pop(item, None)
        self.parked.discard(item)


class _DurationClass(dict[int, Job]):
    """Jobs by id. They join in any order, as when they are released or queued again."""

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
    __slots__ = ("by_duration", "heap", "key", "shortest")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.by_duration: dict[_Key, _DurationClass] = {}
        self.heap: _Heap[_Key] = _Heap()
        self.shortest: float | None = None  # of its durations, once that has been worked out

    def copy(self) -> "_RequestClass":
        twin = _RequestClass(self.key)
        twin.by_duration = {key: jobs.copy() for key, jobs in self.by_duration.items()}
        twin.heap, twin.shortest = self.heap.copy(), self.shortest
        return twin

    def put(self, key: _Key) -> None:
        self.heap.put(key, (-key[1], self.by_duration[key].oldest()))


class UserQueue:
    """One user's waiting jobs: the most urgent first, and then the oldest."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _RequestClass] = {}
        self._class_of: dict[int, _RequestClass] = {}
        self._heap: _Heap[_RequestClass] = _Heap()
        self._with_parking: set[_RequestClass] = set()
        self.classes_at = [0] * (MAX_URGENCY + 1)  # how many duration classes have each urgency
        self._last: Job | None = None  # the last to be added

    def __contains__(self, job: Job) -> bool:
        return job.id in self._class_of

    def __len__(self) -> int:
        return len(self._class_of)

    def copy(self) -> "UserQueue":
        twin, twins = UserQueue(), {alike: alike.copy() for alike in self._by_key.values()}
        twin._by_key = {alike.key: alike for alike in twins.values()}
        twin._class_of = {job: twins[alike] for job, alike in self._class_of.items()}
        twin._heap, twin.classes_at = self._heap.copy(twins.__getitem__), self.classes_at.copy()
        twin._with_parking = {twins[alike] for alike in self._with_parking}
        return twin

    def add(self, job: Job) -> None:
        last, self._last, alike = self._last, job, None
        # For copies, this spares hashing the request.
        if last and last.request is job.request and last.attributes is job.attributes:
            alike = None if last.setback or job.setback else self._class_of.get(last.id)
        if alike is None:
            request_key = _request_key(job)
            alike = self._by_key.setdefault(request_key, _RequestClass(request_key))
        self._class_of[job.id], key = alike, (job.span or inf, job.urgency)
        jobs = alike.by_duration.get(key)
        if jobs is None:
            jobs = alike.by_duration[key] = _DurationClass()
            self.classes_at[job.urgency] += 1
            if alike.shortest is None or key[0] < alike.shortest:
                alike.shortest = alike.shortest and key[0]  # If unknown, it stays so.
                self._heap.parked.discard(alike)  # It may fit where longer ones did not.
        is_first = not jobs or job.id < jobs.oldest()
        jobs[job.id] = job
        heappush(jobs.ids, job.id)
        if is_first:
            self._reorder(alike, key)

    def remove(self, job: Job) -> None:
        alike, key = self._class_of.pop(job.id), (job.span or inf, job.urgency)
        del alike.by_duration[key][job.id]
        if not alike.by_duration[key]:
            del alike.by_duration[key]
            alike.heap.drop(key)
            self.classes_at[job.urgency] -= 1
            if key[0] == alike.shortest:
                alike.shortest = None
        if alike.by_duration:
            self._reorder(alike, key)
        else:
            del self._by_key[alike.key]
            self._heap.drop(alike)
            self._with_parking.discard(alike)

    def first(self) -> Job | None:
        """Return the first job that is not parked."""
        listed = self._heap.first()
        if listed is None:
            return None
        (_, job), alike = listed
        within = alike.heap.first()
        assert within, "a request class with no job to offer is listed"
        return alike.by_duration[within[1]][job]

    def shortest_like(self, job: Job) -> float:
        """Return the least duration in the job's request class; math.inf if none has a limit."""
        alike = self._class_of[job.id]
        if alike.shortest is None:
            alike.shortest = min(alike.by_duration)[0]
        return alike.shortest

    def park_duration_class(self, job: Job) -> None:
        self._with_parking.add(alike := self._class_of[job.id])
        alike.heap.park((job.span or inf, job.urgency))
        self._reorder(alike, None)

    def park_request_class(self, job: Job) -> None:
        self._with_parking.add(alike := self._class_of[job.id])
        self._heap.park(alike)

    def unpark_all(self) -> None:
        self._heap.parked.clear()
        for alike in self._with_parking:
            for key in alike.heap.parked:
                alike.put(key)
            alike.heap.parked.clear()
            self._reorder(alike, None)
        self._with_parking.clear()

    def _reorder(self, alike: _RequestClass, changed: _Key | None) -> None:
        if changed in alike.by_duration and changed not in alike.heap.parked:
            alike.put(changed)
        if alike in self._heap.parked:
            return
        if first := alike.heap.first():
            self._heap.put(alike, first[0])
        else:
            self._heap.drop(alike)


def _request_key(job: Job) -> Hashable:
    attributes, setback = job.attributes, job.setback
    avoids = setback.failed_on if setback and setback.wary_until is not None else None
    capped_with = attributes.max_running and attributes.submission_id
    return job.request, attributes.queue, capped_with, attributes.preemptible_after, avoids


class PendingQueue:
    """All users' queues as one."""

    def __init__(self, fairshare: FairShare) -> None:
        self._fairshare = fairshare
        self._by_user: dict[str, UserQueue] = {}
        self.is_shared = False  # whether a second user has ever waited here

    def __contains__(self, job: Job) -> bool:
        return job in self._by_user.get(job.attributes.user, ())

    def __len__(self) -> int:
        return sum(map(len, self._by_user.values()))

    def copy(self, fairshare: FairShare) -> "PendingQueue":
        twin = PendingQueue(fairshare)
        twin._by_user = {user: queue.copy() for user, queue in self._by_user.items()}
        twin.is_shared = self.is_shared
        return twin

    @property
    def top_urgency(self) -> int:
        """The greatest urgency of a waiting job, parked or not."""
        counts = (enumerate(queue.classes_at) for queue in self._by_user.values())
        return max((urgency for each in counts for urgency, count in each if count), default=0)

    def users_at(self, urgency: int) -> list[str]:
        return [user for user, queue in self._by_user.items() if queue.classes_at[urgency]]

    def of(self, job: Job) -> UserQueue:
        return self._by_user[job.attributes.user]

    def goes_before(self, job: Job, other: Job) -> bool:
        if job.urgency != other.urgency:
            return job.urgency > other.urgency
        if job.attributes.user == other.attributes.user:
            return job.id < other.id
        usage = self._fairshare.usage
        return (usage(job.attributes.user), job.id) < (usage(other.attributes.user), other.id)

    def add(self, job: Job) -> None:
        queue = self._by_user.get(job.attributes.user)
        if queue is None:
            self.is_shared |= bool(self._by_user)
            self._by_user = {user: queue for user, queue in self._by_user.items() if queue}
            queue = self._by_user[job.attributes.user] = UserQueue()
        queue.add(job)

    def remove(self, job: Job) -> None:
        self._by_user[job.attributes.user].remove(job)

    def first(self) -> Job | None:
        """Return the first job that is not parked."""
        best = None
        for queue in self._by_user.values():
            job = queue.first()
            if job and (best is None or self.goes_before(job, best)):
                best = job
        return best

    def unpark_all(self) -> None:
        for queue in self._by_user.values():
            queue.unpark_all()
