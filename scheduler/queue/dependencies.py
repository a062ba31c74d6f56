"""Dependencies: what each job still waits for, and what becomes of it when others end."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.workflow import JOB_SCHEMES
from skerry.scheduler.model.job import AFTER_ARRAY, Dependency, Job, Outcome, Result
from skerry.scheduler.model.reason import Reason, ReasonCode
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


class Verdict(NamedTuple):
    """What has become of one dependency, for some jobs of one instance that have had it."""

    jobs: list[Job]
    dependency: Dependency
    failure: Reason | None = None  # None: it is met
    holds: bool = False  # Nobody knows whether it is, so a person must release the jobs.


class Dependencies:
    """The open dependencies. Each stays open until whoever gets its verdict calls `close`."""

    def __init__(self, active: Mapping[int, Job]) -> None:
        self._active = active
        self.unmet: dict[int, dict[Dependency, None]] = {}
        self._waiting: dict[Dependency, dict[int, dict[int, Job]]] = {}  # by instance, and by id
        self._alarms: list[float] = []  # a heap of the times that are or were among those
        # Those that wait for a whole array, each by the last of its jobs that is still active.
        self._after_array: dict[int, Job] = {}
        self.namesakes = Namesakes(active)

    @property
    def next_alarm(self) -> float:
        return self._alarms[0] if self._alarms else inf

    def open(self, job: Job) -> Sequence[Dependency]:
        """Take an active job's dependencies, and return them. Each must then be looked up."""
        self.unmet[job.id] = unmet = dict.fromkeys(job.dependencies)
        job.dependencies = ()
        return list(unmet)

    def look_up(
        self, job: Job, dependency: Dependency, outcomes: Mapping[int, Outcome]
    ) -> Verdict | None:
        """Return the verdict if it is decided already, or else have the job wait for that."""
        if dependency.scheme == "singleton":
            return Verdict([job], dependency) if self.namesakes.watch(job) == job.id else None
        if dependency.scheme == AFTER_ARRAY:
            return self._watch_array(job, job.id)
        if dependency.scheme == "begin-time":
            if dependency not in self._waiting:
                heapq.heappush(self._alarms, dependency.value)
        elif (target := self._active.get(int(dependency.value))) is None:
            return _judged([job], dependency, outcomes.get(int(dependency.value)))
        elif dependency.scheme == "afterstart" and target.has_started:
            return Verdict([job], dependency)
        by_instance = self._waiting.setdefault(dependency, {})
        by_instance.setdefault(job.attributes.parent, {})[job.id] = job
        return None

    def stop_waiting(self, job: Job, dependency: Dependency) -> None:
        """Let go of a job that has ended, since the verdict may be months away."""
        by_instance, parent = self._waiting.get(dependency, {}), job.attributes.parent
        if by_instance.get(parent, {}).pop(job.id, None) and not by_instance[parent]:
            del by_instance[parent]
            if not by_instance:
                del self._waiting[dependency]

    def job_starts(self, job: Job) -> list[Verdict]:
        if not self._waiting:
            return []
        dependency = Dependency("afterstart", job.id)
        return [Verdict(jobs, dependency) for jobs in self._pop_waiting(dependency)]

    def job_ends(self, job: Job) -> list[Verdict]:
        self.drop(job)
        verdicts = []
        for scheme in _SCHEMES if self._waiting else ():
            if (dependency := Dependency(scheme, job.id)) in self._waiting:
                outcome, waiting = outcome_of(job), self._pop_waiting(dependency)
                verdicts += [_judged(jobs, dependency, outcome) for jobs in waiting]
        last = self._after_array.pop(job.id, None) if self._after_array else None
        if last and (verdict := self._watch_array(last, job.id)):
            verdicts.append(verdict)
        if (oldest := self.namesakes.remove(job)) is not None:
            verdicts.append(Verdict([self._active[oldest]], SINGLETON))
        return verdicts

    def some_awaiting(self, job: Job, most: int) -> list[Job] | None:
        """Return the jobs of its instance that wait for it; None if there may be over `most`."""
        found = [self._after_array[job.id]] if job.id in self._after_array else []
        for scheme in _SCHEMES:
            if waiting := self._waiting.get(Dependency(scheme, job.id)):
                found += islice(waiting.get(job.attributes.parent, {}).values(), most + 1)
        return None if len(found) > most or self.namesakes.is_watched(job) else found

    def due(self, now: float) -> Iterator[Verdict]:
        """Yield the verdicts of the times that have come. Those not asked for stay due."""
        while self.next_alarm <= now:
            dependency = Dependency("begin-time", self._alarms[0])
            by_instance = self._waiting.get(dependency)
            jobs = list(by_instance.popitem()[1].values()) if by_instance else []
            if not by_instance:
                self._waiting.pop(dependency, None)
                heapq.heappop(self._alarms)
            yield Verdict(jobs, dependency)

    def is_open(self, job: Job, dependency: Dependency) -> bool:
        return dependency in self.unmet.get(job.id, ())

    def is_verdict_due(self, job: Job) -> bool:
        """Return whether the first of a job's open dependencies has been decided already."""
        first = next(iter(self.unmet[job.id]))
        return first.scheme not in ("singleton", AFTER_ARRAY) and first not in self._waiting

    def close(self, job: Job, dependency: Dependency) -> bool:
        """Remove the dependency, and return whether it was the job's last."""
        unmet = self.unmet[job.id]
        del unmet[dependency]
        if not unmet:
            self.drop(job)
        return not unmet

    def drop(self, job: Job) -> None:
        self.unmet.pop(job.id, None)

    def _watch_array(self, job: Job, below: int) -> Verdict | None:
        """Have a job wait for its array's last active job below that id, or return the verdict."""
        first = job.attributes.on_end_of
        if last := next(filter(self._active.__contains__, range(below - 1, first - 1, -1)), None):
            self._after_array[last] = job
            return None
        return Verdict([job], Dependency(AFTER_ARRAY, first))

    def _pop_waiting(self, dependency: Dependency) -> list[list[Job]]:
        return [list(jobs.values()) for jobs in self._waiting.pop(dependency, {}).values()]


