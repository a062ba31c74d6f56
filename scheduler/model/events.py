"""Events: what has happened, as the core is told of it. `commands.py` has what comes out."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.job import Job, JobSnapshot, Outcome

# fmt: off
FailureType = Literal[
    "timeout", "wait-timeout", "exec", "exit-timeout", "exit-on-error", "oom", "gpu-oom", "mpi",
    "mpi-abort", "lost", "node-lost", "node-unfit", "abandoned",
]
# fmt: on


class PartKey(NamedTuple):
    """Names a part: one job's attempt on one node."""

    job: int
    attempt: int
    rank: int


def open_parts(job: Job | JobSnapshot) -> list[PartKey]:
    """Return the parts of the job's present attempt that have not ended."""
    return [PartKey(job.id, job.attempt, rank) for rank in sorted(job.open_ranks or ())]


class Usage(NamedTuple):
    """What a part's processes have used."""

    cpu_seconds: float
    peak_memory: int  # bytes


class JobsSubmitted(Struct, frozen=True):
    """New jobs have arrived, oldest first."""

    jobs: Sequence[Job]
    outcomes: Mapping[int, Outcome] = field(default_factory=dict)  # of ended jobs they depend on


class JobCanceled(Struct, frozen=True):
    """A user has canceled a job."""

    job: int
    at: float
    uid: int
    user: str
    within: int | None = None  # the instance whose script, or one of whose jobs, asked for it
    message: str | None = None


class FailuresReaped(Struct, frozen=True):
    """A wait has told an instance's script of these jobs' failures."""

    instance: int
    jobs: Sequence[int]
    acknowledges: bool = False


class ScriptEnded(Struct, frozen=True):
    """A nested instance's script has ended. Its part awaits a `Dismiss`, a `Stop` or its limit."""

    part: PartKey
    at: float
    status: int


class PartBegan(Struct, frozen=True):
    """A successor has taken its grant. Any other report about it says as much."""

    part: PartKey
    at: float


class PartReturned(Struct, frozen=True):
    """A successor has not begun, and never will. Its node has forgotten it, and says so once."""

    part: PartKey


class PartStarted(Struct, frozen=True):
    """A part's tasks have started."""

    part: PartKey
    at: float
    ports: Mapping[str, int] | None = None  # the job's, if this node has picked them


class PartFailed(Struct, frozen=True):
    """A part has had a fatal exception, and is being stopped. The job's other parts are not."""

    part: PartKey
    at: float
    type: FailureType
    note: str  # one clause for the job's reason
    bad_cpus: tuple[int, ...] = ()  # granted CPUs that turned out to be unusable


class PartExited(Struct, frozen=True):
    """The part's last process is gone, but its end waits for the files that it keeps."""

    part: PartKey


class PartEnded(Struct, frozen=True):
    """The part's last process is gone, and its output is complete."""

    part: PartKey
    at: float
    status: int | None  # the greatest wait status of its tasks; None if unknown or none ran
    notes: tuple[str, ...] = ()  # warnings for the job
    usage: Usage | None = None
    spooled: Sequence[int] = (0, 0, 0)  # bytes of stdout, stderr and files that are to be sent on


class PartAtBarrier(Struct, frozen=True):
    """All of the part's tasks wait at a PMI barrier, until `pass_barrier`.

    The end of an instance's script is a barrier too, of no parties. It puts its wait "status", and
    is given "words" for its output. So is the exchange of a job's ports, in rounds below 0.
    """

    part: PartKey
    number: int  # its round: a barrier takes two
    pairs: dict[str, str]  # what its tasks have put since the last one
    parties: int  # the job's nodes that have tasks

    @property
    def is_scripts_end(self) -> bool:
        return not self.parties


class PartNoted(Struct, frozen=True):
    """A warning for the job that should not wait for its end."""

    part: PartKey
    note: str
    is_loss: bool = False  # of output: the job runs on, but cannot complete


class JobChanged(Struct, frozen=True):
    """A user has changed a job. This has no effect unless the job still waits."""

    job: int
    at: float
    uid: int
    urgency: int | None = None
    duration: float | None = None
    key: str | None = None  # of the request, if a repeat of it must be known


class LimitChanged(Struct, frozen=True):
    """A user has given a job another time limit. This has no effect unless the job runs."""

    job: int
    at: float
    duration: float
    key: str | None = None  # as in `JobChanged`


class JobSignaled(Struct, frozen=True):
    """A user is about to signal a job's tasks. The core only logs that."""

    job: int
    at: float
    uid: int
    signal: int


UsersDeed = JobCanceled | JobChanged | LimitChanged | JobSignaled
MOST_AT_ONCE = 1000  # as the manual promises of a cancel


class ForEach(Struct, frozen=True):
    """A user has done the same to all these jobs, in this order. The event's own job is ignored.

    Up to `MOST_AT_ONCE` jobs are changed in one step, and so in one commit.
    """

    jobs: Sequence[int]
    event: UsersDeed


class NodeDrained(Struct, frozen=True):
    """A node is to start no more jobs."""

    rank: int
    why: str


class NodeUndrained(Struct, frozen=True):
    """A node's drain is lifted, and those of its GPUs."""

    rank: int


class NodeWentDown(Struct, frozen=True):
    """A node can start nothing more. What runs there may yet be heard from."""

    rank: int
    why: str
    at: float | None = None


class NodeCameUp(Struct, frozen=True):
    """A node that was down can start jobs again."""

    rank: int


class NodeLost(Struct, frozen=True):
    """What ran on a node that is down is given up."""

    rank: int
    at: float
    note: str


class InstanceEnding(Struct, frozen=True):
    """The allocation that the daemon lives in is over."""

    at: float
    note: str


class Ceded(Struct, frozen=True):
    """A node leaves this much, and no more, to other nodes of its machine."""

    rank: int
    cpus: Sequence[int] = ()
    memory: int = 0
    why: str = ""


class GpuDrained(Struct, frozen=True):
    """A GPU is to be given to no more jobs."""

    rank: int
    gpu: str  # its UUID or PCI address, which outlast a rescan
    why: str


class GpuUseChanged(Struct, frozen=True):
    """A program that is not ours has begun to use a GPU, or has stopped."""

    rank: int
    gpu: str
    why: str | None


class GpuUsageMeasured(Struct, frozen=True):
    """A job's use of its GPUs has been measured."""

    job: int
    utilisation: float | None
    peak_memory: int | None


class HardwareChanged(Struct, frozen=True):
    """Nodes have joined, left or been discovered again."""

    cluster: Cluster


class ClockTicked(Struct, frozen=True):
    """Time has passed. Alarms that are due ring, and one bounded pass runs."""

    at: float
    has_unheard: bool = False  # Some reports have come that the core is still to be told.


class ClockStepped(Struct, frozen=True):
    """The wall clock has stepped. Every time in the core moves, except a `begin-time`."""

    by: float


NodeEvent = NodeDrained | NodeUndrained | NodeWentDown | NodeCameUp
ClusterEvent = NodeEvent | Ceded | GpuDrained | GpuUseChanged | HardwareChanged
SuccessorReport = PartBegan | PartReturned
UntimedReport = PartAtBarrier | PartNoted | PartExited | PartReturned
Report = PartStarted | PartFailed | PartEnded | PartBegan | UntimedReport
PartEvent = Report | ScriptEnded
JobEvent = JobsSubmitted | UsersDeed | ForEach | FailuresReaped | GpuUsageMeasured
Event = JobEvent | PartEvent | ClusterEvent | NodeLost | InstanceEnding | ClockTicked | ClockStepped
