"""The inside of a node, as one graph that all nodes of that shape share.

Vertices are (type, id) pairs, and each edge has a `kind`:

    contains   node > socket > numanode > core, memory, gpu > mig; node > pool
    near       gpu -> core
    pcie       node -> bridge -> ... -> gpu
    link       gpu -> gpu, with its NVLink or xGMI `bandwidth`

A NUMA node that spans sockets, or a GPU that is near several, hangs from the node instead.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from skerry.scheduler.model.inventory import Gpu, Inventory

if TYPE_CHECKING:
    import networkx as nx

Vertex = tuple[str, int | str]
NODE: Vertex = ("node", 0)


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


def outline(inventory: Inventory) -> Hashable:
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
