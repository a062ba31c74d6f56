"""A cluster's graph, compiled once for every state and matcher that works on it."""

from weakref import WeakKeyDictionary

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Grid, Index
from skerry.scheduler.match.layout import Layout
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster, Pool, Region
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.shape import Shape

_SITES: "WeakKeyDictionary[Cluster, Site]" = WeakKeyDictionary()


class Site:
    """The pools above the nodes are booked like one more node, without cores, at rank `commons`."""

    def __init__(self, cluster: Cluster) -> None:
        self.nodes = cluster.nodes
        self.regions = cluster.regions
        self.commons = len(cluster.nodes)
        self.everyone = cluster.working_ranks
        layouts = {shape: Layout(shape) for shape in dict.fromkeys(cluster.shapes)}
        self.ranks_of = dict.fromkeys(layouts.values(), 0)
        for rank, shape in enumerate(cluster.shapes):
            self.ranks_of[layouts[shape]] |= 1 << rank
        self.ranks_of = {layout: ranks for layout, ranks in self.ranks_of.items() if layout.cores}
        self.node_pools = {pool.type: pool for shape in layouts for pool in shape.pools}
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
        unused = {shape: FreeResources.unused(layout) for shape, layout in layouts.items()}
        stocks = [unused[shape] for shape in cluster.shapes]
        stocks.append(FreeResources.unused(Layout(Shape(Inventory(()), tuple(amounts)))))
        self.grid = Grid(list(layouts.values()))
        self.unused = Index(self.grid, stocks)
        for rank in ascending((2 << self.commons) - 1 & ~self.everyone):
            self.unused.set_available(rank, False)

    @staticmethod
    def of(cluster: Cluster) -> "Site":
        if cluster not in _SITES:
            _SITES[cluster] = Site(cluster)
        return _SITES[cluster]

    def bookings(self, allocation: Allocation) -> tuple[Grant, ...]:
        if allocation.pools:
            return (*allocation.grants, Grant(self.commons, 0, pools=allocation.pools))
        return allocation.grants
