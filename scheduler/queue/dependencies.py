"""Dependencies: the jobs and times that a submission means, and what each job still waits for."""

import heapq
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.errors import quote
from skerry.jobspec.model import Jobspec
from skerry.jobspec.workflow import IN_SAME_CALL, JOB_SCHEMES
from skerry.scheduler.model.job import Dependency, Job, Outcome, Result
from skerry.scheduler.model.reason import Reason, ReasonCode
from skerry.scheduler.model.submission import JobFaultError, Submission
from skerry.scheduler.queue.namesakes import Namesakes

SINGLETON = Dependency("singleton")

_SCHEMES = sorted(JOB_SCHEMES)
ENDINGS = {
    Result.COMPLETED: "completed",
    Result.FAILED: "failed",
    Result.CANCELED: "was canceled",
    Result.TIMEOUT: "timed out",
}
_NO_EXCEPTION: tuple[ReasonCode, ...] = ("exit", "signal")
MOST_EDGES = 250_000  # dependencies times the jobs that have them, in one submission
_POINTER = "/attributes/system/dependencies"
_CYCLE_SHOWN = 8


class Verdict(NamedTuple):
    """What has become of one dependency, for some jobs of one instance that have had it."""

    jobs: Sequence[Job]
    dependency: Dependency
    failure: Reason | None = None  # None: it is met
    holds: bool = False  # Nobody knows whether it is, so a person must release the jobs.


class Dependencies:
    """The open dependencies. Each stays open until whoever gets its verdict calls `close`."""

    def __init__(self, active: Mapping[int, Job]) -> None:
        self._active = active
        self.unmet: dict[int, dict[Dependency, None]] = {}
        # By instance. Jobs that have ended stay until the verdict, which passes them over.
        self._waiting: dict[Dependency, dict[int, list[Job]]] = {}
        self._alarms: list[float] = []  # a heap of the times among those
        self.namesakes = Namesakes()

    @property
    def next_alarm(self) -> float:
        return self._alarms[0] if self._alarms else inf

    def add(self, job: Job, outcomes: Mapping[int, Outcome]) -> list[Verdict]:
        """Take an active job's dependencies, and return what is decided from the outset."""
        self.unmet[job.id] = unmet = dict.fromkeys(job.dependencies)
        job.dependencies, verdicts = (), []
        for dependency in unmet:
            if dependency.scheme == "singleton":
                if self.namesakes.watch(job) == job.id:
                    verdicts.append(Verdict([job], dependency))
            elif dependency.scheme == "begin-time":
                if dependency not in self._waiting:
                    heapq.heappush(self._alarms, dependency.value)
                self._await(job, dependency)
            elif (target := self._active.get(int(dependency.value))) is None:
                # One that the store has deleted was met, or this job would have ended with it.
                outcome = outcomes.get(int(dependency.value))
                verdicts.append(_judged([job], dependency, outcome))
            elif dependency.scheme == "afterstart" and target.has_started:
                verdicts.append(Verdict([job], dependency))
            else:
                self._await(job, dependency)
        return verdicts

    def job_starts(self, job: Job) -> list[Verdict]:
        if not self._waiting:
            return []
        dependency = Dependency("afterstart", job.id)
        return [Verdict(jobs, dependency) for jobs in self._waiting.pop(dependency, {}).values()]

    def job_ends(self, job: Job) -> list[Verdict]:
        self.drop(job)
        verdicts = []
        for scheme in _SCHEMES if self._waiting else ():
            if waiting := self._waiting.pop(dependency := Dependency(scheme, job.id), None):
                outcome = outcome_of(job)
                verdicts += [_judged(jobs, dependency, outcome) for jobs in waiting.values()]
        if (oldest := self.namesakes.remove(job)) is not None:
            verdicts.append(Verdict([self._active[oldest]], SINGLETON))
        return verdicts

    def due(self, now: float) -> Iterator[Verdict]:
        """Yield the verdicts of the times that have come. Those not asked for stay due."""
        while self.next_alarm <= now:
            dependency = Dependency("begin-time", self._alarms[0])
            _, jobs = self._waiting[dependency].popitem()
            if not self._waiting[dependency]:
                del self._waiting[dependency]
                heapq.heappop(self._alarms)
            yield Verdict(jobs, dependency)

    def is_open(self, job: Job, dependency: Dependency) -> bool:
        return dependency in self.unmet.get(job.id, ())

    def is_verdict_due(self, job: Job) -> bool:
        """Return whether the first of a job's open dependencies has been decided already."""
        first = next(iter(self.unmet[job.id]))
        return first != SINGLETON and first not in self._waiting

    def close(self, job: Job, dependency: Dependency) -> bool:
        """Remove the dependency, and return whether it was the job's last."""
        unmet = self.unmet[job.id]
        del unmet[dependency]
        if not unmet:
            self.drop(job)
        return not unmet

    def drop(self, job: Job) -> None:
        self.unmet.pop(job.id, None)

    def oldest_namesake(self, job: Job) -> int:
        """Return the oldest active job of that job's name, or its own id if there is none."""
        return self.namesakes.oldest(job)

    def _await(self, job: Job, dependency: Dependency) -> None:
        self._waiting.setdefault(dependency, {}).setdefault(job.attributes.parent, []).append(job)


