"""What goes into the core (events, each with its time) and what comes out (commands)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from skerry.scheduler.job import Job
from skerry.scheduler.node.interface import PartKey, Report

LogEntry = dict[str, Any]  # one line of a job's event log (RFC 18)


class JobsSubmitted(NamedTuple):
    jobs: Sequence[Job]


class JobCanceled(NamedTuple):
    job: int
    at: float
    uid: int
    user: str


class NodeDrained(NamedTuple):
    rank: int
    why: str


class NodeUndrained(NamedTuple):
    rank: int


class ClockTicked(NamedTuple):
    """Ends a batch of events: deadlines that have passed fire, and one bounded pass runs."""

    at: float


Event = JobsSubmitted | JobCanceled | NodeDrained | NodeUndrained | ClockTicked | Report


class Record(NamedTuple):
    """Store the job as it now stands. The other commands of a batch wait for this."""

    job: Job
    entries: Sequence[LogEntry]


class RecordDrain(NamedTuple):
    node: str
    why: str | None  # None: no longer drained


class Start(NamedTuple):
    job: Job


class Stop(NamedTuple):
    part: PartKey


class Forget(NamedTuple):
    part: PartKey


Command = Record | RecordDrain | Start | Stop | Forget
