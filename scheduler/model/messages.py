"""What goes into the core (events) and what comes out (commands)."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.job import Failure, Job, Outcome, Result
from skerry.scheduler.model.parts import (
    Halt,
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartKey,
    PartNoted,
    PartStarted,
)
from skerry.scheduler.model.reason import Reason

LogEntry = dict[str, Any]  # one line of a job's event log (RFC 18)


class JobsSubmitted(NamedTuple):
    jobs: Sequence[Job]
    outcomes: Mapping[int, Outcome] = MappingProxyType({})  # of the ended jobs that they depend on


class JobCanceled(NamedTuple):
    job: int
    at: float
    uid: int
    user: str
    within: int | None = None  # the instance whose script, or one of whose jobs, asked for it


class FailuresReaped(NamedTuple):
    instance: int
    jobs: Sequence[int]
    acknowledges: bool = False


class ScriptEnded(NamedTuple):
    """That of a nested instance. Its part stays open until a `Dismiss`, a `Stop` or its limit."""

    part: PartKey
    at: float
    status: int


class JobChanged(NamedTuple):
    """Has no effect unless the job still waits."""

    job: int
    at: float
    uid: int
    urgency: int | None = None
    duration: float | None = None


class NodeDrained(NamedTuple):
    rank: int
    why: str


class NodeUndrained(NamedTuple):
    """Its drained GPUs too."""

    rank: int


class NodeWentDown(NamedTuple):
    """Nothing more starts there. What runs there may yet be heard from."""

    rank: int
    why: str
    at: float | None = None


class NodeCameUp(NamedTuple):
    rank: int


class NodeLost(NamedTuple):
    """What ran on a node that is down is given up."""

    rank: int
    at: float
    note: str


class InstanceEnding(NamedTuple):
    """The allocation that the daemon lives in is over."""

    at: float
    note: str


class Ceded(NamedTuple):
    """This, and no more, the node leaves to other nodes of its machine."""

    rank: int
    cpus: Sequence[int] = ()
    memory: int = 0
    why: str = ""


class GpuDrained(NamedTuple):
    rank: int
    gpu: str  # its UUID or PCI address, which outlast a rescan
    why: str


class GpuUseChanged(NamedTuple):
    """A program that is not ours has begun to use a GPU, or has stopped."""

    rank: int
    gpu: str
    why: str | None


class GpuUsageMeasured(NamedTuple):
    job: int
    utilisation: float | None
    peak_memory: int | None


class HardwareChanged(NamedTuple):
    cluster: Cluster  # in which nodes have joined, left or been discovered again


class ClockTicked(NamedTuple):
    """Ends a batch of events: deadlines that have passed fire, and one bounded pass runs."""

    at: float


class ClockStepped(NamedTuple):
    """Every time that the core holds moves by so many seconds, except a job's `begin-time`."""

    by: float


NodeEvent = NodeDrained | NodeUndrained | NodeWentDown | NodeCameUp
ClusterEvent = NodeEvent | Ceded | GpuDrained | GpuUseChanged | HardwareChanged
PartEvent = PartStarted | PartAtBarrier | PartNoted | PartFailed | PartEnded | ScriptEnded
JobEvent = JobsSubmitted | JobCanceled | JobChanged | FailuresReaped | GpuUsageMeasured
ClockEvent = ClockTicked | ClockStepped
Event = JobEvent | PartEvent | ClusterEvent | NodeLost | InstanceEnding | ClockEvent


class Record(NamedTuple):
    """Store the job as it now stands. The other commands of a batch wait for this."""

    job: Job
    entries: Sequence[LogEntry]


class RecordChange(NamedTuple):
    """Store the job's urgency and time limit."""

    job: Job


class RecordAttempt(NamedTuple):
    """An attempt after which the job was queued again."""

    job: int
    attempt: int
    t_run: float
    t_end: float
    status: int | None
    result: Result
    reason: Reason
    retried: int


class RecordFailure(NamedTuple):
    instance: int
    failure: Failure


class ForgetFailures(NamedTuple):
    instance: int


class RecordDrain(NamedTuple):
    node: str
    gpu: str  # empty for the whole node
    why: str


class RecordUndrain(NamedTuple):
    node: str


class Start(NamedTuple):
    job: Job


class Stop(NamedTuple):
    part: PartKey
    how: Halt


class Dismiss(NamedTuple):
    """Lets the part of a script that has ended go."""

    part: PartKey
    words: str  # for its output, if any


class Forget(NamedTuple):
    part: PartKey


Fact = Record | RecordChange | RecordAttempt | RecordDrain | RecordUndrain
FailureFact = RecordFailure | ForgetFailures
Command = Fact | FailureFact | Start | Stop | Dismiss | Forget
