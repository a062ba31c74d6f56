"""Replies about hardware: nodes, the cluster's resources, and instances."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

NodeState = Literal["up", "drained", "down", "removed"]
DeviceState = Literal["free", "allocated", "drained", "down", "busy"]


class LinkView(TypedDict):
    """An NVLink or xGMI link to another GPU."""

    gpu: int
    bandwidth: int
    """MB/s."""


class GpuHardware(TypedDict):
    """A GPU as it was discovered."""

    id: int
    """As in R."""
    uuid: str | None
    model: str | None
    pci_bus_id: str | None
    vendor: Literal["nvidia", "amd"]
    index: int
    """What its vendor's *_VISIBLE_DEVICES calls it."""
    minor: int | None
    """N in /dev/nvidiaN."""
    memory: int | None
    """Bytes."""
    near_cores: str
    """Logical ids; empty if unknown."""
    pci_bridges: list[str]
    """From the host bridge down."""
    links: list[LinkView]
    exclusive_process: bool
    mig_mode: bool
    """If so, only its slices are handed out."""
    unified_memory: bool
    """If so, its memory is the node's."""


class GpuStatus(TypedDict):
    """Whether a GPU is free."""

    state: Literal[DeviceState, "shared", "mig"]
    """`allocated`: one job has it whole. `shared`: it has shares on it. `mig`: its slices have
    states of their own. `busy`: a process with no grant uses it. `drained`: it has failed, or its
    node is drained. `down`: it is idle, and its node is down."""
    reason: str | None
    """Why it is drained or busy."""
    memory_free: NotRequired[int]
    """Bytes, if it is shared."""


class GpuView(GpuHardware, GpuStatus):
    """A GPU, and whether it is free."""


class MigSliceHardware(TypedDict):
    """A MIG slice as it was discovered."""

    uuid: str
    profile: str
    gpu: int
    memory: int | None
    """Bytes."""
    gpu_instance: int | None
    compute_instance: int | None


class MigSliceView(MigSliceHardware):
    """A MIG slice, and whether it is free."""

    state: DeviceState
    reason: str | None
    """Why its GPU is drained or busy."""


class ExclusionView(TypedDict):
    """Hardware that the node has, but does not offer."""

    resource: Literal["core", "cpu", "gpu", "mig"]
    count: int
    cpus: str
    """OS CPU numbers, as an idset."""
    devices: list[str]
    """PCI addresses, or the UUIDs of slices."""
    why: str
    advice: str | None


class CoreGroupView(TypedDict):
    """A run of cores on one socket and NUMA node."""

    socket: int
    numa: int
    cores: list[str]
    """The CPUs of each, as an idset."""


class TopologyView(TypedDict):
    """How a node's cores and memory are laid out."""

    version: int
    groups: list[CoreGroupView]
    """In the order of the cores' logical ids."""
    isolated_cores: str
    numa_memory: list[int]
    """Bytes."""
    nvidia_driver: str | None
    needs_uuids: NotRequired[bool]
    """An excluded GPU puts CUDA's indices in doubt."""


class NodeHardware(TypedDict):
    """A node as it was discovered."""

    cpus: str
    memory: int | None
    gpus: list[GpuHardware]
    mig: list[MigSliceHardware]
    excluded: list[ExclusionView]
    warnings: list[str]
    topology: TopologyView


class CountView(TypedDict):
    """How many of one kind of device there are."""

    total: int
    """Usable ones."""
    free: int


class CountWithExcludedView(CountView):
    """How many of one kind of device there are, and how many are not offered."""

    excluded: int


class PoolView(TypedDict):
    """A resource that is only counted, such as licences."""

    type: str
    total: int
    free: int
    unit: str | None


_InGroup = TypedDict("_InGroup", {"in": str})


class SharedPoolView(PoolView, _InGroup):
    """A pool above the nodes, `in` a rack or the whole cluster."""


class Enforced(TypedDict):
    """Whether the kernel holds jobs to one kind of resource."""

    enforced: bool
    how: str
    """Such as "cgroup v2 cpuset", or why not."""


Enforcement = dict[str, Enforced]


class NodeView(TypedDict):
    """A node, and what is free on it."""

    name: str
    rank: int
    state: NodeState
    """The idle GPUs and slices of a node that is drained or down have that state too."""
    reason: str | None
    """Why it runs no jobs."""
    properties: list[str]
    cores: CountWithExcludedView
    cpus: str
    """OS CPU numbers, as an idset."""
    memory: int | None
    """Bytes."""
    gpus: list[GpuView]
    mig: list[MigSliceView]
    excluded: list[ExclusionView]
    warnings: list[str]
    topology: TopologyView
    memory_free: int | None
    """Bytes that no job has asked for."""
    pools: list[PoolView]
    rehearsal: NotRequired[bool]
    """Whether it is simulated, in the listing of a daemon with agents. Elsewhere, if any is."""
    enforcement: NotRequired[Enforcement]
    """For `cpus`, `memory`, `gpus` and `shares`. In the listing of a daemon with agents."""


class HeldGpuView(TypedDict):
    """A GPU that a job holds."""

    id: int
    share: NotRequired[int]
    """Bytes of its memory, if the job has only a share."""


class HeldSliceView(TypedDict):
    """A MIG slice that a job holds."""

    uuid: str


class HolderView(TypedDict):
    """A job, and what it holds on one node."""

    id: str
    name: str
    user: str
    cpus: str
    """OS CPU numbers, as an idset."""
    gpus: list[HeldGpuView]
    mig: list[HeldSliceView]
    nested: bool
    """Whether it owns an instance."""
    depth: int
    """How many instances down it is."""


class NodeWithJobsView(NodeView):
    """A node, and the jobs that hold its hardware."""

    holders: list[HolderView]
    """Each comes before the jobs of its instance."""


class TotalsView(TypedDict):
    """Sums over all nodes."""

    nodes: int
    """Down ones too."""
    cores: CountWithExcludedView
    gpus: CountWithExcludedView
    mig: CountView


class PoliciesView(TypedDict):
    """How jobs are placed, and in what order."""

    match: str
    queue: str


class ResourceListingView(TypedDict):
    """The nodes of an instance, and what is free. It says nothing about jobs."""

    rehearsal: bool
    """Whether any node is simulated."""
    warnings: list[str]
    totals: TotalsView
    pools: list[SharedPoolView]
    nodes: list[NodeView]
    policies: NotRequired[PoliciesView]
    """Only `skerry discover` leaves it out."""
    enforcement: NotRequired[Enforcement]
    """For `cpus`, `memory`, `gpus` and `shares`, if enforced on all nodes. Not in a nested one."""
    instance: NotRequired[str]
    """The job that owns the instance, if it is nested."""


class VerticesView(TypedDict):
    """The vertices and edges of a resource graph."""

    nodes: list[dict[str, object]]
    edges: list[dict[str, str]]


class GraphView(TypedDict):
    """Fluxion's JSON Graph Format."""

    graph: VerticesView


class InstanceView(TypedDict):
    """An instance. The top one has no id, and depth 0."""

    id: str | None
    """The job that owns it."""
    name: str | None
    depth: int
    path: list[str]
    """The owners, from the top down."""
    expiration: float | None
    """Seconds since 1970."""
    nodes: str
    """A hostlist."""
    rehearsal: bool
    """Whether any node is simulated."""
