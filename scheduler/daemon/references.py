"""Finding the jobs and times that a submission's dependencies mean."""

import asyncio
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from skerry.jobspec import jobid
from skerry.jobspec.errors import quote
from skerry.jobspec.model import Jobspec
from skerry.jobspec.workflow import IN_SAME_CALL
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.job import Dependency
from skerry.scheduler.model.submission import JobFaultError, Submission
from skerry.scheduler.queue.dependencies import SINGLETON

MOST_EDGES = 250_000  # dependencies times the jobs that have them, in one submission
_POINTER = "/attributes/system/dependencies"
_CYCLE_SHOWN = 8
_SORTED_AT_ONCE = 2000  # jobs and dependencies, which take some 5 ms

_Found = dict[int, list[Dependency]]


async def resolve(
    submission: Submission,
    exists: Callable[[int], bool],
    owners: Container[int],
    time_slice: TimeSlice,
) -> _Found:
    """Return `Submission.dependencies`. `owners` are the jobs whose instances it goes into."""
    jobspecs, resolver = submission.jobspecs, _Resolver(submission.jobspecs, exists, owners)
    found: _Found = {}
    latest: dict[Dependency, None] = {}
    edges = 0
    for index, jobspec in enumerate(jobspecs):
        if not jobspec.dependencies:
            continue
        if not index or jobspec is not jobspecs[index - 1]:
            latest = {}
            for dependency in resolver.of(index):
                latest[dependency] = None
                if len(latest) > MOST_EDGES:
                    break
                if time_slice.is_over:
                    await time_slice.pause()
            found[index] = list(latest)
        if (edges := edges + len(latest)) > MOST_EDGES:
            limit = f"the jobs of one submission may have {MOST_EDGES:,} dependencies in all"
            raise JobFaultError(index, _POINTER, limit)
        if submission.together and any(d.value < 0 or d == SINGLETON for d in latest):
            message = "the jobs of a group start together, so none can wait for another"
            raise JobFaultError(index, _POINTER, message)
    if resolver.looks_ahead and len(jobspecs) + edges <= _SORTED_AT_ONCE:
        _refuse_cycles(jobspecs, found)
    elif resolver.looks_ahead:  # graphlib cannot be paused.
        await asyncio.to_thread(_refuse_cycles, jobspecs, found)
        await time_slice.pause()
    return found


class _Resolver:
    def __init__(
        self, jobspecs: Sequence[Jobspec], exists: Callable[[int], bool], owners: Container[int]
    ) -> None:
        self._jobspecs, self._exists, self._owners = jobspecs, exists, owners
        self.looks_ahead = False  # Unless a job waits for itself or a later one, there is no cycle.

    def of(self, index: int) -> Iterator[Dependency]:
        written = self._jobspecs[index].dependencies
        for scheme, value in dict.fromkeys(written):
            if scheme == "singleton":
                yield SINGLETON
                continue
            if scheme == "begin-time":
                yield Dependency(scheme, float(value))
                continue
            if value.startswith(IN_SAME_CALL):
                if positions := self._positions(value[1:]):
                    self.looks_ahead |= positions[-1] >= index
                    yield from (Dependency(scheme, -1 - position) for position in positions)
                    continue
                message = f"no job of this submission is {quote(value)}: #0 is its first"
            elif (job := jobid.decode(value)) in self._owners and scheme != "afterstart":
                message = (
                    f"this job would be inside the instance of {jobid.encode(job)}, and so be "
                    "canceled when that ends; submit it from outside"
                )
            elif self._exists(job):
                yield Dependency(scheme, job)
                continue
            else:
                message = f"there is no job {quote(value)}"
            raise JobFaultError(
                index, f"{_POINTER}/{written.index((scheme, value))}/value", message
            )

    def _positions(self, reference: str) -> Sequence[int]:
        if reference.isascii() and reference.isdigit() and len(reference) < 10:
            return [int(reference)] if int(reference) < len(self._jobspecs) else []
        return self._by_name.get(reference, ())

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        by_name: dict[str, list[int]] = {}
        for position, jobspec in enumerate(self._jobspecs):
            by_name.setdefault(jobspec.name, []).append(position)
        return by_name


def _refuse_cycles(jobspecs: Sequence[Jobspec], found: _Found) -> None:
    graph: TopologicalSorter[int] = TopologicalSorter()
    namesakes: dict[str, list[int]] = {}  # since the last singleton, which stands for the earlier
    listed: list[Dependency] = []
    for index, jobspec in enumerate(jobspecs):
        listed = found.get(index, listed) if jobspec.dependencies else []
        graph.add(index, *(-1 - int(each.value) for each in listed if each.value < 0))
        if SINGLETON in listed:
            graph.add(index, *namesakes.pop(jobspec.name, ()))
        namesakes.setdefault(jobspec.name, []).append(index)
    try:
        graph.prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        shown = " waits for ".join(f"#{position}" for position in cycle[:_CYCLE_SHOWN])
        more = ", and so on" if len(cycle) > _CYCLE_SHOWN else ""
        raise JobFaultError(cycle[0], _POINTER, f"they form a circle: {shown}{more}") from None
