"""Commands: what the core has decided. The daemon stores the facts, and only then acts.

They hold values, never a live job, so each means the same whenever it is read. They are
Structs, which are made ten times as fast as frozen dataclasses. Being in no cycle, those that
every job has are kept from the garbage collector.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import Failure, JobSnapshot, Memo, Result
from skerry.scheduler.model.parts import Halt, Owner
from skerry.scheduler.model.reason import Reason


class Record(Struct, frozen=True, gc=False):
    """Store a job as it stands at the end of a batch, and add to its event log."""

    job: JobSnapshot
    entries: Sequence[LogEntry]
    memo: Memo


class RecordAllocation(Struct, frozen=True, gc=False):
    """Store what an attempt is granted, of the cluster of its own instance."""

    job: JobSnapshot
    allocation: Allocation
    cluster: Cluster


class RecordChange(Struct, frozen=True):
    """Store a job's new urgency and time limit."""

    job: int
    urgency: int
    duration: float


class RecordAttempt(Struct, frozen=True):
    """Store an attempt after which its job was queued again."""

    job: int
    attempt: int
    t_run: float
    t_end: float
    status: int | None
    result: Result
    reason: Reason
    retried: int


class RecordPorts(Struct, frozen=True):
    """Store the TCP ports of a job's present attempt."""

    job: int
    node: str
    ports: Mapping[str, int]


class RecordUse(Struct, frozen=True):
    """Store a user's recent use, in seconds of the whole cluster, as of some time."""

    user: str
    at: float
    used: float


class RecordFailure(Struct, frozen=True):
    """Store that a job of a nested instance did not complete."""

    instance: int
    failure: Failure


class ForgetFailures(Struct, frozen=True):
    """Delete the failures of an instance that has ended."""

    instance: int


class RecordDrain(Struct, frozen=True):
    """Store the drain of a node or of one of its GPUs."""

    node: str
    gpu: str  # empty for the whole node
    why: str


class RecordUndrain(Struct, frozen=True):
    """Delete the drains of a node and of its GPUs."""

    node: str


class Start(Struct, frozen=True, gc=False):
    """Launch an attempt. The allocation is of the whole cluster, even for a nested job."""

    job: JobSnapshot
    allocation: Allocation
    cluster: Cluster
    owners: tuple[Owner, ...]  # of the instances that it is in or owns, outermost first
    # For the job and then each owner around it, from the inside out: the id of its jobspec, and
    # when it is stopped for want of time. The job's own limit is left out, as it starts later.
    stops: tuple[tuple[int, float], ...]


class Retime(Struct, frozen=True):
    """Give a running attempt's parts the time limit that it now has."""

    start: Start


class HandOver(Struct, frozen=True):
    """Send a successor to the node of the part that it is to follow."""

    start: Start  # as if it were allocated now
    after: PartKey


class Recall(Struct, frozen=True):
    """Ask for a successor back. That does no harm before the commit, or twice."""

    part: PartKey


class NoteStart(Struct, frozen=True):
    """Count an attempt that needs no launch: a successor's, or one that runs no task."""

    job: JobSnapshot
    cluster: Cluster


class Stop(Struct, frozen=True):
    """Signal a part, and kill it after its grace."""

    part: PartKey
    how: Halt


class Dismiss(Struct, frozen=True):
    """Let the part of a script that has ended go."""

    part: PartKey
    words: str  # for its output, if any


class Forget(Struct, frozen=True):
    """Tell a node that a part's end is on disk, and need not be repeated."""

    part: PartKey


FailureFact = RecordFailure | ForgetFailures
JobFact = RecordChange | RecordAttempt | RecordPorts
SimpleFact = JobFact | RecordUse | FailureFact | RecordDrain | RecordUndrain
Fact = Record | RecordAllocation | SimpleFact
SuccessorAction = HandOver | Recall | NoteStart
Action = Start | Retime | Stop | Dismiss | Forget | SuccessorAction
Command = Fact | Action
