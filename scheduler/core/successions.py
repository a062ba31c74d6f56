"""The books of run-ahead: which waiting jobs have been handed to a node, and behind whom.

`run_ahead.py` has the rules, and makes every change but those that are put off here.
"""

from dataclasses import dataclass, field

from skerry.scheduler.model.events import JobChanged, PartEnded, PartEvent, PartKey
from skerry.scheduler.model.job import Handover, Job
from skerry.scheduler.model.reason import Reason


@dataclass(slots=True, eq=False)
class Succession:
    """A grant on one node: the job that holds it, and those that are to have it in turn."""

    holder: Job
    rank: int  # the top's
    t_heard: float  # when it last changed hands
    successors: dict[int, "Successor"] = field(default_factory=dict)  # in turn
    # The holder's, kept back until the next has begun or none will: else the grant would be free.
    end: PartEnded | None = None
    rival: Job | None = None  # the first in turn of the jobs that depend on these
    is_recalled: bool = False
    is_overdue: bool = False  # Its node has not answered the recall in time.

    @property
    def last(self) -> Job:
        return next(reversed(self.successors.values())).job if self.successors else self.holder

    def handovers(self) -> tuple[Handover, ...]:
        return tuple([Handover(id, each.stop) for id, each in self.successors.items()])


@dataclass(slots=True, eq=False)
class Successor:
    """A job that waits on a node. It is in SCHED, but not in its instance's queue."""

    job: Job
    part: PartKey  # that it will have
    succession: Succession
    is_late: bool = False  # in its succession, which runs short once this one begins
    reports: tuple[PartEvent, ...] = ()  # kept until it holds the grant
    # What has been put off until it is known whether it has begun:
    stop: tuple[Reason, int | None] | None = None  # with who asked for it
    t_stop: float = 0.0
    changes: tuple[JobChanged, ...] = ()


class Successions:
    """All instances' successions."""

    def __init__(self) -> None:
        self.of: dict[int, Succession] = {}  # by holder
        self.successors: dict[int, Successor] = {}
        self.disturbed: list[Succession] = []  # those that are to be recalled
        self.has_new_rivals = False  # A job with dependencies has arrived or changed.

    def put_off_stop(self, job: Job, at: float, reason: Reason, uid: int | None) -> Job:
        """Keep the first reason for stopping a successor. Return the job whose memo has that."""
        successor = self.successors[job.id]
        if successor.stop is None:
            successor.stop, successor.t_stop = (reason, uid), at
        self.disturbed.append(successor.succession)
        return successor.succession.holder

    def put_off_change(self, job: Job, change: JobChanged) -> None:
        """Keep a change to a successor, unless nobody waits for its node's answer any more."""
        successor = self.successors[job.id]
        if not successor.succession.is_overdue:
            successor.changes += (change,)
            self.disturbed.append(successor.succession)
