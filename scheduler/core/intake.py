"""Jobs that enter an instance's queue over several turns, and which others may start meanwhile.

A pass stops at the first job that one of them might go before, so none of them is passed.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from skerry.scheduler.core.agenda import Steps
from skerry.scheduler.model.job import MAX_URGENCY, Job, JobState
from skerry.scheduler.queue.pending import lane_of
from skerry.scheduler.queue.segment import Lane

_LEAD = 1000  # more jobs than one pass starts, or than any policy reserves for
_SURVEYED_A_STEP = 10  # which is about one of the agenda's units
_ANY_LANE: Lane = MAX_URGENCY + 1, ""  # It stands for jobs that have not been surveyed yet.
_WAITING = JobState.SCHED, JobState.DEPEND
_likeness = attrgetter("jobspec_id", "attributes", "request", "urgency", "duration")


class Intake:
    """Jobs of one instance, oldest first. It is among `intakes` until all have been taken."""

    def __init__(self, jobs: Sequence[Job], intakes: list["Intake"]) -> None:
        self._jobs, self._intakes = jobs, intakes
        self._taken, self._are_copies = 0, False
        self._lanes = {_ANY_LANE} if len(jobs) > _LEAD else set(map(lane_of, jobs))
        intakes.append(self)

    def to_come(self) -> dict[Lane, int]:
        """Return the lanes in which a pass could miss a job, each with the least id it may have."""
        # Nothing is missed behind so many copies that wait.
        is_far_ahead = self._are_copies and self._taken >= _LEAD
        if is_far_ahead and self._jobs[self._taken - _LEAD].state in _WAITING:
            return {}
        return dict.fromkeys(self._lanes, self._jobs[self._taken].id)

    def steps(self, take: Callable[..., None], at_once: int) -> Steps:
        """Call `take` with so many jobs a step."""
        if _ANY_LANE in self._lanes:
            yield from self._survey()
        while some := self._jobs[self._taken : self._taken + at_once]:
            take(*some)
            self._taken += len(some)
            if self._taken == len(self._jobs):
                self._intakes.remove(self)
            yield

    def _survey(self) -> Steps:
        lanes, are_copies = set[Lane](), True
        for start in range(0, len(self._jobs), _SURVEYED_A_STEP):
            some = self._jobs[start : start + _SURVEYED_A_STEP + 1]
            are_copies = are_copies and len(list(groupby(some, _likeness))) == 1
            lanes.update(map(lane_of, some[:1] if are_copies else some))
            yield
        self._lanes, self._are_copies = lanes, are_copies


def to_come(intakes: Iterable[Intake]) -> dict[Lane, int]:
    """Return what `Intake.to_come` does, for all of them together."""
    found: dict[Lane, int] = {}
    for intake in intakes:
        for lane, id in intake.to_come().items():
            found[lane] = min(id, found.get(lane, id))
    return found