def jobs_among(dependencies: Iterable[Dependency]) -> Iterator[int]:
    return (int(value) for scheme, value in dependencies if scheme in JOB_SCHEMES)


def outcome_of(job: Job) -> Outcome:
    return Outcome(job.result or Result.CANCELED, job.has_started, job.reason)


def _judged(jobs: list[Job], dependency: Dependency, outcome: Outcome | None) -> Verdict:
    """Judge a dependency on a job that has ended. With no outcome, that has been deleted."""
    scheme = dependency.scheme
    if scheme == "afterany":
        return Verdict(jobs, dependency)
    if outcome is None:  # Retention can come between a large submission's check and its commit.
        return _failed(jobs, dependency, "has been deleted, with its result")
    if outcome.leaves_open(scheme):
        return Verdict(jobs, dependency, holds=True)
    reason = outcome.reason
    is_met = {
        "afterok": outcome.result is Result.COMPLETED,
        "afternotok": outcome.result is not Result.COMPLETED,
        "afterstart": outcome.has_started,
        "afterexcept": reason is not None and reason["code"] not in _NO_EXCEPTION,
    }[scheme]
    if is_met:
        return Verdict(jobs, dependency)
    if reason and reason["code"] == "dependency":
        origin = reason["origin"]
        return _failed(jobs, dependency, f"never ran, because of {origin}", origin)
    ending = ENDINGS[outcome.result]
    if scheme == "afterstart":
        ending += " before it started"
    elif scheme == "afterexcept":
        ending += " without an exception"
    return _failed(jobs, dependency, ending)


def _failed(jobs: list[Job], dependency: Dependency, ending: str, origin: str = "") -> Verdict:
    scheme, target = dependency.scheme, jobid.encode(int(dependency.value))
    note = f"it depends on {target} ({scheme}), which {ending}"
    failure: Reason = {"code": "dependency", "message": note, "scheme": scheme, "job": target}
    return Verdict(jobs, dependency, failure | {"origin": origin or target})
