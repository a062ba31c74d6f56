"""What the daemon counts and times as it works, for whoever asks later.

These are on the path of every job, so they are plain numbers: no lock, and no lookup by label.
"""

from bisect import bisect_left
from collections.abc import Sequence

from skerry.scheduler.model.job import Job, Result

_WORK_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0)
_WAIT_SECONDS = (0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 14400.0, 86400.0, 604800.0)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # up to each bound, and then beyond the last
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Counters:
    """Since the daemon started."""

    def __init__(self) -> None:
        self.submitted = 0
        self.started = 0
        self.requeued = 0
        self.ended: dict[Result | None, int] = dict.fromkeys(Result, 0)
        self.failed_commits = 0
        self.waits = Histogram(_WAIT_SECONDS)
        self.passes = Histogram(_WORK_SECONDS)
        self.commits = Histogram(_WORK_SECONDS)

    def count_start(self, job: Job) -> None:
        self.started += 1
        if job.attempt == 1 and job.t_run is not None:
            self.waits.add(job.t_run - job.t_submit)
