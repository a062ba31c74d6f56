"""The waiting jobs in order: by urgency, then by whose user has used least of late, then by age.

A job is *open* until it is *parked*, and so passed over, or *set aside* for the front of the queue.
Jobs are parked in sets, which a `Query` selects, at a cost that hardly depends on their number.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from heapq import heapify, heappop, heappush, heapreplace
from operator import attrgetter

from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.segment import Lane, Query, Segment, Traits

# Up to about this size, an operation on a mask costs little more than one on a small number.
_SEGMENT = 4096
_SPARE_SEGMENTS = 8  # beyond twice as many as the jobs would fill
_BATCH = 128  # jobs that are described at once: 1 ms, or 10 if the requests have nothing in common

JobSet = Mapping[int, int]  # a mask for each segment, by number. It may name jobs that have left.
_Turn = tuple[int, float, int, Lane]  # a lane's urgency negated, its usage, and its first job's id


def union(*sets: JobSet) -> JobSet:
    result: dict[int, int] = {}
    for jobs in sets:
        for number, mask in jobs.items():
            result[number] = result.get(number, 0) | mask
    return result


def without(jobs: JobSet, others: JobSet) -> JobSet:
    return {n: left for n, mask in jobs.items() if (left := mask ^ mask & others.get(n, 0))}


def lane_of(job: Job) -> Lane:
    return job.urgency, job.attributes.user


class _Turns:
    """The lanes in order, by the first of those of their jobs that `mask_of` gives."""

    def __init__(self, fairshare: FairShare, mask_of: Callable[[Segment], int]) -> None:
        self._fairshare, self._mask_of = fairshare, mask_of
        # An entry may be too early, and is corrected once it is on top.
        self._heap: list[_Turn] = []
        self._ids: dict[Lane, int] = {}  # in each lane's entry; it has none once it has run out
        self._epoch: int | None = None  # of the usage in the heap; None if any lane may have jobs
        self.effort = 0  # in microseconds, since it was last collected

    def forget(self) -> None:
        self._epoch = None

    def offer(self, job: Job, lane: Lane) -> None:
        if self._epoch is not None and job.id < self._ids.get(lane, job.id + 1):
            self._ids[lane] = job.id
            heappush(self._heap, (-lane[0], self._fairshare.usage(lane[1]), job.id, lane))

    def first(self, lanes: Iterable[Lane], segments: Iterable[Segment]) -> Job | None:
        if not (segments := list(filter(self._mask_of, segments))):
            return None
        if self._epoch != self._fairshare.epoch:
            self._arrange(dict.fromkeys(lanes, 0) if self._epoch is None else self._ids)
        heap, ids, usage = self._heap, self._ids, self._fairshare.usage
        while heap:
            urgency, used, id, lane = heap[0]
            if ids.get(lane) != id:  # An earlier entry has replaced this one.
                heappop(heap)
            elif (job := _oldest(segments, lane, self._mask_of)) is None:
                del ids[heappop(heap)[3]]
                self.effort += 2 + len(segments) // 4
            elif (id, used) == (job.id, usage(lane[1])):
                return job
            else:
                ids[lane] = job.id
                self.effort += 2 + len(segments) // 4
                heapreplace(heap, (urgency, usage(lane[1]), job.id, lane))
        return None

    def _arrange(self, ids: dict[Lane, int]) -> None:
        usage = self._fairshare.usage
        self._heap = [(-lane[0], usage(lane[1]), id, lane) for lane, id in ids.items()]
        heapify(self._heap)
        self._ids, self._epoch = ids, self._fairshare.epoch
        self.effort += len(ids)


def _oldest(
    segments: Iterable[Segment], lane: Lane, mask_of: Callable[[Segment], int]
) -> Job | None:
    best = None
    for segment in segments:
        is_in_time = best is None or segment.least_id < best.id
        if is_in_time and (among := mask_of(segment) & segment.lanes.get(lane, 0)):
            job = segment.oldest(among)
            if best is None or job.id < best.id:
                best = job
    return best


_OPEN, _WAITING = attrgetter("open"), attrgetter("waiting")


class PendingQueue:
    """One instance's jobs that are ready to start. Those that are set aside are not `in` it."""

    def __init__(self, fairshare: FairShare) -> None:
        self._segments: dict[int, Segment] = {}  # by number; none is empty
        self._newest = 0  # the number of the segment that is being filled
        self._slots: dict[int, int] = {}  # by job: its segment's number and its position, as one
        self._lanes: dict[Lane, int] = {}  # how many jobs each has
        self._set_aside = 0  # how many are
        self._undescribed = 0  # so many positions at most
        self._last_user: str | None = None  # of the newest lane
        self.is_shared = False  # whether a second user has ever waited here
        self.effort = 0  # spent on the order of users so far, in microseconds
        self._follow(fairshare)

    def _follow(self, fairshare: FairShare) -> None:
        self._fairshare = fairshare
        self._open, self._all = _Turns(fairshare, _OPEN), _Turns(fairshare, _WAITING)

    def __contains__(self, job: Job) -> bool:
        if job.id not in self._slots:
            return False
        segment, bit = self._place(job)
        return not segment.aside & bit

    def __len__(self) -> int:
        return len(self._slots) - self._set_aside

    def copy(self, fairshare: FairShare) -> "PendingQueue":
        twin = copy(self)
        twin._segments = {number: segment.copy() for number, segment in self._segments.items()}
        twin._slots, twin._lanes = self._slots.copy(), self._lanes.copy()
        twin._follow(fairshare)
        return twin

    @property
    def top_urgency(self) -> int:
        """The greatest urgency of a job, whether it is open, parked or set aside."""
        return max(self._lanes)[0] if self._lanes else 0

    @property
    def lanes(self) -> Collection[Lane]:
        return self._lanes.keys()

    @property
    def users(self) -> list[str]:
        return list({user: None for _, user in self._lanes})

    def users_at(self, urgency: int) -> list[str]:
        return [user for each, user in self._lanes if each == urgency]

    def goes_before(self, job: Job, other: Job) -> bool:
        if job.urgency != other.urgency:
            return job.urgency > other.urgency
        if job.attributes.user == other.attributes.user:
            return job.id < other.id
        usage = self._fairshare.usage
        return (usage(job.attributes.user), job.id) < (usage(other.attributes.user), other.id)

    def goes_before_all(self, job: Job, firsts: Mapping[Lane, int]) -> bool:
        """Return whether the job goes before all jobs of those lanes, from those ids on."""
        usage = self._fairshare.usage
        own = -job.urgency, usage(job.attributes.user), job.id
        self.effort += len(firsts) // 4
        return all(own < (-urgency, usage(user), id) for (urgency, user), id in firsts.items())

    def add(self, *jobs: Job) -> None:
        """Add jobs of one lane, oldest first."""
        lane = lane_of(jobs[0])
        if (count := self._lanes.get(lane)) is None:
            self.is_shared |= self._last_user not in (None, lane[1])
            self._last_user = lane[1]
        self._lanes[lane] = (count or 0) + len(jobs)
        while jobs:
            segment = self._segments.get(self._newest)
            if segment is None or len(segment.jobs) == _SEGMENT:
                segment = self._add_segment(jobs[0])
            room = _SEGMENT - len(segment.jobs)
            self._extend(jobs[:room], lane, segment)
            jobs = jobs[room:]

    def remove(self, job: Job) -> None:
        number, position = divmod(self._slots.pop(job.id), _SEGMENT)
        segment, bit, lane = self._segments[number], 1 << position, lane_of(job)
        segment.jobs[position] = None
        segment.waiting ^= bit
        segment.open &= segment.waiting
        if segment.aside & bit:
            segment.aside ^= bit
            self._set_aside -= 1
        if not segment.waiting:
            del self._segments[number]
        self._lanes[lane] -= 1
        if not self._lanes[lane]:
            del self._lanes[lane]
            if not self._slots:
                self._slots.clear()  # which frees the room that a long queue took

    def first(self) -> Job | None:
        """Return the first open job."""
        if len(self._lanes) == 1:
            return _oldest(self._segments.values(), next(iter(self._lanes)), _OPEN)
        job = self._open.first(self._lanes, self._segments.values())
        self.effort, self._open.effort = self.effort + self._open.effort, 0
        return job

    def first_of_all(self) -> Job | None:
        """Return the first job, whether it is open, parked or set aside."""
        if len(self._lanes) == 1:
            return _oldest(self._segments.values(), next(iter(self._lanes)), _WAITING)
        return self._all.first(self._lanes, self._segments.values())

    def first_ahead(self, job: Job, jobs: JobSet) -> Job | None:
        """Return the first of the jobs, which must all wait, if it goes before that one."""
        usage, masks = self._fairshare.usage, {self._segments[n]: mask for n, mask in jobs.items()}
        own, best = (-job.urgency, usage(job.attributes.user)), job
        for lane in self._lanes if masks else ():
            if (-lane[0], usage(lane[1])) <= own:
                self.effort += 2 + len(masks) // 4
                other = _oldest(masks, lane, masks.__getitem__)
                best = other if other and self.goes_before(other, best) else best
        return None if best is job else best

    def set_aside(self, job: Job) -> None:
        """Take an open job out until `unpark_all`."""
        segment, bit = self._place(job)
        segment.open ^= bit
        segment.aside |= bit
        self._set_aside += 1

    def knows(self, job: Job) -> bool:
        """Return whether the job is open, parked or set aside."""
        return job.id in self._slots

    def substitute(self, job: Job, double: Job) -> None:
        if (slot := self._slots.get(job.id)) is not None:
            number, position = divmod(slot, _SEGMENT)
            if self._segments[number].jobs[position] is job:
                self._segments[number].jobs[position] = double

    def is_open(self, job: Job) -> bool:
        segment, bit = self._place(job)
        return bool(segment.open & bit)

    def park(self, jobs: JobSet) -> None:
        for number, mask in jobs.items():
            if segment := self._segments.get(number):
                segment.open ^= segment.open & mask

    def unpark(self, jobs: JobSet) -> None:
        for number, mask in jobs.items():
            if segment := self._segments.get(number):
                segment.open |= mask & (segment.waiting ^ segment.aside)
        self._open.forget()

    def unpark_all(self) -> None:
        """Open every job, including those that are set aside."""
        for segment in self._segments.values():
            segment.open, segment.aside = segment.waiting, 0
        self._set_aside = 0
        self._open.forget()

    def only(self, job: Job) -> JobSet:
        number, position = divmod(self._slots[job.id], _SEGMENT)
        return {number: 1 << position}

    def opened(self) -> JobSet:
        return {number: segment.open for number, segment in self._segments.items() if segment.open}

    def parked(self) -> JobSet:
        segments = self._segments.items()
        return {n: mask for n, each in segments if (mask := each.waiting ^ each.open ^ each.aside)}

    def still_waiting(self, jobs: JobSet) -> JobSet:
        segments = self._segments
        return {
            n: m for n, mask in jobs.items() if n in segments and (m := mask & segments[n].waiting)
        }

    def select(self, query: Query, jobs: JobSet) -> JobSet:
        """Return those of the jobs, which must all wait, that are described and answer a query."""
        segments = self._segments
        return {n: found for n, mask in jobs.items() if (found := segments[n].select(query, mask))}

    def behind(self, job: Job, jobs: JobSet) -> JobSet:
        """Return those of the jobs, which must all wait, that follow that one in its lane."""
        segments, lane = self._segments, lane_of(job)
        own = ((n, mask & segments[n].lanes.get(lane, 0)) for n, mask in jobs.items())
        return {n: segments[n].younger(job, mask) for n, mask in own if mask}

    def lanes_in(self, jobs: JobSet) -> set[Lane]:
        found: set[Lane] = set()
        for number, mask in jobs.items():
            lanes = self._segments[number].lanes
            self.effort += len(lanes) // 8
            found.update(lane for lane in lanes.keys() - found if lanes[lane] & mask)
        return found

    @property
    def is_described(self) -> bool:
        """Whether no more than one batch of jobs is still to be described."""
        if self._undescribed > _BATCH:
            self._undescribed = sum(len(s.jobs) - s.described for s in self._segments.values())
        return self._undescribed <= _BATCH or len(self._slots) <= _BATCH

    def has_traits(self, job: Job) -> bool:
        number, position = divmod(self._slots[job.id], _SEGMENT)
        return position < self._segments[number].described

    def describe(self, traits_of: Callable[[Job], Traits], near: Job | None = None) -> int:
        """Describe a batch of jobs, in that job's segment if one is given. Return how many."""
        segments = [self._place(near)[0]] if near else self._segments.values()
        segment = next((each for each in segments if each.described < len(each.jobs)), None)
        return segment.describe(_BATCH, traits_of) if segment else 0

    def forget_traits(self) -> None:
        for segment in self._segments.values():
            segment.forget_traits()
            self._undescribed += len(segment.jobs)

    def _place(self, job: Job) -> tuple[Segment, int]:
        number, position = divmod(self._slots[job.id], _SEGMENT)
        return self._segments[number], 1 << position

    def _extend(self, jobs: Sequence[Job], lane: Lane, segment: Segment) -> None:
        for slot, job in enumerate(jobs, self._newest * _SEGMENT + len(segment.jobs)):
            self._slots[job.id] = slot
        self._undescribed += len(jobs)
        segment.extend(jobs, lane)
        self._open.offer(jobs[0], lane)
        self._all.offer(jobs[0], lane)

    def _add_segment(self, first: Job) -> Segment:
        """Begin a segment. If there are too many, move the jobs of the emptiest to it, all open."""
        segments, moving = self._segments, []
        if len(segments) > 2 * len(self._slots) // _SEGMENT + _SPARE_SEGMENTS:
            free = (number for number, segment in segments.items() if not segment.aside)
            number = min(free, key=lambda each: segments[each].waiting.bit_count(), default=None)
            if number is not None and segments[number].waiting.bit_count() < _SEGMENT:
                moving = [job for job in segments.pop(number).jobs if job]
        self._newest += 1
        segment = segments[self._newest] = Segment((moving[0] if moving else first).id)
        for job in moving:
            self._extend([job], lane_of(job), segment)
        return segment
