"""What the daemon gives a node, and what a node says of itself.

A job's attempt has one *part* on each of its nodes.
"""

from collections.abc import Collection, Mapping, Sequence
from signal import SIGTERM
from typing import Literal, NamedTuple

from msgspec import Struct

from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.allocation import Allocation, Grant, Slot
from skerry.scheduler.model.events import PartKey, Usage
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.views.nodes import Enforcement


class Host(Struct, frozen=True):
    """A node, as a launch needs to know it."""

    name: str
    inventory: Inventory
    address: str = "127.0.0.1"  # by which the other nodes reach it


class TaskGroup(NamedTuple):
    """Tasks of one entry of a jobspec that run on the same resources."""

    entry: int  # its position among the jobspec's tasks
    size: int
    slot: Slot


class BootstrapInfo(NamedTuple):
    """What a node must know of the whole job for its tasks to find the others."""

    size: int
    parties: int  # the nodes that have tasks
    mapping: str
    address: str  # of the node of task 0
    port: int


class NodeTaskLayout(NamedTuple):
    """One node's tasks, and the node's place in its job."""

    node: int  # its position among the job's
    nodes: int
    size: int  # the job's tasks
    ranks: tuple[int, ...]  # of the node's own tasks
    groups: tuple[TaskGroup, ...]  # in the order of those ranks
    bootstrap: BootstrapInfo | None = None


class MemoryClaim(NamedTuple):
    """The memory that a job, or the owner of an instance, holds on one node."""

    memory: int  # bytes; 0 if it asked for none
    exclusive: bool
    owner: int = 0  # the job, if it owns an instance
    attempt: int = 0


class Owner(NamedTuple):
    """A job that owns a nested instance."""

    job: int
    attempt: int
    grants: Mapping[int, Grant]  # by rank


class Notice(NamedTuple):
    """A warning signal that a job is to get."""

    signal: int
    due: float  # seconds after its start; it is not sent if the job starts later than that
    is_own: bool = True  # An instance's goes only to the processes that listen for it.


class Launch(Struct, frozen=True):
    """A job's attempt, ready to start. It is split into a `NodeLaunch` for each grant."""

    job: int
    attempt: int
    jobspec: Jobspec
    allocation: Allocation
    hosts: tuple[Host, ...]  # one for each grant
    uid: int
    copy: int | None  # SKERRY_JOB_CC
    url: str
    token: str
    warnings: Sequence[Notice] = ()
    appends: Sequence[str] = ()  # the streams whose files it must not empty
    owners: tuple[Owner, ...] = ()  # of the instances that it is in or owns, outermost first
    variables: Mapping[str, str] | None = None  # that an on-end job is told

    @property
    def keys(self) -> list[PartKey]:
        return [PartKey(self.job, self.attempt, grant.rank) for grant in self.allocation.grants]


class NodeLaunch(Struct, frozen=True):
    """All that one node needs to start its part. Nothing in it grows with the job's other nodes.

    A field that is added here reaches agents with no further code.
    """

    key: PartKey
    jobspec: Jobspec
    grant: Grant
    host: Host
    layout: NodeTaskLayout
    uid: int
    copy: int | None
    url: str
    token: str
    warnings: Sequence[Notice] = ()
    appends: Sequence[str] = ()
    owners: tuple[MemoryClaim, ...] = ()  # of the instances that it is in or owns, outermost first
    is_spooled: bool = False  # whether its kept output is sent on, to join that of other nodes
    is_leased: bool = False  # whether it is frozen while its node is out of touch with the daemon
    max_output: int | None = None  # the daemon's limit, in place of the node's own
    variables: Mapping[str, str] | None = None


class Halt(NamedTuple):
    """How a part is stopped: this signal, and SIGKILL after its grace."""

    signal: int = int(SIGTERM)
    least_grace: float = 0  # seconds


USUAL_HALT = Halt()


class TimeLimit(NamedTuple):
    """A running part's new time limit, and the warnings that go with it."""

    seconds: float  # from its start; 0 is none
    warnings: Sequence[Notice]


class Delivery(NamedTuple):
    """A user's signal to the tasks of a part. The signal 0 only tests the way there."""

    part: PartKey
    signal: int
    is_warning: bool = False  # for the processes that listen for it, and no others


# Why a part has not got a signal. "silent" alone leaves that in doubt.
Miss = Literal["starting", "ended", "frozen", "silent", "down", "outdated", "unrun"]


class Lines(NamedTuple):
    """Lines to append to one user's output files."""

    uid: int
    user: str
    group: str | None
    umask: int | None
    files: Sequence[tuple[str, Sequence[str]]]  # A relative path starts at the user's home.


class GpuUsage(NamedTuple):
    """What a job has used of its GPUs, as far as that can be told."""

    utilisation: float | None = None  # percent, on average
    peak_memory: int | None = None  # bytes

    @staticmethod
    def across(nodes: Collection["GpuUsage"]) -> "GpuUsage":
        """Return the mean utilisation, and the peak memory of the node that had most."""
        rates = [rate for rate, _ in nodes if rate is not None]
        peaks = [peak for _, peak in nodes if peak is not None]
        mean = round(sum(rates) / len(rates), 1) if rates else None
        return GpuUsage(mean, max(peaks, default=None))


class HeldGpus(NamedTuple):
    """A part's GPUs and slices by UUID, and what is known of its first `seconds` on them."""

    whole: Sequence[str]
    shares: Mapping[str, int]  # bytes
    usage: GpuUsage = GpuUsage()
    seconds: float = 0


class Process(NamedTuple):
    """One of a part's processes."""

    pid: int
    command: str  # its short name
    cpus: tuple[int, ...]  # its affinity, as it is now


class GpuUse(NamedTuple):
    """A process on a GPU or a slice. One with no pid is known only by the device that it is on."""

    pid: int | None
    gpu: int | None
    uuid: str
    memory: int | None


class Live(NamedTuple):
    """A running part."""

    processes: tuple[Process, ...]
    usage: Usage  # so far
    gpu_uses: tuple[GpuUse, ...] | None = None  # both only where GPUs are watched
    gpu_usage: GpuUsage | None = None


class NodeStatus(NamedTuple):
    """All that keeps jobs from a node or from its GPUs, which are named by UUID."""

    trouble: str | None = None  # why it can start nothing
    strangers: Sequence[int] = ()  # the jobs that run there without being on the daemon's record
    gpu_faults: Mapping[str, str] = {}  # each one's first, since the last undrain
    busy_gpus: Mapping[str, str] = {}  # and which other program uses each
    warnings: Sequence[str] = ()


Containment = Literal["auto", "off", "required"]


def unenforced(why: str) -> Enforcement:
    return {kind: {"enforced": False, "how": why} for kind in ("cpus", "memory", "gpus")}
