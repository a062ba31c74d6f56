"""One trace on one cluster under several policies, and that as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.simulation import measures
from skerry.scheduler.simulation.replay import Run, Schedule
from skerry.scheduler.simulation.trace import TimeLimits, Trace


@dataclass(frozen=True)
class Study:
    source: str  # of the trace
    trace: Trace
    load: float
    time_limits: TimeLimits
    origin: str  # of the cluster
    cluster: Cluster
    schedules: Sequence[Schedule]

    @cached_property
    def capacity(self) -> measures.Capacity:
        return measures.Capacity.of(self.cluster)

    @cached_property
    def horizon(self) -> float:
        return measures.horizon(self.schedules)

    @cached_property
    def summaries(self) -> list[dict[str, Any]]:
        return [measures.summary(schedule, self.capacity) for schedule in self.schedules]

    @cached_property
    def uses_gpus(self) -> bool:
        return any(run.gpus for schedule in self.schedules for run in schedule.runs)

    def curve(self, schedule: Schedule, kind: measures.Curve, steps: int) -> list[float]:
        return measures.curve(schedule.runs, kind, self.horizon, steps)

    def to_json(self, *, per_job: bool) -> dict[str, Any]:
        return {
            "trace": {
                "source": self.source,
                "jobs": len(self.trace.jobs),
                "skipped": measures.tally(self.trace.skipped),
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
