"""The resource graph: networkx down to the nodes, and one graph for each shape of node.

    cluster > groups, such as racks > node > socket > numanode > core, memory, gpu > mig

Pools, such as licences or SSD space, hang from the cluster, a group or a node. Inside a node,
vertices are (type, id) pairs, and each edge has a `kind`:

    contains   as above, and node > pool
    near       gpu -> core
    pcie       node -> bridge -> ... -> gpu
    link       gpu -> gpu, with its NVLink or xGMI `bandwidth`

A NUMA node that spans sockets, or a GPU that is near several, hangs from the node instead.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import Gpu, Inventory

if TYPE_CHECKING:
    import networkx as nx

Vertex = tuple[str, int | str]
NODE: Vertex = ("node", 0)
NO_HARDWARE = Inventory(())


class Pool(NamedTuple):
    """An amount of something that is only counted, such as licences."""

    type: str
    amount: int
    unit: str | None = None


class Shape:
    """What like nodes share, compared by identity. `inventory` is one node's: read no UUID."""

    def __init__(self, inventory: Inventory, pools: tuple[Pool, ...]) -> None:
        self.inventory = inventory
        self.pools = pools

    @cached_property
    def graph(self) -> "nx.DiGraph[Vertex]":
        import networkx as nx  # slow, and an agent never needs it

        graph: nx.DiGraph[Vertex] = nx.DiGraph()
        graph.add_node(NODE)
        for core in self.inventory.cores:
            socket, numa = ("socket", core.socket), ("numanode", core.numa)
            graph.add_edge(NODE, socket, kind="contains")
            graph.add_edge(socket, ("core", core.id), kind="contains")
            graph.add_edge(numa, ("core", core.id), kind="contains")
        for numa_id in sorted({core.numa for core in self.inventory.cores}):
            sockets = {core.socket for core in self.inventory.cores if core.numa == numa_id}
            parent = ("socket", sockets.pop()) if len(sockets) == 1 else NODE
            graph.add_edge(parent, ("numanode", numa_id), kind="contains")
        for numa_id, size in enumerate(self.inventory.numa_memory):
            graph.add_node(("memory", numa_id), size=size)
            parent = ("numanode", numa_id) if ("numanode", numa_id) in graph else NODE
            graph.add_edge(parent, ("memory", numa_id), kind="contains")
        first_slice = 0
        for gpu in self.inventory.gpus:
            self._add_gpu(graph, gpu, first_slice)
            first_slice += len(gpu.slices)
        for pool in self.pools:
            graph.add_node(("pool", pool.type), pool=pool)
            graph.add_edge(NODE, ("pool", pool.type), kind="contains")
        return graph

    def _add_gpu(self, graph: "nx.DiGraph[Vertex]", gpu: Gpu, first_slice: int) -> None:
        vertex: Vertex = ("gpu", gpu.id)
        graph.add_node(vertex, gpu=gpu)
        bridges: list[Vertex] = [("bridge", bridge) for bridge in gpu.pci_bridges]
        if bridges:
            graph.add_edges_from(pairwise([NODE, *bridges, vertex]), kind="pcie")
        for parent in self._homes(gpu.near_cores):
            graph.add_edge(parent, vertex, kind="contains")
        graph.add_edges_from(((vertex, ("core", core)) for core in gpu.near_cores), kind="near")
        usable = {other.id for other in self.inventory.gpus}
        for peer, bandwidth in gpu.links:
            if peer in usable:
                graph.add_edge(vertex, ("gpu", peer), kind="link", bandwidth=bandwidth)
        for number, mig in enumerate(gpu.slices, first_slice):
            graph.add_node(("mig", number), profile=mig.profile, memory=mig.memory)
            graph.add_edge(vertex, ("mig", number), kind="contains")

    def _homes(self, near_cores: Iterable[int]) -> list[Vertex]:
        """Return the one socket and the one NUMA node that hold these cores, else the node."""
        cores = [self.inventory.cores[core] for core in near_cores] or self.inventory.cores
        sockets: set[Vertex] = {("socket", core.socket) for core in cores}
        numas: set[Vertex] = {("numanode", core.numa) for core in cores}
        return [homes.pop() for homes in (sockets, numas) if len(homes) == 1] or [NODE]


def _outline(inventory: Inventory) -> Hashable:
    """Return all that matching reads, so that nodes that differ only in UUIDs share a shape."""
    cores = tuple((core.socket, core.numa) for core in inventory.cores)
    gpus = tuple(
        (
            (gpu.id, gpu.vendor, gpu.model, gpu.memory),
            (gpu.unified_memory, gpu.exclusive_process, gpu.mig_mode),
            (gpu.near_cores, gpu.pci_bridges, gpu.links),
            tuple((mig.profile, mig.memory, mig.gpu_instance) for mig in gpu.slices),
        )
        for gpu in inventory.gpus
    )
    return cores, gpus, inventory.numa_memory, inventory.one_slice_per_process


class ClusterError(SkerryError, ValueError):
    """The nodes given do not form a cluster."""


class Group(NamedTuple):
    """A vertex between the cluster and its nodes. Nodes that name the same path share it."""

    type: str
    name: str
    pools: tuple[Pool, ...] = ()


