"""Jobs that are entering an instance's queue over several turns, and when it may make a pass."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

from skerry.scheduler.core.agenda import Steps
from skerry.scheduler.model.job import Job, JobState

_LEAD = 1000  # more jobs than one pass starts, or than any policy reserves for
_COMPARED_A_STEP = 10  # which is about one of the agenda's units
_likeness = attrgetter("jobspec_id", "attributes", "request", "urgency", "duration")


class Intake:
    """Jobs of one instance, oldest first. It is among `intakes` until all have been taken."""

    def __init__(self, jobs: Sequence[Job], intakes: list["Intake"]) -> None:
        self._jobs, self._intakes = jobs, intakes
        self._taken, self._are_copies = 0, len(jobs) > _LEAD
        intakes.append(self)

    @property
    def is_far_ahead(self) -> bool:
        """Whether so many copies of the jobs still to come wait that a pass cannot miss those."""
        if not self._are_copies or self._taken < _LEAD:
            return False
        return self._jobs[self._taken - _LEAD].state in (JobState.SCHED, JobState.DEPEND)

    def steps(self, take: Callable[[Job], None]) -> Steps:
        jobs, compared = self._jobs, 0
        while self._are_copies and compared < len(jobs):
            some = jobs[compared : compared + _COMPARED_A_STEP + 1]
            self._are_copies = len(list(groupby(some, _likeness))) == 1
            compared += _COMPARED_A_STEP
            yield
        for job in jobs:
            take(job)
            self._taken += 1
            if self._taken == len(jobs):
                self._intakes.remove(self)
            yield
