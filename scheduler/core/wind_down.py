"""When jobs are stopped, so that they are gone before the allocation around the daemon ends."""

import heapq
from collections.abc import Iterator
from math import inf

from skerry.scheduler.model.job import USUAL_GRACE, Job, JobState

_USUAL_LEAD = 15.0  # the usual grace, and room for clocks that differ


class WindDown:
    """All jobs stop shortly before `ends_at`, and one with a long grace that much sooner."""

    def __init__(self, ends_at: float, length: float) -> None:
        self.ends_at = ends_at
        self._length = length
        self._early: list[tuple[float, int, int, Job]] = []  # a heap: -grace, id, attempt

    def stops_at(self, grace: float | None = None) -> float:
        lead = min(_USUAL_LEAD, self._length / 5) + max((grace or 0) - USUAL_GRACE, 0)
        return self.ends_at - min(lead, self._length / 2)

    def note_start(self, job: Job, now: float) -> None:
        """One that starts too late for its grace runs for as long as any other."""
        if (grace := job.attributes.grace) and now < self.stops_at(grace) < self.stops_at():
            if len(self._early) % 1024 == 0:  # It would keep every job of a long sweep.
                self._early = sorted(entry for entry in self._early if _still_runs(entry))
            heapq.heappush(self._early, (-grace, job.id, job.attempt, job))

    @property
    def next_due(self) -> float:
        while self._early and not _still_runs(self._early[0]):
            heapq.heappop(self._early)
        return self.stops_at(-self._early[0][0]) if self._early else inf

    def due(self, now: float) -> Iterator[Job]:
        while self.next_due <= now:
            yield heapq.heappop(self._early)[-1]


def _still_runs(entry: tuple[float, int, int, Job]) -> bool:
    _, _, attempt, job = entry
    return job.state is JobState.RUN and job.attempt == attempt
