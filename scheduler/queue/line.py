"""Waiting jobs in order: the most urgent first, and then the oldest.

Jobs that ask for the same thing form a *kind*. If one cannot start then none behind it can, so a
whole kind is parked at once, and 100,000 equal jobs cost one failed match.
"""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from skerry.jobspec.model import Request
from skerry.scheduler.job import Job

Turn = tuple[int, int]  # the lower goes first


def turn_of(job: Job) -> Turn:
    return -job.urgency, job.id


@dataclass(slots=True, eq=False)
class _Kind:
    key: tuple[Request, float, int]
    jobs: OrderedDict[int, Job] = field(default_factory=OrderedDict)
    listed_at: Turn | None = None  # its one valid entry in the heap; None while it is parked


class Line:
    def __init__(self) -> None:
        self._kinds: dict[tuple[Request, float, int], _Kind] = {}
        self._kind_of: dict[int, _Kind] = {}
        self._heap: list[tuple[Turn, int, _Kind]] = []
        self._parked: set[_Kind] = set()
        self._pushes = 0  # breaks ties between a stale entry and a valid one

    def add(self, job: Job) -> None:
        """The job must be newer than all of its kind, or else older than all of them."""
        key = job.request, job.duration, job.urgency
        kind = self._kinds.get(key)
        if kind is None:
            kind = self._kinds[key] = _Kind(key)
        is_first = not kind.jobs or job.id < next(iter(kind.jobs))
        kind.jobs[job.id] = job
        self._kind_of[job.id] = kind
        if is_first:
            kind.jobs.move_to_end(job.id, last=False)
            if kind not in self._parked:
                self._list(kind)

    def remove(self, job: Job) -> None:
        kind = self._kind_of.pop(job.id)
        del kind.jobs[job.id]
        if not kind.jobs:
            del self._kinds[kind.key]
            self._parked.discard(kind)
            kind.listed_at = None
        elif kind.listed_at == turn_of(job):
            self._list(kind)

    def first(self) -> Job | None:
        """Among the kinds that are not parked."""
        while self._heap:
            turn, _, kind = self._heap[0]
            if kind.listed_at == turn:
                return kind.jobs[turn[1]]
            heapq.heappop(self._heap)
        return None

    def park_kind_of(self, job: Job) -> None:
        kind = self._kind_of[job.id]
        kind.listed_at = None
        self._parked.add(kind)

    def unpark_all(self) -> None:
        for kind in self._parked:
            self._list(kind)
        self._parked.clear()

    def _list(self, kind: _Kind) -> None:
        kind.listed_at = turn_of(next(iter(kind.jobs.values())))
        self._pushes += 1
        heapq.heappush(self._heap, (kind.listed_at, self._pushes, kind))