@dataclass(frozen=True, slots=True)
class Node:
    """A machine, with its rank and its place in the cluster."""

    name: str
    rank: int
    inventory: Inventory
    properties: frozenset[str] = frozenset()
    pools: tuple[Pool, ...] = ()
    ancestors: tuple[Group, ...] = ()  # outermost first, without the cluster itself

    @staticmethod
    def vacancy(rank: int) -> "Node":
        """Return a placeholder for a node that has left, so that the others keep their ranks."""
        return Node(f"/{rank}", rank, NO_HARDWARE)

    @property
    def is_vacant(self) -> bool:
        return self.name.startswith("/")  # which no real name may hold


class Region(NamedTuple):
    """The cluster or one of its groups, with the nodes below it."""

    path: str  # such as "/cluster/rack0"; its vertex in `Cluster.graph`
    group: Group
    ranks: int  # bit r: the node of rank r


class Cluster:
    """An immutable set of nodes. Alike machines should share one Inventory, to be read once."""

    def __init__(
        self, nodes: Iterable[Node], *, name: str = "cluster", pools: Iterable[Pool] = ()
    ) -> None:
        self.name = name
        self.pools = tuple(pools)
        self.nodes: Sequence[Node] = tuple(sorted(nodes, key=lambda node: node.rank))
        self._ranks: dict[str, int] = {}
        for rank, node in enumerate(self.nodes):
            if node.rank != rank:
                raise ClusterError(
                    f"ranks must run from 0 with no gap or repeat, but {node.name} has rank "
                    f"{node.rank} where {rank} is due"
                )
            if self._ranks.setdefault(node.name, rank) != rank:
                raise ClusterError(f"two nodes are named {node.name}")
        self.shapes: Sequence[Shape] = _shapes_of(self.nodes)  # by rank; like nodes share one

    @classmethod
    def of(cls, machines: Iterable[tuple[str, Inventory]]) -> "Cluster":
        """Return a cluster with no groups or pools, ranked in the order given."""
        return cls(Node(name, rank, inventory) for rank, (name, inventory) in enumerate(machines))

    def with_nodes(self, changed: Iterable[Node]) -> "Cluster":
        """Return a cluster with these nodes at their ranks. Skipped ranks are vacant."""
        nodes = list(self.nodes)
        for node in changed:
            nodes += map(Node.vacancy, range(len(nodes), node.rank + 1))
            nodes[node.rank] = node
        return Cluster(nodes, name=self.name, pools=self.pools)

    @cached_property
    def working_ranks(self) -> int:
        """The nodes that have cores, as a mask: neither vacancies nor a head node."""
        return int("".join("01"[bool(node.inventory.cores)] for node in self.nodes)[::-1] or "0", 2)

    @cached_property
    def excluding(self) -> Mapping[str, int]:
        """For each kind of resource, the nodes of which discovery has left some out, as a mask."""
        found: dict[str, int] = {}
        for node in self.nodes:
            for each in node.inventory.excluded:
                found[each.resource] = found.get(each.resource, 0) | 1 << node.rank
        return found

    def rank_of(self, name: str) -> int | None:
        return self._ranks.get(name)

    @cached_property
    def graph(self) -> "nx.DiGraph[str]":
        """The graph, whose vertices are paths with a `type` and a `name`, from parent to child.

        A node's vertex also has `rank` and `shape`, a group's `group`, and a pool's `pool`.
        """
        import networkx as nx  # slow, and an agent never needs it

        graph: nx.DiGraph[str] = nx.DiGraph()
        root = _add_group(graph, "", Group("cluster", self.name, self.pools))
        for node, shape in zip(self.nodes, self.shapes, strict=True):
            parent = root
            for group in node.ancestors:
                parent = _add_group(graph, parent, group)
            path = f"{parent}/{node.name}"
            graph.add_node(path, type="node", name=node.name, rank=node.rank, shape=shape)
            graph.add_edge(parent, path)
        return graph

    @cached_property
    def regions(self) -> Sequence[Region]:
        """The cluster, then its groups, each before those inside it."""
        vertices = self.graph.nodes
        below: dict[str, int] = {}
        for path in reversed(list(vertices)):
            own = 1 << vertices[path]["rank"] if "rank" in vertices[path] else 0
            below[path] = own | sum(below.pop(child) for child in self.graph[path])
            if "group" in vertices[path]:
                vertices[path]["ranks"] = below[path]
        groups = ((path, vertex) for path, vertex in vertices.items() if "group" in vertex)
        return tuple(Region(path, vertex["group"], vertex["ranks"]) for path, vertex in groups)


def _add_group(graph: "nx.DiGraph[str]", parent: str, group: Group) -> str:
    path = f"{parent}/{group.name}"
    if path not in graph:
        graph.add_node(path, type=group.type, name=group.name, group=group)
        if parent:
            graph.add_edge(parent, path)
        for pool in group.pools:
            graph.add_node(f"{path}:{pool.type}", type=pool.type, name=pool.type, pool=pool)
            graph.add_edge(path, f"{path}:{pool.type}")
    return path


def _shapes_of(nodes: Sequence[Node]) -> tuple[Shape, ...]:
    by_object: dict[tuple[int, tuple[Pool, ...]], Shape] = {}
    by_outline: dict[Hashable, Shape] = {}
    shapes = []
    for node in nodes:
        key = id(node.inventory), node.pools
        if key not in by_object:
            likeness = _outline(node.inventory), node.pools
            if likeness not in by_outline:
                by_outline[likeness] = Shape(node.inventory, node.pools)
            by_object[key] = by_outline[likeness]
        shapes.append(by_object[key])
    return tuple(shapes)
