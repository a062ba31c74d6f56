"""Times at which the core must look at running jobs."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import inf

from skerry.scheduler.model.job import Job, JobState

_Alarm = tuple[float, int, int, Job]  # the time, and the job's id and attempt


class Alarms:
    """A heap of alarms, each of which lapses once its job's attempt is no longer in RUN."""

    def __init__(self) -> None:
        self._heap: list[_Alarm] = []

    def set(self, job: Job, at: float) -> None:
        if len(self._heap) % 1024 == 0:  # It would keep every job of a long sweep.
            self._heap = sorted(filter(_is_live, self._heap))
        heappush(self._heap, (at, job.id, job.attempt, job))

    def next_due(self) -> float:
        while self._heap and not _is_live(self._heap[0]):
            heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def due(self, now: float) -> Iterator[tuple[float, Job]]:
        """Remove and yield the alarms that have rung, each as its time and its job."""
        while self.next_due() <= now:
            at, _, _, job = heappop(self._heap)
            yield at, job

    def shift(self, by: float) -> None:
        self._heap = sorted((at + by, id, attempt, job) for at, id, attempt, job in self._heap)


def _is_live(alarm: _Alarm) -> bool:
    _, _, attempt, job = alarm
    return job.state is JobState.RUN and job.attempt == attempt
