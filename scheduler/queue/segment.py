"""A bitmap index of a few thousand waiting jobs: one segment of the queue.

Each job has a position, which is never used again, and a set of jobs is a mask. A job is
*described* once its traits are in the index. Each amount is a bit-sliced `Column`, so that finding
all that ask for at least so much takes one operation on masks for each binary digit.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from heapq import heapify, heappop, heappush
from types import MappingProxyType
from typing import NamedTuple

from skerry.scheduler.match.column import ZERO, Column
from skerry.scheduler.model.job import Job

Lane = tuple[int, str]  # an urgency and a user: such jobs take their turns by age


class Traits(NamedTuple):
    """What a job can be found by. An amount that is left out is 0."""

    amounts: Mapping[Hashable, int]
    marks: Sequence[Hashable]


class Query(NamedTuple):
    """Stands for the jobs that have all these marks, and amounts within these bounds."""

    least: Mapping[Hashable, int] = MappingProxyType({})
    marks: Sequence[Hashable] = ()
    most: Mapping[Hashable, int] = MappingProxyType({})


def _transposed(batch: Sequence[Traits]) -> tuple[dict[Hashable, list[int]], dict[Hashable, int]]:
    """Return each amount by position, and the positions that have each mark."""
    numbers: defaultdict[Hashable, list[int]] = defaultdict(lambda: [0] * len(batch))
    marked: defaultdict[Hashable, int] = defaultdict(int)
    for position, (amounts, marks) in enumerate(batch):
        for name, amount in amounts.items():
            numbers[name][position] = amount
        for mark in marks:
            marked[mark] |= 1 << position
    return numbers, marked


class Segment:
    """Jobs in the order of their arrival. Their traits are added later, and in batches."""

    def __init__(self, first_id: int) -> None:
        self.jobs: list[Job | None] = []
        self.waiting = 0  # those that have not left
        self.open = 0  # of those, the ones that are neither parked nor set aside
        self.aside = 0
        self.lanes: dict[Lane, int] = {}
        self.least_id = self._last_id = first_id
        self.described = 0  # how many positions have their traits
        self._columns: dict[Hashable, Column] = {}
        self._marks: dict[Hashable, int] = {}
        self._ids = ZERO  # as far as it has been needed
        self._ids_known = 0
        self._by_age: list[tuple[int, int]] = []  # if it is not sorted: a heap of ids and positions

    def copy(self) -> "Segment":
        twin = copy(self)
        twin.jobs, twin.lanes = self.jobs.copy(), self.lanes.copy()
        twin._columns, twin._marks = self._columns.copy(), self._marks.copy()
        twin._by_age = self._by_age.copy()
        return twin

    def extend(self, jobs: Sequence[Job], lane: Lane) -> None:
        """Add jobs of that lane, oldest first."""
        bits = (1 << len(jobs)) - 1 << (start := len(self.jobs))
        self.jobs += jobs
        self.waiting |= bits
        self.open |= bits
        self.lanes[lane] = self.lanes.get(lane, 0) | bits
        if self._by_age:
            for position, job in enumerate(jobs, start):
                heappush(self._by_age, (job.id, position))
            self.least_id = min(jobs[0].id, self.least_id)
        elif jobs[0].id < self._last_id:
            self._by_age = [(each.id, position) for position, each in enumerate(self.jobs) if each]
            heapify(self._by_age)
            self.least_id = self._by_age[0][0]
        self._last_id = jobs[-1].id

    def describe(self, most: int, traits_of: Callable[[Job], Traits]) -> int:
        """Add the traits of the next jobs, and return how many there were."""
        rest = self.waiting >> self.described
        offset = self.described + (rest & -rest).bit_length() - 1 if rest else len(self.jobs)
        jobs = self.jobs[offset : offset + most]
        batch: list[Traits] = []
        for job in jobs:  # The first waits, and the traits of one that has left may be any.
            batch.append(traits_of(job) if job else batch[-1])
        if batch and batch.count(batch[0]) == len(batch):
            numbers = {name: [amount] * len(batch) for name, amount in batch[0].amounts.items()}
            marked = dict.fromkeys(batch[0].marks, (1 << len(batch)) - 1)
        else:
            numbers, marked = _transposed(batch)
        for name, column in numbers.items():
            self._columns[name] = self._columns.get(name, ZERO).extended(offset, column)
        for mark, positions in marked.items():
            self._marks[mark] = self._marks.get(mark, 0) | positions << offset
        self.described = offset + len(jobs)
        return len(jobs)

    def forget_traits(self) -> None:
        self.described, self._columns, self._marks = 0, {}, {}

    def select(self, query: Query, among: int) -> int:
        """Return those of the positions that have traits, and answer the query."""
        if self.described < len(self.jobs):
            among &= (1 << self.described) - 1
        for mark in query.marks:
            among &= self._marks.get(mark, 0)
        for name, least in query.least.items():
            among = among and self._columns.get(name, ZERO).at_least(least, among)
        for name, most in query.most.items():
            among ^= among and self._columns.get(name, ZERO).at_least(most + 1, among)
        return among

    def oldest(self, among: int) -> Job:
        if by_age := self._by_age:
            while self.jobs[by_age[0][1]] is None:
                heappop(by_age)
            self.least_id, position = by_age[0]
            if among >> position & 1:
                among = 1 << position
            for digit in reversed(self._all_ids().digits) if among & among - 1 else ():
                among = (among ^ among & digit) or among
        job = self.jobs[(among ^ among - 1).bit_length() - 1]
        assert job, "a job that has left is still in a set"
        return job

    def younger(self, job: Job, among: int) -> int:
        return among if self.least_id > job.id else self._all_ids().at_least(job.id + 1, among)

    def _all_ids(self) -> Column:
        if ids := [job.id if job else 0 for job in self.jobs[self._ids_known :]]:
            self._ids = self._ids.extended(self._ids_known, ids)
            self._ids_known = len(self.jobs)
        return self._ids
