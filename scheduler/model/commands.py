"""Commands: what the core has decided. The daemon stores the facts, and only then acts.

They hold values, never a live job, so each means the same whenever it is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import Failure, JobSnapshot, Memo, Result
from skerry.scheduler.model.parts import Halt, Owner
from skerry.scheduler.model.reason import Reason


@dataclass(frozen=True, slots=True)
class Record:
    """Store a job as it stands at the end of a batch, and add to its event log."""

    job: JobSnapshot
    entries: Sequence[LogEntry]
    memo: Memo


@dataclass(frozen=True, slots=True)
class RecordAllocation:
    """Store what an attempt is granted, of the cluster of its own instance."""

    job: JobSnapshot
    allocation: Allocation
    cluster: Cluster


@dataclass(frozen=True, slots=True)
class RecordChange:
    """Store a job's new urgency and time limit."""

    job: int
    urgency: int
    duration: float


@dataclass(frozen=True, slots=True)
class RecordAttempt:
    """Store an attempt after which its job was queued again."""

    job: int
    attempt: int
    t_run: float
    t_end: float
    status: int | None
    result: Result
    reason: Reason
    retried: int


@dataclass(frozen=True, slots=True)
class RecordUse:
    """Store a user's recent use, in seconds of the whole cluster, as of some time."""

    user: str
    at: float
    used: float


@dataclass(frozen=True, slots=True)
class RecordFailure:
    """Store that a job of a nested instance did not complete."""

    instance: int
    failure: Failure


@dataclass(frozen=True, slots=True)
class ForgetFailures:
    """Delete the failures of an instance that has ended."""

    instance: int


@dataclass(frozen=True, slots=True)
class RecordDrain:
    """Store the drain of a node or of one of its GPUs."""

    node: str
    gpu: str  # empty for the whole node
    why: str


@dataclass(frozen=True, slots=True)
class RecordUndrain:
    """Delete the drains of a node and of its GPUs."""

    node: str


@dataclass(frozen=True, slots=True)
class Start:
    """Launch an attempt. The allocation is of the whole cluster, even for a nested job."""

    job: JobSnapshot
    allocation: Allocation
    cluster: Cluster
    owners: tuple[Owner, ...]  # of the instances that it is in or owns, outermost first
    # For the job and then each owner around it, from the inside out: the id of its jobspec, and
    # when it is stopped for want of time. The job's own limit is left out, as it starts later.
    stops: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Stop:
    """Signal a part, and kill it after its grace."""

    part: PartKey
    how: Halt


@dataclass(frozen=True, slots=True)
class Dismiss:
    """Let the part of a script that has ended go."""

    part: PartKey
    words: str  # for its output, if any


@dataclass(frozen=True, slots=True)
class Forget:
    """Tell a node that a part's end is on disk, and need not be repeated."""

    part: PartKey


FailureFact = RecordFailure | ForgetFailures
SimpleFact = RecordChange | RecordAttempt | RecordUse | FailureFact | RecordDrain | RecordUndrain
Fact = Record | RecordAllocation | SimpleFact
Action = Start | Stop | Dismiss | Forget
Command = Fact | Action
