"""The indexes that find the nodes worth trying, without looking at the others.

Every node is in one bucket, by (has GPUs, idle, free GPUs, free cores). Buckets are numbered in
that order, which is the order that `pack` wants, and a set of buckets is an integer too. Amounts
would make too many buckets, so each has a `Gauge`, kept only once a request has asked for it.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.column import at_least
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.topology import NodeTopology
from skerry.scheduler.model.allocation import Allocation, Grant, Restored
from skerry.scheduler.model.cluster import Cluster, Pool, Region, Shape
from skerry.scheduler.model.inventory import Inventory

# A function of free resources that is never negative, and its second argument.
Measure = tuple[Callable[[FreeResources, str], int], str]
_SIZES = 1024  # of request, whose buckets are remembered


class Counts(NamedTuple):
    """What the nodes of one bucket have free."""

    has_gpus: bool
    idle: bool
    gpus: int
    cores: int


class Grid:
    """The numbering of buckets. A row is the buckets that differ only in free cores."""

    def __init__(self, topologies: Sequence[NodeTopology]) -> None:
        self.row = 1 + max((topo.cores.bit_count() for topo in topologies), default=0)
        rows = 1 + max((topo.gpus.bit_count() for topo in topologies), default=0)
        self.block = self.row * rows
        self.counts = [
            Counts(has_gpus, idle, gpus, cores)
            for has_gpus in (False, True)
            for idle in (False, True)
            for gpus in range(rows)
            for cores in range(self.row)
        ]
        self.unavailable = len(self.counts)  # the bucket of drained nodes, which nobody wants
        self.all = (1 << self.unavailable) - 1
        self.idle = ((1 << self.block) - 1) * (1 << self.block | 1 << 3 * self.block)
        self.at_least = lru_cache(_SIZES)(self._at_least)
        self.with_room = self.at_least(1, 0, idle=False) | self.idle

    def bucket_of(self, avail: FreeResources) -> int:
        topo, cores, gpus, _, _, _, _, _, out_cores, out_gpus, _ = avail
        block = (2 if topo.gpu else 0) + (cores == topo.cores and avail.idle)
        row = (gpus & ~out_gpus).bit_count()
        return block * self.block + row * self.row + (cores & ~out_cores).bit_count()

    def _at_least(self, cores: int, gpus: int, *, idle: bool) -> int:
        if cores >= self.row:
            return 0
        row = (1 << self.row) - (1 << cores)
        block = sum(row << start for start in range(gpus * self.row, self.block, self.row))
        return sum(block << number * self.block for number in ((1, 3) if idle else range(4)))


class Gauge:
    """A bit-sliced index: one number for each node, held as a set of nodes for each digit."""

    def __init__(self, measure: Measure, avails: Sequence[FreeResources]) -> None:
        self._measure = measure
        self._digits: list[int] = []
        self.stale: dict[int, FreeResources] = {}  # by rank: what the digits still describe
        alike: dict[FreeResources, int] = {}
        for rank, avail in enumerate(avails):
            alike[avail] = alike.get(avail, 0) | 1 << rank
        for avail, nodes in alike.items():
            self._flip(measure[0](avail, measure[1]), nodes)

    def copy(self) -> "Gauge":
        twin = copy(self)
        twin._digits, twin.stale = self._digits.copy(), self.stale.copy()
        return twin

    def refresh(self, avails: Sequence[FreeResources]) -> None:
        read, argument = self._measure
        for rank, before in self.stale.items():
            self._flip(read(before, argument) ^ read(avails[rank], argument), 1 << rank)
        self.stale.clear()

    def at_least(self, number: int, nodes: int) -> int:
        return at_least(self._digits, number, nodes)

    def least_first(self, nodes: int) -> Iterator[int]:
        """Yield the nodes in sets of equal number, the least first."""
        while nodes:
            least = nodes
            for digit in reversed(self._digits):
                least = (least ^ least & digit) or least
            yield least
            nodes ^= least

    def _flip(self, digits: int, nodes: int) -> None:
        self._digits += [0] * (digits.bit_length() - len(self._digits))
        for place in ascending(digits):
            self._digits[place] ^= nodes


class Index:
    """The free resources of every node, sorted into buckets."""

    def __init__(self, grid: Grid, avails: list[FreeResources]) -> None:
        self.grid = grid
        self.free = avails
        self.nodes = [0] * (grid.unavailable + 1)  # by bucket
        self.filled = 0  # the buckets that have a node
        self._buckets = [grid.bucket_of(avail) for avail in avails]
        self._gauges: dict[Measure, Gauge] = {}
        for rank, bucket in enumerate(self._buckets):
            self.nodes[bucket] |= 1 << rank
            self.filled |= 1 << bucket

    def copy(self) -> "Index":
        twin = copy(self)
        twin.free, twin.nodes = self.free.copy(), self.nodes.copy()
        twin._buckets = self._buckets.copy()
        twin._gauges = {measure: gauge.copy() for measure, gauge in self._gauges.items()}
        return twin

    def put(self, rank: int, avail: FreeResources) -> None:
        if self._gauges:
            for gauge in self._gauges.values():
                gauge.stale.setdefault(rank, self.free[rank])
        self.free[rank] = avail
        if self._buckets[rank] != self.grid.unavailable:
            self._move(rank, self.grid.bucket_of(avail))

    def put_all(self, ranks: list[int], avail: FreeResources) -> None:
        """Do as `put` for each of the nodes, which must have equal free resources now."""
        avails, buckets, grid = self.free, self._buckets, self.grid
        for gauge in self._gauges.values():
            for rank in ranks:
                gauge.stale.setdefault(rank, avails[rank])
        before, after = grid.bucket_of(avails[ranks[0]]), grid.bucket_of(avail)
        moved, base = 0, min(ranks)
        for rank in ranks:
            avails[rank] = avail
            if buckets[rank] == before:  # not drained
                buckets[rank] = after
                moved |= 1 << rank - base
        if moved:
            self._shift(moved << base, before, after)

    def bucket_of(self, rank: int) -> int:
        return self._buckets[rank]

    def kind_of(self, rank: int) -> int:
        """Return the node's block of buckets: whether it has GPUs, and whether it is idle."""
        return self._buckets[rank] // self.grid.block

    def set_available(self, rank: int, available: bool) -> None:
        grid = self.grid
        self._move(rank, grid.bucket_of(self.free[rank]) if available else grid.unavailable)

    @property
    def unavailable(self) -> int:
        return self.nodes[self.grid.unavailable]

    @property
    def is_full(self) -> bool:
        """Whether no node has a free core or is idle, so that no request can fit."""
        return not self.filled & self.grid.with_room

    def gauge(self, measure: Measure) -> Gauge:
        gauge = self._gauges.get(measure)
        if gauge is None:
            gauge = self._gauges[measure] = Gauge(measure, self.free)
        gauge.refresh(self.free)
        return gauge

    def nodes_in(self, buckets: int) -> int:
        nodes = 0
        for bucket in ascending(buckets & self.filled):
            nodes |= self.nodes[bucket]
        return nodes

    def _move(self, rank: int, bucket: int) -> None:
        before = self._buckets[rank]
        if before != bucket:
            self._buckets[rank] = bucket
            self._shift(1 << rank, before, bucket)

    def _shift(self, moved: int, before: int, bucket: int) -> None:
        nodes = self.nodes
        nodes[before] ^= moved
        if not nodes[before]:
            self.filled ^= 1 << before
        if nodes[bucket]:
            nodes[bucket] |= moved
        else:
            nodes[bucket] = moved
            self.filled |= 1 << bucket


