"""Reads a cluster from the tree of a JGF document.

Within a node, position gives locality: a GPU or a memory pool is near the cores below its closest
ancestor that has any. Without `numanode` vertices each socket is one NUMA node. Caches and other
containers are looked through, and a leaf of any other type is a pool.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from skerry.jobspec import idset, limits, size
from skerry.jobspec.errors import quote, suggestion
from skerry.scheduler.graph import assembly
from skerry.scheduler.graph.fields import located, optional
from skerry.scheduler.graph.jgf import devices
from skerry.scheduler.graph.jgf.tree import Vertex, read_tree
from skerry.scheduler.model.cluster import Cluster, ClusterError, Group, Node, Pool
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

_NODE_TYPES = ("node", "storage_node")
_CONTAINERS = ("socket", "numanode", "cache", "group")
_LISTED = 5  # names in one warning


class Reader:
    """Reads a graph's `nodes` in rank order. They keep the file's ranks, or -1 for none."""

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
            elif _group_types(vertex):
                if vertex.name in names:
                    raise ClusterError(f"{quote(parent.name)} holds {quote(vertex.name)} twice")
                names.add(vertex.name)
                self._descend(vertex, (*ancestors, self._group(vertex)))
            elif not self._is_pool(vertex):
                self._left_out.append(vertex.name)

    def _group(self, vertex: Vertex) -> Group:
        with located(quote(vertex.name)):
            pools = assembly.summed(map(_pool_of, filter(self._is_pool, vertex.children)))
            return Group(assembly.name(vertex.type), assembly.name(vertex.name), pools)

    def _is_pool(self, vertex: Vertex) -> bool:
        """Return whether a leaf is a pool. A type that holds nodes anywhere is an empty group."""
        return not (
            vertex.children or vertex.type in self._group_types or assembly.is_built_in(vertex.type)
        )

    def _node(self, vertex: Vertex, ancestors: tuple[Group, ...]) -> Node:
        key = _likeness(vertex)
        if (inside := self._insides.get(key)) is None:
            inside = self._insides[key] = _read_node(vertex)
        inventory, pools = inside
        names = [name for name, _ in vertex.properties]
        properties = assembly.properties(names if vertex.type == "node" else [*names, vertex.type])
        name = assembly.name(vertex.name)
        return Node(name, vertex.rank, inventory, properties, pools, ancestors)


def _group_types(vertex: Vertex) -> set[str]:
    """Return the types that are or hold nodes, from the vertex down."""
    if vertex.type in _NODE_TYPES:
        return {vertex.type}
    below = {each for child in vertex.children for each in _group_types(child)}
    return below | {vertex.type} if below else below


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(quote, names[:_LISTED])) + more


class _Leaf(NamedTuple):
    vertex: Vertex
    inside: tuple[Vertex, ...]  # its ancestors below the node, outermost first


def _likeness(node: Vertex) -> Hashable:
    """Return a key that is equal for nodes whose insides are equal."""
    return tuple(
        [
            (each.type, each.id, each.size, each.unit, each.properties, _likeness(each))
            for each in node.children
        ]
    )


def _pool_of(leaf: Vertex) -> Pool:
    return Pool(assembly.name(leaf.type), leaf.size, leaf.unit or None)


def _read_node(node: Vertex) -> tuple[Inventory, tuple[Pool, ...]]:
    leaves: dict[str, list[_Leaf]] = defaultdict(list)
    for leaf in _leaves(node, ()):
        leaves[leaf.vertex.type].append(leaf)
    warnings: list[str] = []
    core_leaves = _by_id(leaves.pop("core", []), warnings)
    warnings += assembly.renumbering(list(core_leaves))
    cores = _cores(core_leaves)
    below = _cores_below(list(core_leaves.values()))
    logical = {given: core for core, given in enumerate(core_leaves)}
    gpus = tuple(
        _gpu(gpu_id, leaf, _nearest(leaf, below), logical)
        for gpu_id, leaf in _by_id(leaves.pop("gpu", []), warnings).items()
    )
    devices.refuse_repeats(gpus)
    memory = _numa_memory(leaves.pop("memory", []), cores, below)
    for resource_type in filter(assembly.is_built_in, leaves):
        raise ClusterError(
            f"a {quote(resource_type)} vertex cannot stand there; "
            + suggestion(resource_type, ("socket", "numanode", "core", "gpu", "memory"))
        )
    pools = assembly.summed(_pool_of(leaf.vertex) for same in leaves.values() for leaf in same)
    return Inventory(cores, gpus, memory, warnings=tuple(warnings)), pools


def _leaves(parent: Vertex, inside: tuple[Vertex, ...]) -> Iterator[_Leaf]:
    for vertex in parent.children:
        if vertex.type in _CONTAINERS or (
            vertex.children and not assembly.is_built_in(vertex.type)
        ):
            yield from _leaves(vertex, (*inside, vertex))
        else:
            yield _Leaf(vertex, inside)


def _by_id(leaves: list[_Leaf], warnings: list[str]) -> dict[int, _Leaf]:
    """Return cores or GPUs by ascending id, one entry each even if a vertex stands for several."""
    if not leaves:
        return {}
    noun = leaves[0].vertex.type
    if sum(leaf.vertex.size for leaf in leaves) > assembly.MAX_PER_NODE:
        raise ClusterError(f"it has more than the limit of {assembly.MAX_PER_NODE:,} {noun}s")
    units = [leaf for leaf in leaves for _ in range(leaf.vertex.size)]
    by_id = {leaf.vertex.id: leaf for leaf in units}
    if len(by_id) == len(units) and all(0 <= each <= limits.CPU_NUMBER for each in by_id):
        return {each: by_id[each] for each in sorted(by_id)}
    warnings.append(
        f"the file's {noun} ids repeat within a node or lie outside 0-{limits.CPU_NUMBER}, "
        f"so its {noun}s are numbered from 0 here"
    )
    units.sort(key=lambda leaf: [each.id for each in (*leaf.inside, leaf.vertex)])
    return dict(enumerate(units))


def _cores(leaves: dict[int, _Leaf]) -> tuple[Core, ...]:
    sockets = [_innermost(leaf, "socket") for leaf in leaves.values()]
    numas = [_innermost(leaf, "numanode") for leaf in leaves.values()]
    numas = [numa or socket for numa, socket in zip(numas, sockets, strict=True)]
    homes = zip(leaves.items(), _numbered(sockets), _numbered(numas), strict=True)
    return tuple(
        Core(core, _cpus(leaf.vertex) or (given,), socket, numa)
        for core, ((given, leaf), socket, numa) in enumerate(homes)
    )


def _cpus(core: Vertex) -> tuple[int, ...]:
    with located(core.name):
        return tuple(optional(dict(core.properties), "cpus", _ids, ()))


def _ids(text: str) -> list[int]:
    runs = idset.decode_runs(text)
    if runs and runs[-1][1] > limits.CPU_NUMBER:
        raise ClusterError(f"{quote(text)} has an id above the limit of {limits.CPU_NUMBER}")
    return idset.decode(text)


def _innermost(leaf: _Leaf, resource_type: str) -> Vertex | None:
    return next((each for each in reversed(leaf.inside) if each.type == resource_type), None)


def _numbered(homes: Sequence[Vertex | None]) -> list[int]:
    """Return each core's socket or NUMA node as a number from 0, in the order of their ids."""
    given = {id(home): home.id if home else -1 for home in homes}
    numbers = {key: number for number, key in enumerate(sorted(given, key=given.__getitem__))}
    return [numbers[id(home)] for home in homes]


