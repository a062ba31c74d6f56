"""A cluster in the JSON Graph Format, as Fluxion writes it: defaults are left out."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from skerry.jobspec import idset, size
from skerry.scheduler.graph.assembly import collector_paused
from skerry.scheduler.graph.jgf import devices
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from skerry.scheduler.model.inventory import Core, Inventory
from skerry.scheduler.model.views.nodes import GraphView

_Metadata = dict[str, Any]
_Home = tuple[tuple[str, int], ...]  # containers inside a node, outermost first


class _Inner(NamedTuple):
    """A vertex inside a node, worked out once for all the nodes that are alike."""

    parent: int  # its position in the node's list, where 0 is the node itself
    path: str  # from the node down
    metadata: _Metadata


@collector_paused()
def encode(cluster: Cluster) -> GraphView:
    """Return the cluster's graph. Vertices share their `properties`, so change none of them."""
    graph = Graph(cluster)
    return {"graph": {"nodes": list(graph.vertices()), "edges": list(graph.edges())}}


class Graph:
    """Makes a cluster's graph a piece at a time, as a large one has a million vertices."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._parents = array("q")  # of the vertices so far; the root's is -1
        self._groups: dict[str, int] = {}  # from path to vertex
        self._counts: dict[str, int] = defaultdict(int)

    def vertices(self) -> Iterator[_Metadata]:
        cluster, insides = self._cluster, dict[tuple[int, tuple[Pool, ...]], list[_Inner]]()
        yield from self._group("", Group("cluster", cluster.name, cluster.pools))
        for node in (each for each in cluster.nodes if each.inventory.cores):
            parent = f"/{cluster.name}"
            for group in node.ancestors:
                yield from self._group(parent, group)
                parent += f"/{group.name}"
            key = id(node.inventory), node.pools
            if key not in insides:
                insides[key] = _Inside(node.inventory, node.pools).vertices
            yield from self._node(parent, node, insides[key])

    def edges(self) -> Iterator[dict[str, str]]:
        """Yield the edge to each vertex that has been made."""
        for vertex, parent in enumerate(self._parents):
            if parent >= 0:
                yield {"source": str(parent), "target": str(vertex)}

    def _group(self, parent: str, group: Group) -> Iterator[_Metadata]:
        """Yield the group and its pools below the parent's path, unless it is there."""
        path = f"{parent}/{group.name}"
        if path not in self._groups:
            metadata = {"type": group.type, "name": group.name, "id": self._counts[group.type]}
            self._counts[group.type] += 1
            own = self._groups[path] = len(self._parents)
            yield self._vertex(self._groups.get(parent, -1), path, -1, metadata)
            for pool in group.pools:
                yield self._vertex(own, f"{path}/{pool.type}0", -1, _pool(pool))

    def _node(self, parent: str, node: Node, inside: Iterable[_Inner]) -> Iterator[_Metadata]:
        path, own = f"{parent}/{node.name}", len(self._parents)
        metadata: _Metadata = {"type": "node", "name": node.name, "id": node.rank}
        if node.properties:
            metadata["properties"] = dict.fromkeys(sorted(node.properties), "")
        yield self._vertex(self._groups[parent], path, node.rank, metadata)
        for inner in inside:
            yield self._vertex(own + inner.parent, path + inner.path, node.rank, inner.metadata)

    def _vertex(self, parent: int, path: str, rank: int, metadata: _Metadata) -> _Metadata:
        placed = {**metadata, "rank": rank, "paths": {"containment": path}}
        self._parents.append(parent)
        return {"id": str(len(self._parents) - 1), "metadata": placed}


class _Inside:
    def __init__(self, inventory: Inventory, pools: Iterable[Pool]) -> None:
        self.vertices: list[_Inner] = []
        self._homes = _homes(inventory.cores)
        self._positions: dict[_Home, int] = {(): 0}
        for core, home in zip(inventory.cores, self._homes, strict=True):
            cpus = {} if core.cpus == (core.id,) else {"cpus": idset.encode(core.cpus)}
            self._add(self._position(home), _metadata("core", core.id, cpus))
        slices = 0
        for gpu in inventory.gpus:
            metadata = _metadata("gpu", gpu.id, devices.gpu_properties(gpu))
            position = self._add(self._around(gpu.near_cores), metadata)
            for mig in gpu.slices:
                self._add(position, _metadata("mig", slices, devices.slice_properties(mig)))
                slices += 1
        for numa, amount in enumerate(inventory.numa_memory):
            if amount:
                cores = [core.id for core in inventory.cores if core.numa == numa]
                self._add(self._around(cores), _memory(numa, amount))
        for pool in pools:
            self._add(0, _pool(pool))

    def _position(self, home: _Home) -> int:
        if home not in self._positions:
            self._positions[home] = self._add(self._position(home[:-1]), _metadata(*home[-1], {}))
        return self._positions[home]

    def _around(self, cores: Iterable[int]) -> int:
        """Return the innermost container that holds all of these cores."""
        homes = {self._homes[core] for core in cores}
        while len(homes) > 1:
            homes = {home[:-1] for home in homes}
        return self._positions[homes.pop()] if homes else 0

    def _add(self, parent: int, metadata: _Metadata) -> int:
        above = self.vertices[parent - 1].path if parent else ""
        self.vertices.append(
            _Inner(parent, f"{above}/{metadata['type']}{metadata['id']}", metadata)
        )
        return len(self.vertices)


def _homes(cores: tuple[Core, ...]) -> list[_Home]:
    """Return each core's containers. NUMA nodes that are just the sockets again go unsaid."""
    if all(core.numa == core.socket for core in cores):
        return [(("socket", core.socket),) for core in cores]
    if len({core.numa for core in cores}) < len({core.socket for core in cores}):
        return [(("numanode", core.numa), ("socket", core.socket)) for core in cores]
    return [(("socket", core.socket), ("numanode", core.numa)) for core in cores]


def _metadata(resource_type: str, number: int, properties: Mapping[str, str]) -> _Metadata:
    metadata: _Metadata = {"type": resource_type, "id": number}
    return metadata | {"properties": properties} if properties else metadata


def _memory(numa: int, amount: int) -> _Metadata:
    """Return a memory vertex in whole GB, since Fluxion ignores units and jobspecs mean GB."""
    whole, rest = divmod(amount, size.unit_bytes("GB"))
    exact = {"exact": devices.size_text(amount)} if rest else {}
    return _metadata("memory", numa, exact) | {"size": whole, "unit": "GB"}


def _pool(pool: Pool) -> _Metadata:
    metadata = _metadata(pool.type, 0, {}) | {"size": pool.amount}
    return metadata | {"unit": pool.unit} if pool.unit else metadata
