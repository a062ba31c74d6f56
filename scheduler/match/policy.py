"""The match policies: the order in which nodes are tried, and the gauges that filter them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending, descending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Index, Measure
from skerry.scheduler.match.request import GPU_OR_SLICE, Amounts
from skerry.scheduler.match.selection import ById, Nearest, Selector
from skerry.scheduler.match.topology import slice_size

_MB = 20  # sizes are gauged in whole MB, rounded down on both sides, to save digits

# The ranks that are in these buckets and, unless it is None, in this set of nodes.
Order = Callable[[Index, int, int | None], Iterator[int]]
Loss = Callable[[FreeResources], float]  # what placing a job on such a node would cost the mix
IsLocal = Callable[[FreeResources], bool]
_Rivals = Iterator[tuple[int, int]]  # buckets, each with its nodes


def _fullest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    buckets &= index.filled
    if among is not None and 4 * among.bit_count() < buckets.bit_count():
        # Sorting a few nodes is quicker than looking for them in many buckets.
        places = sorted((index.bucket_of(rank), rank) for rank in ascending(among))
        yield from (rank for bucket, rank in places if buckets >> bucket & 1)
        return
    for bucket in ascending(buckets):
        if nodes := index.nodes[bucket] if among is None else index.nodes[bucket] & among:
            yield from ascending(nodes)


def fewest_nodes(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    """Order nodes as `_fullest_first` does, but by most free cores among those otherwise alike."""
    buckets &= index.filled
    width = index.grid.row
    while buckets:
        start = next(ascending(buckets)) // width * width
        row = buckets & ((1 << width) - 1) << start
        buckets ^= row
        for bucket in descending(row):
            nodes = index.nodes[bucket]
            yield from ascending(nodes if among is None else nodes & among)


def least_loss_first(
    index: Index, rivals: _Rivals, first: int, loss: Loss, is_local: IsLocal, *, has_gpus: bool
) -> Iterator[int]:
    """Yield the nodes that beat the first in line, and on which the job would be local.

    They lose less; or, for a job with GPUs that is not local on the first, they may lose more. A
    job without gets no such favour, which would strand GPUs.
    """
    avails = index.free
    if not (usual := loss(avails[first])) and is_local(avails[first]):
        return
    choices = [(usual, -1, avails[first], 0)]
    block, kind = index.grid.block, index.kind_of(first)
    for bucket, nodes in rivals:
        lost = loss(avail := avails[(nodes ^ nodes - 1).bit_length() - 1])
        # Locality alone opens no empty node.
        if lost < usual or (has_gpus and bucket // block == kind):
            choices.append((lost, bucket, avail, nodes))
    for lost, _, avail, nodes in sorted(choices):
        if not is_local(avail):
            continue
        if not nodes:  # the first in line
            return
        for rank in ascending(nodes):
            other = avails[rank]
            if other != avail and (loss(other) > lost or not is_local(other)):
                break
            yield rank


def extremes(index: Index, buckets: int, among: int) -> _Rivals:
    """Yield each row's buckets with the fewest and the most free cores.

    A loss is mostly least in one of them. Weighing only those packs as well as weighing all, and
    takes as long on any cluster.
    """
    buckets &= index.filled
    width, members = index.grid.row, index.nodes
    while buckets:
        start = (buckets.bit_length() - 1) // width * width
        row = buckets >> start
        buckets ^= row << start
        for most in True, False:
            while row:
                cores = (row if most else row & -row).bit_length() - 1
                row ^= 1 << cores
                if nodes := members[start + cores] & among:
                    yield start + cores, nodes
                    break


def freest_buckets(index: Index, buckets: int, *, gpus_first: bool) -> list[int]:
    def freedom(bucket: int) -> tuple[int, int, int]:
        counts = index.grid.counts[bucket]
        return counts.gpus if gpus_first else 0, counts.idle, counts.cores

    return sorted(ascending(buckets & index.filled), key=freedom, reverse=True)


def _freest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    for bucket in freest_buckets(index, buckets, gpus_first=False):
        nodes = index.nodes[bucket]
        yield from descending(nodes if among is None else nodes & among)


def _lowest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    return ascending(index.nodes_in(buckets) & (-1 if among is None else among))


def _highest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    return descending(index.nodes_in(buckets) & (-1 if among is None else among))


class Policy(NamedTuple):
    """How a match policy orders nodes, and selects within one."""

    order: Order
    selector: Selector
    high: bool = False
    packs: bool = False
    spreads: bool = False  # slots that name no node go by their cores' ids, whatever the node
    whole_nodes: bool = False


_LOW, _HIGH = ById(high=False), ById(high=True)
BY_NAME = {
    "pack": Policy(_fullest_first, Nearest(), packs=True),
    "first": Policy(_freest_first, _HIGH, high=True),
    "low": Policy(_lowest_first, _LOW, spreads=True),
    "high": Policy(_highest_first, _HIGH, high=True, spreads=True),
    "lonode": Policy(_lowest_first, _LOW),
    "hinode": Policy(_highest_first, _HIGH, high=True),
    "lonodex": Policy(_lowest_first, _LOW, whole_nodes=True),
    "hinodex": Policy(_highest_first, _HIGH, high=True, whole_nodes=True),
    "firstnodex": Policy(_freest_first, _HIGH, high=True, whole_nodes=True),
}


def floors(amounts: Amounts) -> list[tuple[Measure, int]]:
    """Return the gauges that a node must pass for these amounts, each with its least value."""
    found: list[tuple[Measure, int]] = []
    for (kind, size), amount in amounts.items():
        if kind == "memory":
            found.append(((_memory, ""), amount >> _MB))
        elif kind == "gpu-memory":
            found.append(((_room_on_any_gpu, ""), size >> _MB))
        elif kind == GPU_OR_SLICE:
            found.append(((_devices, ""), amount))
        elif kind == "mig" or kind.startswith("mig-"):
            found.append(((_slices, kind[4:]), amount))
        elif kind not in ("core", "gpu"):
            found.append(((_pool, kind), amount))
    return found


def preference(amounts: Amounts) -> tuple[Measure, int] | None:
    """Return the gauge by which `pack` prefers nodes, tightest first, and its least value."""
    if sizes := [size for kind, size in amounts if kind == "gpu-memory"]:
        return (_room_on_shared_gpu, ""), max(min(sizes) >> _MB, 1)
    if ("mig", 0) in amounts and not any(kind.startswith("mig-") for kind, _ in amounts):
        return (_smallest_slice, ""), 1
    return None


def _memory(avail: FreeResources, _: str) -> int:
    return max(avail.memory, 0) >> _MB


def _pool(avail: FreeResources, name: str) -> int:
    return max(avail.pool(name), 0)


def _room_on_shared_gpu(avail: FreeResources, _: str) -> int:
    return max(avail.room_in_shared().values(), default=0) >> _MB


def _room_on_any_gpu(avail: FreeResources, _: str) -> int:
    whole = (avail.topo.gpu[gpu].memory or 0 for gpu in ascending(avail.offered()[1]))
    return max(max(whole, default=0) >> _MB, _room_on_shared_gpu(avail, ""))


def _devices(avail: FreeResources, _: str) -> int:
    return avail.offered()[1].bit_count() + _slices(avail, "")


def _slices(avail: FreeResources, profile: str) -> int:
    free = (avail.topo.slice[number][1] for number in ascending(avail.offered()[2]))
    return sum(profile in ("", mig.profile) for mig in free)


def _smallest_slice(avail: FreeResources, _: str) -> int:
    free = (avail.topo.slice[number][1] for number in ascending(avail.offered()[2]))
    return min((1 + slice_size(mig) for mig in free), default=0)
