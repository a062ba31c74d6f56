"""What the daemon asks of whatever runs jobs, and what it hears back.

A job's attempt has one *part* on each of its nodes. Every part that is launched or adopted is
answered by exactly one `PartEnded`, after any `PartStarted` and `PartFailed`. Reports are repeated
after a reconnection until `forget` is called, so the receiver must ignore repeats.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from signal import SIGTERM
from typing import Literal, NamedTuple, Protocol

from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.allocation import Allocation, Grant, Slot
from skerry.scheduler.model.events import PartKey, Report, Usage
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.views.nodes import Enforcement


class Host(NamedTuple):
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
    due: float  # seconds after its start
    is_own: bool = True  # An instance's goes only to the processes that listen for it.


class Launch(NamedTuple):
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

    @property
    def keys(self) -> list[PartKey]:
        return [PartKey(self.job, self.attempt, grant.rank) for grant in self.allocation.grants]


class NodeLaunch(NamedTuple):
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


class Halt(NamedTuple):
    """How a part is stopped: this signal, and SIGKILL after its grace."""

    signal: int = int(SIGTERM)
    least_grace: float = 0  # seconds


USUAL_HALT = Halt()


class Lines(NamedTuple):
    """For one user's output files."""

    uid: int
    user: str
    group: str | None
    umask: int | None
    files: Sequence[tuple[str, Sequence[str]]]  # A relative path starts at the user's home.


class Process(NamedTuple):
    pid: int
    command: str  # its short name
    cpus: tuple[int, ...]  # its affinity, as it is now


class GpuUse(NamedTuple):
    pid: int | None
    gpu: int | None
    uuid: str
    memory: int | None


class Live(NamedTuple):
    """A running part."""

    processes: tuple[Process, ...]
    usage: Usage  # so far
    # Filled in where GPUs are watched. A use with no pid is known only by the GPU that it is on.
    gpu_uses: tuple[GpuUse, ...] | None = None
    gpu_usage: tuple[float | None, int | None] | None = None  # utilisation, peak memory


Containment = Literal["auto", "off", "required"]


def unenforced(why: str) -> Enforcement:
    return {kind: {"enforced": False, "how": why} for kind in ("cpus", "memory", "gpus")}


class Runner(Protocol):
    """Methods that are not async return at once, and never call `report` themselves."""

    async def open(self, report: Callable[[Report], None]) -> None: ...

    def launch(self, launch: Launch) -> None: ...

    def adopt(self, parts: Sequence[PartKey], launch: Launch | None, started: float | None) -> None:
        """Take back parts of one job that an earlier daemon committed to.

        A part that certainly never started is started now if `launch` is given. No part starts
        twice; one whose fate is unknown fails as lost. `started` is the job's start on record.
        """

    def adopted(self) -> None:
        """Every job has been adopted: whatever else the node holds is killed and forgotten."""

    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        """Harmless for a part that has ended. One that is stopping can only get more time."""

    def warn(self, part: PartKey, number: int) -> None:
        """Passes an instance's warning signal on, if the part runs and can be reached now."""

    def forget(self, part: PartKey) -> None:
        """The part's end is on disk."""

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        """Every part has arrived. `pairs` are what they all put."""

    async def empty_files(self, rank: int, uid: int, paths: Sequence[str]) -> None:
        """As that node sees them, and as that user. Faults show at the launch."""

    async def append_lines(self, rank: int | None, lines: Lines) -> None:
        """On that node, or else on any that can. What none can write is left out."""

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        """The running parts of those jobs, or of all. Empty if the node does not answer in time."""

    def enforcement(self) -> Enforcement:
        """What the kernel holds jobs to. Valid after `open`."""

    async def close(self) -> None:
        """Leaves jobs running."""
