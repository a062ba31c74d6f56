"""From the vertices below a JGF node to its inventory and pools.

Position gives locality: a GPU or a memory pool is near the cores below its closest ancestor that
has any. Without `numanode` vertices each socket is one NUMA node. Caches and other containers
are looked through, and a leaf of any other type is a pool.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from skerry.jobspec import idset, limits, size
from skerry.jobspec.wording import quote, suggestion
from skerry.scheduler.graph import assembly, jgf_devices
from skerry.scheduler.graph.fields import located, optional
from skerry.scheduler.graph.jgf_vertices import Vertex
from skerry.scheduler.model.cluster import ClusterError, Pool
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

_CONTAINERS = ("socket", "numanode", "cache", "group")


class _Part(NamedTuple):
    vertex: Vertex
    inside: tuple[Vertex, ...]  # its ancestors below the node, outermost first


def likeness(node: Vertex) -> Hashable:
    """Equal for nodes whose insides are equal."""
    return tuple(
        [
            (each.type, each.id, each.size, each.unit, each.properties, likeness(each))
            for each in node.children
        ]
    )


def pool_of(leaf: Vertex) -> Pool:
    return Pool(assembly.name(leaf.type), leaf.size, leaf.unit or None)


def read_node(node: Vertex) -> tuple[Inventory, tuple[Pool, ...]]:
    parts: dict[str, list[_Part]] = defaultdict(list)
    for part in _parts(node, ()):
        parts[part.vertex.type].append(part)
    warnings: list[str] = []
    core_parts = _by_id(parts.pop("core", []), warnings)
    warnings += assembly.renumbering(list(core_parts))
    cores = _cores(core_parts)
    below = _cores_below(list(core_parts.values()))
    logical = {given: core for core, given in enumerate(core_parts)}
    gpus = tuple(
        _gpu(gpu_id, part, _nearest(part, below), logical)
        for gpu_id, part in _by_id(parts.pop("gpu", []), warnings).items()
    )
    jgf_devices.refuse_repeats(gpus)
    memory = _numa_memory(parts.pop("memory", []), cores, below)
    for resource_type in filter(assembly.is_built_in, parts):
        raise ClusterError(
            f"a {quote(resource_type)} vertex cannot stand there; "
            + suggestion(resource_type, ("socket", "numanode", "core", "gpu", "memory"))
        )
    pools = assembly.summed(pool_of(part.vertex) for same in parts.values() for part in same)
    return Inventory(cores, gpus, memory, warnings=tuple(warnings)), pools


def _parts(parent: Vertex, inside: tuple[Vertex, ...]) -> Iterator[_Part]:
    for vertex in parent.children:
        if vertex.type in _CONTAINERS or (vertex.children and _is_transparent(vertex)):
            yield from _parts(vertex, (*inside, vertex))
        else:
            yield _Part(vertex, inside)


def _is_transparent(vertex: Vertex) -> bool:
    return not assembly.is_built_in(vertex.type)


def _by_id(parts: list[_Part], warnings: list[str]) -> dict[int, _Part]:
    """Cores or GPUs by ascending id, one entry each even where a vertex stands for several."""
    if not parts:
        return {}
    noun = parts[0].vertex.type
    if sum(part.vertex.size for part in parts) > assembly.MAX_PER_NODE:
        raise ClusterError(f"it has more than the limit of {assembly.MAX_PER_NODE:,} {noun}s")
    units = [part for part in parts for _ in range(part.vertex.size)]
    by_id = {part.vertex.id: part for part in units}
    if len(by_id) == len(units) and all(0 <= each <= limits.CPU_NUMBER for each in by_id):
        return {each: by_id[each] for each in sorted(by_id)}
    warnings.append(
        f"the file's {noun} ids repeat within a node or lie outside 0-{limits.CPU_NUMBER}, "
        f"so its {noun}s are numbered from 0 here"
    )
    units.sort(key=lambda part: [each.id for each in (*part.inside, part.vertex)])
    return dict(enumerate(units))


def _cores(parts: dict[int, _Part]) -> tuple[Core, ...]:
    sockets = [_innermost(part, "socket") for part in parts.values()]
    numas = [_innermost(part, "numanode") for part in parts.values()]
    numas = [numa or socket for numa, socket in zip(numas, sockets, strict=True)]
    homes = zip(parts.items(), _numbered(sockets), _numbered(numas), strict=True)
    return tuple(
        Core(core, _cpus(part.vertex) or (given,), socket, numa)
        for core, ((given, part), socket, numa) in enumerate(homes)
    )


def _cpus(core: Vertex) -> tuple[int, ...]:
    with located(core.name):
        return tuple(optional(dict(core.properties), "cpus", _ids, ()))


def _ids(text: str) -> list[int]:
    runs = idset.decode_runs(text)
    if runs and runs[-1][1] > limits.CPU_NUMBER:
        raise ClusterError(f"{quote(text)} has an id above the limit of {limits.CPU_NUMBER}")
    return idset.decode(text)


def _innermost(part: _Part, resource_type: str) -> Vertex | None:
    return next((each for each in reversed(part.inside) if each.type == resource_type), None)


def _numbered(homes: Sequence[Vertex | None]) -> list[int]:
    """Each core's socket or NUMA node as a number from 0, in the order of their own ids."""
    given = {id(home): home.id if home else -1 for home in homes}
    numbers = {key: number for number, key in enumerate(sorted(given, key=given.__getitem__))}
    return [numbers[id(home)] for home in homes]


def _cores_below(cores: Sequence[_Part]) -> dict[int, list[int]]:
    """By the identity of each container."""
    below: dict[int, list[int]] = {}
    for core, part in enumerate(cores):
        for container in part.inside:
            below.setdefault(id(container), []).append(core)
    return below


def _nearest(part: _Part, below: dict[int, list[int]]) -> list[int]:
    return next((below[id(each)] for each in reversed(part.inside) if id(each) in below), [])


def _gpu(gpu_id: int, part: _Part, near_cores: list[int], logical: dict[int, int]) -> Gpu:
    given = dict(part.vertex.properties)
    with located(part.vertex.name):
        if (named := optional(given, "near_cores", _ids, None)) is not None:
            near_cores = [logical[core] for core in named if core in logical]
        pieces = [each for each in part.vertex.children if each.type == "mig"]
        pieces.sort(key=lambda piece: piece.id)
        slices = tuple(jgf_devices.read_slice(dict(piece.properties)) for piece in pieces)
        return jgf_devices.read_gpu(gpu_id, given, near_cores, slices)


def _numa_memory(
    pools: list[_Part], cores: tuple[Core, ...], below: dict[int, list[int]]
) -> tuple[int, ...]:
    """A pool that is near several NUMA nodes is spread evenly over them."""
    amounts = [0] * len({core.numa for core in cores})
    for pool in pools:
        numas = sorted({cores[core].numa for core in _nearest(pool, below)}) or range(len(amounts))
        with located(pool.vertex.name):
            share, rest = divmod(_bytes(pool.vertex), len(numas))
        for numa in numas:
            amounts[numa] += share
        amounts[numas[0]] += rest
    if sum(amounts) > assembly.MAX_BYTES:
        raise ClusterError(f"its memory exceeds the limit of {size.describe(assembly.MAX_BYTES)}")
    return tuple(amounts) if any(amounts) else ()


def _bytes(memory: Vertex) -> int:
    """The `exact` property refines a size that was rounded down, unless the size was edited."""
    unit = size.unit_bytes(memory.unit)
    exact = optional(dict(memory.properties), "exact", size.parse, 0)
    return exact if exact // unit == memory.size else memory.size * unit
