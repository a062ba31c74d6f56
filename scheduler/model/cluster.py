"""The resource graph: networkx down to the nodes, and one graph for each shape of node.

    cluster > groups, such as racks > node > (see shape.py)

Pools, such as licences or SSD space, hang from the cluster, a group or a node.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.shape import Pool, Shape, outline

if TYPE_CHECKING:
    import networkx as nx

__all__ = ["NO_HARDWARE", "Cluster", "ClusterError", "Group", "Node", "Pool", "Region"]

NO_HARDWARE = Inventory(())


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
        return tuple(
            Region(path, vertex["group"], vertex["ranks"])
            for path, vertex in vertices.items()
            if "group" in vertex
        )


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
            likeness = outline(node.inventory), node.pools
            if likeness not in by_outline:
                by_outline[likeness] = Shape(node.inventory, node.pools)
            by_object[key] = by_outline[likeness]
        shapes.append(by_object[key])
    return tuple(shapes)
