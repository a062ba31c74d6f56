"""The jobs to replay, whatever their source, and an account of those that were left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Request
from skerry.scheduler.model.job import DEFAULT_URGENCY

# The recorded limits, none at all, or a multiple of each job's run time.
TimeLimits = Literal["recorded", "none"] | float

LATEST = 1e12  # seconds; beyond it, a float no longer counts milliseconds
_SHORTEST_LIMIT = 0.001  # for a job that took no time, since a limit of 0 is no limit


class TraceError(SkerryError, ValueError):
    """A trace cannot be read, or has no job to replay."""


class TracedJob(NamedTuple):
    """A job as its trace records it."""

    id: str
    name: str
    user: str
    submit: float
    run_time: float
    limit: float | None  # 0 is no limit; None is not recorded
    request: Request
    urgency: int = DEFAULT_URGENCY


class Skipped(NamedTuple):
    """A job that is left out."""

    id: str
    why: str  # one of a few clauses, by which these are counted
    detail: str | None = None


@dataclass(frozen=True)
class Trace:
    """The jobs of one source."""

    jobs: Sequence[TracedJob]  # in order of submission
    skipped: Sequence[Skipped]
    notes: tuple[str, ...] = ()  # what had to be assumed
    processors: int = 0  # of the machine where the jobs ran, if that is known

    @classmethod
    def of(cls, entries: Iterable[TracedJob | Skipped], most: int | None) -> "Trace":
        """Take entries in order of submission, and read none past the last job wanted."""
        jobs, skipped = [], []
        for entry in entries:
            if isinstance(entry, Skipped):
                skipped.append(entry)
                continue
            jobs.append(entry)
            if len(jobs) == most:
                break
        if not jobs:
            raise TraceError(f"there is no job to replay{explain_first(skipped)}")
        return cls(jobs, skipped)

    def noting(self, note: str) -> "Trace":
        return replace(self, notes=(*self.notes, note))

    def at_load(self, factor: float) -> "Trace":
        """Return the trace with its first job at 0, and the others `factor` times as fast."""
        first = self.jobs[0].submit
        jobs = [job._replace(submit=(job.submit - first) / factor) for job in self.jobs]
        return replace(self, jobs=jobs)

    def with_limits(self, limits: TimeLimits) -> "Trace":
        """Give every job a definite limit. As under the daemon, none runs past its own."""
        jobs = [_limited(job, limits) for job in self.jobs]
        trace, among = replace(self, jobs=jobs), f"of {len(jobs):,} jobs"
        if limits == "recorded" and (unknown := sum(job.limit is None for job in self.jobs)):
            trace = trace.noting(
                f"no time limit is recorded for {unknown:,} {among}, so their exact run time "
                "stands in, which flatters backfill; see --time-limits"
            )
        pairs = zip(self.jobs, jobs, strict=True)
        if cut := sum(after.run_time < before.run_time for before, after in pairs):
            trace = trace.noting(f"{cut:,} {among} ran past their time limit, and stop at it here")
        return trace


def explain_first(skipped: Sequence[Skipped]) -> str:
    """Return the end of a message which says that nothing is left."""
    if not skipped:
        return ""
    first = skipped[0]
    detail = f": {first.detail}" if first.detail else ""
    return f"; {len(skipped):,} skipped, first job {first.id}, which {first.why}{detail}"


def _limited(job: TracedJob, limits: TimeLimits) -> TracedJob:
    if limits == "none":
        limit = 0.0
    elif limits == "recorded":
        limit = max(job.run_time, _SHORTEST_LIMIT) if job.limit is None else job.limit
    else:
        limit = max(job.run_time * limits, _SHORTEST_LIMIT)
    return job._replace(limit=limit, run_time=min(job.run_time, limit or job.run_time))