_CLUSTER_INDEXES: "WeakKeyDictionary[Cluster, ClusterIndex]" = WeakKeyDictionary()


class ClusterIndex:
    """A cluster's graph, compiled once for every state and matcher that works on it.

    The pools above the nodes are booked like one more node, without cores, at `pool_rank`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.nodes = cluster.nodes
        self.regions = cluster.regions
        self.pool_rank = len(cluster.nodes)
        self.working_ranks = cluster.working_ranks
        topologies = {shape: NodeTopology(shape) for shape in dict.fromkeys(cluster.shapes)}
        self.ranks_of = dict.fromkeys(topologies.values(), 0)
        for rank, shape in enumerate(cluster.shapes):
            self.ranks_of[topologies[shape]] |= 1 << rank
        self.ranks_of = {topo: ranks for topo, ranks in self.ranks_of.items() if topo.cores}
        self.gpus = sum(
            t.gpus.bit_count() * ranks.bit_count() for t, ranks in self.ranks_of.items()
        )
        self.cores_beside_gpus = sum(
            t.cores.bit_count() * ranks.bit_count() for t, ranks in self.ranks_of.items() if t.gpus
        )
        self.node_pools = {pool.type: pool for shape in topologies for pool in shape.pools}
        self.region_types = {region.group.type for region in self.regions}
        self.shared_pools: dict[str, Pool] = {}  # one of each type
        self.pool_homes: dict[str, dict[str, Region]] = {}  # type -> vertex -> its parent
        amounts = []
        for region in self.regions:
            for pool in region.group.pools:
                vertex = f"{region.path}:{pool.type}"
                self.shared_pools[pool.type] = pool
                self.pool_homes.setdefault(pool.type, {})[vertex] = region
                amounts.append(Pool(vertex, pool.amount))
        unused = {shape: FreeResources.unused(topo) for shape, topo in topologies.items()}
        avails = [unused[shape] for shape in cluster.shapes]
        avails.append(FreeResources.unused(NodeTopology(Shape(Inventory(()), tuple(amounts)))))
        self.grid = Grid(list(topologies.values()))
        self.unused = Index(self.grid, avails)
        for rank in ascending((2 << self.pool_rank) - 1 & ~self.working_ranks):
            self.unused.set_available(rank, False)

    @staticmethod
    def of(cluster: Cluster) -> "ClusterIndex":
        if cluster not in _CLUSTER_INDEXES:
            _CLUSTER_INDEXES[cluster] = ClusterIndex(cluster)
        return _CLUSTER_INDEXES[cluster]

    def bookings(self, allocation: Allocation) -> tuple[Grant, ...]:
        grants = allocation.grants
        if type(allocation) is Restored:
            # A job may have lost all its hardware on a node, which still must not be given whole.
            grants = tuple(map(_never_empty, grants))
        if allocation.pools:
            return (*grants, Grant(self.pool_rank, 0, pools=allocation.pools))
        return grants


def _never_empty(grant: Grant) -> Grant:
    if grant.cores or grant.exclusive:
        return grant
    return grant._replace(pools=(*grant.pools, ("(stranded)", 1)))
