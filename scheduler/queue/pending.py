"""The waiting jobs in order: by urgency, then by whose user has used least of late, then by age.

A job is *open* until it is *parked*, and so passed over, or *set aside* for the front of the queue.
Jobs are parked in sets, which a `Query` selects, at a cost that hardly depends on their number.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from heapq import heapify, heappop, heappush, heapreplace
from operator import attrgetter

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.page import Lane, Page, Query, Row

# Up to about this size, an operation on a mask costs little more than one on a small number.
_PAGE = 4096
_SPARE_PAGES = 8  # beyond twice as many as the jobs would fill
_MISSES = 4  # lanes in a row without a job, before those that have one are sought directly
_BATCH = 128  # rows that are added at once: 1 ms, or 10 if the requests have nothing in common

JobSet = Mapping[int, int]  # a mask for each page, by number. It may name jobs that have left.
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

    def __init__(self, fairshare: FairShare, mask_of: Callable[[Page], int]) -> None:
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

    def first(self, lanes: Iterable[Lane], pages: Iterable[Page]) -> Job | None:
        if not (pages := list(filter(self._mask_of, pages))):
            return None
        if self._epoch != self._fairshare.epoch:
            self._arrange(dict.fromkeys(lanes, 0) if self._epoch is None else self._ids)
        heap, ids, usage, misses = self._heap, self._ids, self._fairshare.usage, 0
        while heap:
            urgency, used, id, lane = heap[0]
            if ids.get(lane) != id:  # An earlier entry has replaced this one.
                heappop(heap)
            elif (job := _oldest(pages, lane, self._mask_of)) is None:
                del ids[heappop(heap)[3]]
                self.effort += 2 + len(pages) // 4
                if (misses := misses + 1) == _MISSES and self._narrow(pages):
                    heap, ids = self._heap, self._ids
            elif (id, used) == (job.id, usage(lane[1])):
                return job
            else:
                ids[lane] = job.id
                self.effort += 2 + len(pages) // 4
                heapreplace(heap, (urgency, usage(lane[1]), job.id, lane))
        return None

    def _arrange(self, ids: dict[Lane, int]) -> None:
        usage = self._fairshare.usage
        self._heap = [(-lane[0], usage(lane[1]), id, lane) for lane, id in ids.items()]
        heapify(self._heap)
        self._ids, self._epoch = ids, self._fairshare.epoch
        self.effort += len(ids)

    def _narrow(self, pages: list[Page]) -> bool:
        """Keep only the lanes that have jobs, if asking the jobs is quicker than asking those."""
        masks = list(map(self._mask_of, pages))
        if (count := sum(mask.bit_count() for mask in masks)) * 4 > len(self._ids) * len(pages):
            return False
        jobs = (
            page.jobs[n] for page, mask in zip(pages, masks, strict=True) for n in ascending(mask)
        )
        found = {lane_of(job) for job in jobs if job}
        self._arrange({lane: id for lane, id in self._ids.items() if lane in found})
        self.effort += count // 2
        return True


def _oldest(pages: Iterable[Page], lane: Lane, mask_of: Callable[[Page], int]) -> Job | None:
    best = None
    for page in pages:
        is_in_time = best is None or page.least_id < best.id
        if is_in_time and (among := mask_of(page) & page.lanes.get(lane, 0)):
            job = page.oldest(among)
            if best is None or job.id < best.id:
                best = job
    return best


_OPEN, _WAITING = attrgetter("open"), attrgetter("waiting")


class PendingQueue:
    """One instance's jobs that are ready to start. Those that are set aside are not `in` it."""

    def __init__(self, fairshare: FairShare) -> None:
        self._pages: dict[int, Page] = {}  # by number; none is empty
        self._newest = 0  # the number of the page that is being filled
        self._slots: dict[int, int] = {}  # by job: its page's number and its position, as one
        self._lanes: dict[Lane, int] = {}  # how many jobs each has
        self._set_aside = 0  # how many are
        self._without_rows = 0  # so many positions at most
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
        page, bit = self._place(job)
        return not page.aside & bit

    def __len__(self) -> int:
        return len(self._slots) - self._set_aside

    def copy(self, fairshare: FairShare) -> "PendingQueue":
        twin = copy(self)
        twin._pages = {number: page.copy() for number, page in self._pages.items()}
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

    def add(self, job: Job) -> None:
        lane = job.urgency, job.attributes.user
        if (count := self._lanes.get(lane)) is None:
            self.is_shared |= self._last_user not in (None, lane[1])
            self._last_user = lane[1]
        self._lanes[lane] = (count or 0) + 1
        page = self._pages.get(self._newest)
        if page is None or len(page.jobs) == _PAGE:
            page = self._add_page(job)
        self._append(job, lane, page)

    def remove(self, job: Job) -> None:
        number, position = divmod(self._slots.pop(job.id), _PAGE)
        page, bit, lane = self._pages[number], 1 << position, (job.urgency, job.attributes.user)
        page.jobs[position] = None
        page.waiting ^= bit
        page.open &= page.waiting
        if page.aside & bit:
            page.aside ^= bit
            self._set_aside -= 1
        if not page.waiting:
            del self._pages[number]
        self._lanes[lane] -= 1
        if not self._lanes[lane]:
            del self._lanes[lane]

    def first(self) -> Job | None:
        """Return the first open job."""
        if len(self._lanes) == 1:
            return _oldest(self._pages.values(), next(iter(self._lanes)), _OPEN)
        job = self._open.first(self._lanes, self._pages.values())
        self.effort, self._open.effort = self.effort + self._open.effort, 0
        return job

    def first_of_all(self) -> Job | None:
        """Return the first job, whether it is open, parked or set aside."""
        if len(self._lanes) == 1:
            return _oldest(self._pages.values(), next(iter(self._lanes)), _WAITING)
        return self._all.first(self._lanes, self._pages.values())

    def first_ahead(self, job: Job, jobs: JobSet) -> Job | None:
        """Return the first of the jobs, which must all wait, if it goes before that one."""
        usage, masks = self._fairshare.usage, {self._pages[n]: mask for n, mask in jobs.items()}
        own, best = (-job.urgency, usage(job.attributes.user)), job
        for lane in self._lanes if masks else ():
            if (-lane[0], usage(lane[1])) <= own:
                self.effort += 2 + len(masks) // 4
                other = _oldest(masks, lane, masks.__getitem__)
                best = other if other and self.goes_before(other, best) else best
        return None if best is job else best

    def set_aside(self, job: Job) -> None:
        """Take an open job out until `unpark_all`."""
        page, bit = self._place(job)
        page.open ^= bit
        page.aside |= bit
        self._set_aside += 1

    def knows(self, job: Job) -> bool:
        """Return whether the job is open, parked or set aside."""
        return job.id in self._slots

    def substitute(self, job: Job, double: Job) -> None:
        if (slot := self._slots.get(job.id)) is not None:
            number, position = divmod(slot, _PAGE)
            if self._pages[number].jobs[position] is job:
                self._pages[number].jobs[position] = double

    def is_open(self, job: Job) -> bool:
        page, bit = self._place(job)
        return bool(page.open & bit)

    def park(self, jobs: JobSet) -> None:
        for number, mask in jobs.items():
            if page := self._pages.get(number):
                page.open ^= page.open & mask

    def unpark(self, jobs: JobSet) -> None:
        for number, mask in jobs.items():
            if page := self._pages.get(number):
                page.open |= mask & (page.waiting ^ page.aside)
        self._open.forget()

    def unpark_all(self) -> None:
        """Open every job, including those that are set aside."""
        for page in self._pages.values():
            page.open, page.aside = page.waiting, 0
        self._set_aside = 0
        self._open.forget()

    def only(self, job: Job) -> JobSet:
        number, position = divmod(self._slots[job.id], _PAGE)
        return {number: 1 << position}

    def opened(self) -> JobSet:
        return {number: page.open for number, page in self._pages.items() if page.open}

    def parked(self) -> JobSet:
        pages = self._pages.items()
        return {n: mask for n, page in pages if (mask := page.waiting ^ page.open ^ page.aside)}

    def still_waiting(self, jobs: JobSet) -> JobSet:
        pages = self._pages
        return {n: m for n, mask in jobs.items() if n in pages and (m := mask & pages[n].waiting)}

    def select(self, query: Query, jobs: JobSet) -> JobSet:
        """Return those of the jobs, which must all wait, that are described and answer a query."""
        pages = self._pages
        return {n: found for n, mask in jobs.items() if (found := pages[n].select(query, mask))}

    def behind(self, job: Job, jobs: JobSet) -> JobSet:
        """Return those of the jobs, which must all wait, that follow that one in its lane."""
        pages, lane = self._pages, lane_of(job)
        own = ((n, mask & pages[n].lanes.get(lane, 0)) for n, mask in jobs.items())
        return {
            n: m if pages[n].least_id > job.id else pages[n].younger(job, m) for n, m in own if m
        }

    def lanes_in(self, jobs: JobSet) -> set[Lane]:
        found: set[Lane] = set()
        for number, mask in jobs.items():
            lanes = self._pages[number].lanes
            self.effort += len(lanes) // 8
            found.update(lane for lane in lanes.keys() - found if lanes[lane] & mask)
        return found

    @property
    def is_described(self) -> bool:
        """Whether no more than one batch of jobs is without rows."""
        if self._without_rows > _BATCH:
            self._without_rows = sum(len(p.jobs) - p.described for p in self._pages.values())
        return self._without_rows <= _BATCH or len(self._slots) <= _BATCH

    def has_row(self, job: Job) -> bool:
        number, position = divmod(self._slots[job.id], _PAGE)
        return position < self._pages[number].described

    def describe(self, row_of: Callable[[Job], Row], near: Job | None = None) -> int:
        """Add a batch of rows, on that job's page if one is given. Return how many were added."""
        pages = [self._place(near)[0]] if near else self._pages.values()
        page = next((page for page in pages if page.described < len(page.jobs)), None)
        return page.describe(_BATCH, row_of) if page else 0

    def forget_rows(self) -> None:
        for page in self._pages.values():
            page.forget_rows()
            self._without_rows += len(page.jobs)

    def _place(self, job: Job) -> tuple[Page, int]:
        number, position = divmod(self._slots[job.id], _PAGE)
        return self._pages[number], 1 << position

    def _append(self, job: Job, lane: Lane, page: Page) -> None:
        self._slots[job.id] = self._newest * _PAGE + len(page.jobs)
        self._without_rows += 1
        page.append(job, lane)
        self._open.offer(job, lane)
        self._all.offer(job, lane)

    def _add_page(self, first: Job) -> Page:
        """Begin a page. If there are too many, move the jobs of the emptiest to it, all open."""
        pages, moving = self._pages, []
        if len(pages) > 2 * len(self._slots) // _PAGE + _SPARE_PAGES:
            free = (number for number, page in pages.items() if not page.aside)
            number = min(free, key=lambda each: pages[each].waiting.bit_count(), default=None)
            if number is not None and pages[number].waiting.bit_count() < _PAGE:
                moving = [job for job in pages.pop(number).jobs if job]
        self._newest += 1
        page = pages[self._newest] = Page((moving[0] if moving else first).id)
        for job in moving:
            self._append(job, lane_of(job), page)
        return page
