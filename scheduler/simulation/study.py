"""Several policies side by side: waits, slowdown and utilisation, in all and over time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil, fsum
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.simulation.replay import Run, Schedule
from skerry.scheduler.simulation.trace import Skipped, TimeLimits, Trace

Curve = Literal["cores", "gpus", "waiting"]

# Shorter jobs count as this many seconds, or a few instant ones would decide the mean slowdown.
SLOWDOWN_BOUND = 10.0


class Capacity(NamedTuple):
    """What a cluster has in all."""

    nodes: int
    cores: int
    gpus: int


def summary(schedule: Schedule, capacity: Capacity) -> dict[str, Any]:
    runs = schedule.runs
    makespan = max(run.end for run in runs) - runs[0].job.submit
    waits = sorted(run.wait for run in runs)
    times = ((run.wait, run.job.run_time) for run in runs)
    slowdowns = [max(1.0, (wait + ran) / max(ran, SLOWDOWN_BOUND)) for wait, ran in times]

    def utilisation(kind: Literal["cores", "gpus"]) -> float | None:
        offered = getattr(capacity, kind) * makespan
        used = fsum(getattr(run, kind) * run.job.run_time for run in runs)
        return used / offered if offered else None

    return {
        "queue_policy": schedule.queue_policy,
        "match_policy": schedule.match_policy,
        "jobs": len(runs),
        "skipped": tally(schedule.skipped),
        "utilisation": {"cores": utilisation("cores"), "gpus": utilisation("gpus")},
        "wait": {
            "mean": fmean(waits),
            "median": median(waits),
            "p95": waits[ceil(len(waits) * 95 / 100) - 1],
            "max": waits[-1],
        },
        "bounded_slowdown": {"mean": fmean(slowdowns), "max": max(slowdowns)},
        "makespan": makespan,
    }


def tally(skipped: Iterable[Skipped]) -> list[dict[str, Any]]:
    """Return for each reason how many jobs and which was the first."""
    by_reason: dict[str, dict[str, Any]] = {}
    for id, why, detail in skipped:
        by_reason.setdefault(why, {"why": why, "jobs": 0, "first": id, "detail": detail})
        by_reason[why]["jobs"] += 1
    return list(by_reason.values())


@dataclass(frozen=True)
class Study:
    """One trace on one cluster, under several policies."""

    source: str  # of the trace
    trace: Trace
    load: float
    time_limits: TimeLimits
    origin: str  # of the cluster
    cluster: Cluster
    schedules: Sequence[Schedule]

    @cached_property
    def capacity(self) -> Capacity:
        machines = [node.inventory for node in self.cluster.nodes]
        cores = sum(len(machine.cores) for machine in machines)
        return Capacity(len(machines), cores, sum(len(machine.gpus) for machine in machines))

    @cached_property
    def horizon(self) -> float:
        """The length of a time axis that holds every schedule."""
        return max(run.end for schedule in self.schedules for run in schedule.runs) or 1.0

    @cached_property
    def summaries(self) -> list[dict[str, Any]]:
        return [summary(schedule, self.capacity) for schedule in self.schedules]

    @cached_property
    def uses_gpus(self) -> bool:
        return any(run.gpus for schedule in self.schedules for run in schedule.runs)

    def curve(self, schedule: Schedule, kind: Curve, steps: int) -> list[float]:
        """Return the mean number in use, or waiting, in each of so many steps to the horizon."""
        # A change counts fully from the next step on, and in its own for what follows it.
        changes = [0.0] * (steps + 2)
        for run in schedule.runs:
            amount = 1 if kind == "waiting" else getattr(run, kind)
            span = (run.job.submit, run.start) if kind == "waiting" else (run.start, run.end)
            for time, change in zip(span, (amount, -amount), strict=True):
                step, before = divmod(time / self.horizon * steps, 1)
                changes[int(step)] += change * (1 - before)
                changes[int(step) + 1] += change * before
        return [max(0.0, round(mean, 6)) for mean in accumulate(changes[:steps])]

    def to_json(self, *, per_job: bool) -> dict[str, Any]:
        return {
            "trace": {
                "source": self.source,
                "jobs": len(self.trace.jobs),
                "skipped": tally(self.trace.skipped),
                "load": self.load,
                "time_limits": self.time_limits,
                "notes": self.trace.notes,
            },
            "cluster": {"source": self.origin, **self.capacity._asdict()},
            "results": [
                summary | ({"schedule": list(map(_row, schedule.runs))} if per_job else {})
                for schedule, summary in zip(self.schedules, self.summaries, strict=True)
            ],
        }


def _row(run: Run) -> dict[str, Any]:
    job = run.job
    return {
        "id": job.id,
        "name": job.name,
        "user": job.user,
        "submit": job.submit,
        "start": run.start,
        "end": run.end,
        "cores": run.cores,
        "gpus": run.gpus,
    }