def _cores_below(cores: Sequence[_Leaf]) -> dict[int, list[int]]:
    """Return the cores below each container, by the container's identity."""
    below: dict[int, list[int]] = {}
    for core, leaf in enumerate(cores):
        for container in leaf.inside:
            below.setdefault(id(container), []).append(core)
    return below


def _nearest(leaf: _Leaf, below: dict[int, list[int]]) -> list[int]:
    return next((below[id(each)] for each in reversed(leaf.inside) if id(each) in below), [])


def _gpu(gpu_id: int, leaf: _Leaf, near_cores: list[int], logical: dict[int, int]) -> Gpu:
    given = dict(leaf.vertex.properties)
    with located(leaf.vertex.name):
        if (named := optional(given, "near_cores", _ids, None)) is not None:
            near_cores = [logical[core] for core in named if core in logical]
        migs = [each for each in leaf.vertex.children if each.type == "mig"]
        migs.sort(key=lambda mig: mig.id)
        slices = tuple(devices.read_slice(dict(mig.properties)) for mig in migs)
        return devices.read_gpu(gpu_id, given, near_cores, slices)


def _numa_memory(
    pools: list[_Leaf], cores: tuple[Core, ...], below: dict[int, list[int]]
) -> tuple[int, ...]:
    """Return each NUMA node's memory. A pool near several is spread evenly over them."""
    amounts = [0] * len({core.numa for core in cores})
    for pool in pools:
        numas = sorted({cores[core].numa for core in _nearest(pool, below)}) or range(len(amounts))
        with located(pool.vertex.name):
            each, rest = divmod(_bytes(pool.vertex), len(numas))
        for numa in numas:
            amounts[numa] += each
        amounts[numas[0]] += rest
    if sum(amounts) > assembly.MAX_BYTES:
        raise ClusterError(f"its memory exceeds the limit of {size.describe(assembly.MAX_BYTES)}")
    return tuple(amounts) if any(amounts) else ()


def _bytes(memory: Vertex) -> int:
    """Return the memory's size. `exact` refines one that was rounded down, unless it was edited."""
    unit = size.unit_bytes(memory.unit)
    exact = optional(dict(memory.properties), "exact", size.parse, 0)
    return exact if exact // unit == memory.size else memory.size * unit
