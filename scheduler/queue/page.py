"""A few thousand waiting jobs, as the bits of integers.

Each job has a position, which is never used again, and a set of jobs is a mask. What the jobs ask
for is held digit by digit, so that finding all that ask for at least so much takes one operation
on masks for each binary digit, however many they are.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from types import MappingProxyType
from typing import NamedTuple

from skerry.scheduler.match.column import ZERO, Column
from skerry.scheduler.model.job import Job

Lane = tuple[int, str]  # an urgency and a user: such jobs take their turns by age


class Row(NamedTuple):
    """What a job can be found by. An amount that is left out is 0."""

    amounts: Mapping[Hashable, int]
    marks: Sequence[Hashable]


class Query(NamedTuple):
    """Stands for the jobs that have all these marks, and amounts within these bounds."""

    least: Mapping[Hashable, int] = MappingProxyType({})
    marks: Sequence[Hashable] = ()
    most: Mapping[Hashable, int] = MappingProxyType({})


_NO_ROW = Row({}, ())


def _transposed(rows: Sequence[Row]) -> tuple[dict[Hashable, list[int]], dict[Hashable, int]]:
    """Return each amount by position, and the positions that have each mark."""
    numbers: defaultdict[Hashable, list[int]] = defaultdict(lambda: [0] * len(rows))
    marked: defaultdict[Hashable, int] = defaultdict(int)
    for position, (amounts, marks) in enumerate(rows):
        for name, amount in amounts.items():
            numbers[name][position] = amount
        for mark in marks:
            marked[mark] |= 1 << position
    return numbers, marked


class Page:
    """Jobs in the order of their arrival. Their rows are added later, and in batches."""

    __slots__ = (
        *("_columns", "_ids", "_ids_known", "_last_id", "_marks", "aside", "described"),
        *("is_sorted", "jobs", "lanes", "least_id", "open", "waiting"),
    )

    def __init__(self, first_id: int) -> None:
        self.jobs: list[Job | None] = []
        self.waiting = 0  # those that have not left
        self.open = 0  # of those, the ones that are neither parked nor set aside
        self.aside = 0
        self.lanes: dict[Lane, int] = {}
        self.least_id = self._last_id = first_id
        self.is_sorted = True  # by id
        self.described = 0  # how many positions have their rows
        self._columns: dict[Hashable, Column] = {}
        self._marks: dict[Hashable, int] = {}
        self._ids = ZERO  # as far as it has been needed
        self._ids_known = 0

    def copy(self) -> "Page":
        twin = copy(self)
        twin.jobs, twin.lanes = self.jobs.copy(), self.lanes.copy()
        twin._columns, twin._marks = self._columns.copy(), self._marks.copy()
        return twin

    def append(self, job: Job, lane: Lane) -> None:
        bit = 1 << len(self.jobs)
        self.jobs.append(job)
        self.waiting |= bit
        self.open |= bit
        self.lanes[lane] = self.lanes.get(lane, 0) | bit
        if job.id < self._last_id:
            self.is_sorted, self.least_id = False, min(job.id, self.least_id)
        self._last_id = job.id

    def describe(self, most: int, row_of: Callable[[Job], Row]) -> int:
        """Add the rows of the next jobs, and return how many there were."""
        rest = self.waiting >> self.described
        offset = self.described + (rest & -rest).bit_length() - 1 if rest else len(self.jobs)
        jobs = self.jobs[offset : offset + most]
        rows = [row_of(job) if job else _NO_ROW for job in jobs]
        if rows and rows.count(rows[0]) == len(rows):
            numbers = {name: [amount] * len(rows) for name, amount in rows[0].amounts.items()}
            marked = dict.fromkeys(rows[0].marks, (1 << len(rows)) - 1)
        else:
            numbers, marked = _transposed(rows)
        for name, column in numbers.items():
            self._columns[name] = self._columns.get(name, ZERO).extended(offset, column)
        for mark, positions in marked.items():
            self._marks[mark] = self._marks.get(mark, 0) | positions << offset
        self.described = offset + len(jobs)
        return len(jobs)

    def forget_rows(self) -> None:
        self.described, self._columns, self._marks = 0, {}, {}

    def select(self, query: Query, among: int) -> int:
        """Return those of the positions that have rows, and answer the query."""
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
        if not self.is_sorted and among & among - 1:
            for digit in reversed(self._all_ids().digits):
                among = (among ^ among & digit) or among
        job = self.jobs[(among ^ among - 1).bit_length() - 1]
        assert job, "a job that has left is still in a set"
        return job

    def younger(self, job: Job, among: int) -> int:
        return self._all_ids().at_least(job.id + 1, among)

    def _all_ids(self) -> Column:
        if ids := [job.id if job else 0 for job in self.jobs[self._ids_known :]]:
            self._ids = self._ids.extended(self._ids_known, ids)
            self._ids_known = len(self.jobs)
        return self._ids
