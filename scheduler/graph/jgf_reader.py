"""From Fluxion's JGF to a cluster: the vertices down to the nodes."""

from collections.abc import Hashable
from typing import Any

from skerry.jobspec.wording import quote
from skerry.scheduler.graph import assembly, jgf_node
from skerry.scheduler.graph.fields import located
from skerry.scheduler.graph.jgf_vertices import Vertex, read_tree
from skerry.scheduler.model.cluster import Cluster, ClusterError, Group, Node, Pool
from skerry.scheduler.model.inventory import Inventory

_NODE_TYPES = ("node", "storage_node")
_LISTED = 5  # names in one warning


class Reader:
    """`nodes` are in rank order, and still have the file's ranks: -1 where it gives none."""

    def __init__(self, graph: Any) -> None:
        root, subsystems = read_tree(graph)
        if root.type != "cluster":
            root = Vertex("cluster", "cluster", 0, -1, 1, "", (), [root])
        self._insides: dict[Hashable, tuple[Inventory, tuple[Pool, ...]]] = {}
        self._found: list[tuple[int, Node]] = []
        self._left_out: list[str] = []
        self._group_types = _group_types(root)
        self._root = self._group(root)
        self._descend(root, ())
        self._found.sort(key=lambda found: (found[1].rank < 0, found[1].rank, found[0]))
        self.nodes = [node for _, node in self._found]
        self.warnings = [
            f"{what} left out: {_listed(names)}"
            for what, names in (
                ("the file's other subsystems are", sorted(subsystems)),
                ("parts of the file that hold no node are", self._left_out),
            )
            if names
        ]

    def cluster(self) -> Cluster:
        root = self._root
        return assembly.ranked(self.nodes, name=root.name, pools=root.pools, warnings=self.warnings)

    def _descend(self, parent: Vertex, ancestors: tuple[Group, ...]) -> None:
        names = {each.name for each in parent.children if each.type in _NODE_TYPES}
        for vertex in parent.children:
            if vertex.type in _NODE_TYPES:
                with located(f"node {quote(vertex.name)}"):
                    self._found.append((vertex.id, self._node(vertex, ancestors)))
            elif _holds_nodes(vertex):
                if vertex.name in names:
                    raise ClusterError(f"{quote(parent.name)} holds {quote(vertex.name)} twice")
                names.add(vertex.name)
                self._descend(vertex, (*ancestors, self._group(vertex)))
            elif not self._is_pool(vertex):
                self._left_out.append(vertex.name)

    def _group(self, vertex: Vertex) -> Group:
        with located(quote(vertex.name)):
            pools = assembly.summed(map(jgf_node.pool_of, filter(self._is_pool, vertex.children)))
            return Group(assembly.name(vertex.type), assembly.name(vertex.name), pools)

    def _is_pool(self, vertex: Vertex) -> bool:
        """An empty chassis is a leaf too, so a type that holds nodes anywhere is no pool."""
        return not (
            vertex.children or vertex.type in self._group_types or assembly.is_built_in(vertex.type)
        )

    def _node(self, vertex: Vertex, ancestors: tuple[Group, ...]) -> Node:
        likeness = jgf_node.likeness(vertex)
        if (inside := self._insides.get(likeness)) is None:
            inside = self._insides[likeness] = jgf_node.read_node(vertex)
        inventory, pools = inside
        names = [name for name, _ in vertex.properties]
        properties = assembly.properties(names if vertex.type == "node" else [*names, vertex.type])
        name = assembly.name(vertex.name)
        return Node(name, vertex.rank, inventory, properties, pools, ancestors)


def _holds_nodes(vertex: Vertex) -> bool:
    return any(each.type in _NODE_TYPES for each in vertex.walk())


def _group_types(vertex: Vertex) -> set[str]:
    if vertex.type in _NODE_TYPES:
        return {vertex.type}
    below = {each for child in vertex.children for each in _group_types(child)}
    return below | {vertex.type} if below else below


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(quote, names[:_LISTED])) + more