def jobs_among(dependencies: Iterable[Dependency]) -> Iterator[int]:
    return (int(value) for scheme, value in dependencies if scheme in JOB_SCHEMES)


def outcome_of(job: Job) -> Outcome:
    return Outcome(job.result or Result.CANCELED, job.has_started, job.reason)


def _judged(jobs: Sequence[Job], dependency: Dependency, outcome: Outcome | None) -> Verdict:
    if outcome is None:
        return Verdict(jobs, dependency)
    scheme, reason = dependency.scheme, outcome.reason
    if outcome.leaves_open(scheme):
        return Verdict(jobs, dependency, holds=True)
    is_met = {
        "afterok": outcome.result is Result.COMPLETED,
        "afternotok": outcome.result is not Result.COMPLETED,
        "afterany": True,
        "afterstart": outcome.has_started,
        "afterexcept": reason is not None and reason["code"] not in _NO_EXCEPTION,
    }[scheme]
    if is_met:
        return Verdict(jobs, dependency)
    target = jobid.encode(int(dependency.value))
    origin = reason["origin"] if reason and reason["code"] == "dependency" else target
    ending = ENDINGS[outcome.result]
    if origin != target:
        ending = f"never ran, because of {origin}"
    elif scheme == "afterstart":
        ending += " before it started"
    elif scheme == "afterexcept":
        ending += " without an exception"
    note = f"it depends on {target} ({scheme}), which {ending}"
    failure: Reason = {"code": "dependency", "message": note, "scheme": scheme, "job": target}
    return Verdict(jobs, dependency, failure | {"origin": origin})


def resolve(
    submission: Submission, exists: Callable[[int], bool], owners: Container[int]
) -> dict[int, list[Dependency]]:
    """Return `Submission.dependencies`. `owners` are the jobs whose instances it goes into."""
    jobspecs, resolver = submission.jobspecs, _Resolver(submission.jobspecs, exists, owners)
    found: dict[int, list[Dependency]] = {}
    edges, latest = 0, []
    for index, jobspec in enumerate(jobspecs):
        if not jobspec.dependencies:
            continue
        if not index or jobspec is not jobspecs[index - 1]:
            latest = found[index] = list(dict.fromkeys(resolver.of(index)))
        if (edges := edges + len(latest)) > MOST_EDGES:
            limit = f"the jobs of one submission may have {MOST_EDGES:,} dependencies in all"
            raise JobFaultError(index, _POINTER, limit)
        if submission.together and any(d.value < 0 or d == SINGLETON for d in latest):
            message = "the jobs of a group start together, so none can wait for another"
            raise JobFaultError(index, _POINTER, message)
    if any(dependency.value < 0 for listed in found.values() for dependency in listed):
        _refuse_cycles(jobspecs, found)
    return found


class _Resolver:
    def __init__(
        self, jobspecs: Sequence[Jobspec], exists: Callable[[int], bool], owners: Container[int]
    ) -> None:
        self._jobspecs, self._exists, self._owners = jobspecs, exists, owners

    def of(self, index: int) -> Iterator[Dependency]:
        for number, (scheme, value) in enumerate(self._jobspecs[index].dependencies):
            pointer = f"{_POINTER}/{number}/value"
            if scheme == "singleton":
                yield SINGLETON
            elif scheme == "begin-time":
                yield Dependency(scheme, float(value))
            elif value.startswith(IN_SAME_CALL):
                if not (positions := self._positions(value[1:])):
                    message = f"no job of this submission is {quote(value)}: #0 is its first"
                    raise JobFaultError(index, pointer, message)
                yield from (Dependency(scheme, -1 - position) for position in positions)
            elif (job := jobid.decode(value)) in self._owners and scheme != "afterstart":
                message = (
                    f"this job would be inside the instance of {jobid.encode(job)}, and so be "
                    "canceled when that ends; submit it from outside"
                )
                raise JobFaultError(index, pointer, message)
            elif self._exists(job):
                yield Dependency(scheme, job)
            else:
                raise JobFaultError(index, pointer, f"there is no job {quote(value)}")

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


def _refuse_cycles(jobspecs: Sequence[Jobspec], found: dict[int, list[Dependency]]) -> None:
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
