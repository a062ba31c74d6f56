"""What is free in a cluster."""

from collections.abc import Callable
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import BookingError, FreeResources
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.match.mix import Mix
from skerry.scheduler.model.allocation import UNIFIED, Allocation, Grant, Restored
from skerry.scheduler.model.cluster import Cluster


class Free(NamedTuple):
    """What is neither held nor withdrawn on a node, drained or not."""

    cores: int
    gpus: int  # whole: with no share on them
    slices: int
    memory: int
    shares: tuple[tuple[int, int], ...]  # (GPU id, bytes left), for each GPU that has a share
    pools: tuple[tuple[str, int], ...]
    exclusive: bool  # one job holds the whole node


class Totals(NamedTuple):
    """Counts of what is free on the available nodes."""

    nodes: int  # wholly idle
    cores: int
    gpus: int
    slices: int


class Outages(NamedTuple):
    """What is out of service. It is replaced, never changed, so `is` tells of a change."""

    nodes: int
    devices: dict[int, tuple[int, int]]  # rank -> withdrawn cores and GPUs
    memory: dict[int, int]  # rank -> withdrawn bytes


class ReadOnlyState:
    """The read-only side of a `State`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.cluster_index = ClusterIndex.of(cluster)
        self.index = self.cluster_index.unused.copy()
        self.mix = Mix(self.index, self.cluster_index.gpus, self.cluster_index.cores_beside_gpus)
        self.outages = Outages(0, {}, {})

    def copy(self) -> "State":
        twin = State.__new__(State)
        twin.cluster, twin.cluster_index = self.cluster, self.cluster_index
        twin.index, twin.outages = self.index.copy(), self.outages
        twin.mix = self.mix.copy(twin.index)
        return twin

    def emptied(self) -> "State":
        """Return the cluster with no jobs, and the same outages."""
        empty = State(self.cluster)
        empty.adopt(self.outages)
        return empty

    def is_available(self, rank: int) -> bool:
        return not self.outages.nodes >> rank & 1

    def withdrawn(self, rank: int) -> tuple[int, int]:
        return self.outages.devices.get(rank, (0, 0))

    def free(self, rank: int) -> Free:
        avail = self.index.free[rank]
        topo, memory = avail.topo, max(avail.memory, 0)
        shares = tuple(
            (gpu, min(room, memory) if topo.unified >> gpu & 1 else room)
            for gpu, room in avail.room_in_shared().items()
        )
        pools = tuple((name, max(avail.pool(name), 0)) for name in topo.sizes if name != UNIFIED)
        return Free(*avail.offered(), memory, shares, pools, avail.exclusive)

    def free_pools(self) -> dict[str, int]:
        """Return what is left of each pool above the nodes, by its vertex in the graph."""
        return dict(self.free(self.cluster_index.pool_rank).pools)

    def totals(self) -> Totals:
        index = self.index
        nodes = cores = gpus = 0
        for bucket in ascending(index.filled & index.grid.all):
            counts, size = index.grid.counts[bucket], index.nodes[bucket].bit_count()
            nodes += size * counts.idle
            cores += size * counts.cores
            gpus += size * counts.gpus
        sliced = sum(ranks for topo, ranks in self.cluster_index.ranks_of.items() if topo.slices)
        avails = (index.free[rank] for rank in ascending(sliced & ~self.outages.nodes))
        return Totals(nodes, cores, gpus, sum(avail.offered()[2].bit_count() for avail in avails))


class State(ReadOnlyState):
    """What is free, as jobs and outages change it."""

    def take(self, allocation: Allocation) -> None:
        """Book the allocation. If any of it is held, raise BookingError and change nothing."""
        self._apply(allocation, _taken_back if isinstance(allocation, Restored) else _taken, 1)

    def release(self, allocation: Allocation) -> None:
        """Free the allocation. If any of it is not held, raise BookingError and change nothing."""
        self._apply(allocation, FreeResources.release, -1)

    def set_available(self, rank: int, available: bool) -> None:
        if available != self.is_available(rank) and self.cluster_index.working_ranks >> rank & 1:
            self.outages = self.outages._replace(nodes=self.outages.nodes ^ 1 << rank)
            self.index.set_available(rank, available)

    def withdraw(self, rank: int, *, cores: int = 0, gpus: int = 0) -> None:
        """Stop offering these, and the GPUs' slices. A job that holds one keeps it."""
        out_cores, out_gpus = self.withdrawn(rank)
        self._set_withdrawn(rank, out_cores | cores, out_gpus | gpus)

    def restore(self, rank: int, *, cores: int = 0, gpus: int = 0) -> None:
        out_cores, out_gpus = self.withdrawn(rank)
        self._set_withdrawn(rank, out_cores & ~cores, out_gpus & ~gpus)

    def withdraw_memory(self, rank: int, amount: int) -> None:
        """Set how much of a node's memory is not offered. Jobs keep what they hold."""
        if amount != self.outages.memory.get(rank, 0):
            amounts = self.outages.memory | {rank: amount}
            self.outages = self.outages._replace(memory={r: n for r, n in amounts.items() if n})
            self._mark_memory(rank, amount)

    def adopt(self, outages: Outages) -> None:
        """Take out of service exactly what another state of this cluster has."""
        for rank in ascending(self.outages.nodes ^ outages.nodes):
            self.index.set_available(rank, not outages.nodes >> rank & 1)
        for rank in self.outages.devices.keys() | outages.devices.keys():
            self._mark(rank, *outages.devices.get(rank, (0, 0)))
        for rank in self.outages.memory.keys() | outages.memory.keys():
            self._mark_memory(rank, outages.memory.get(rank, 0))
        self.outages = outages

    def _apply(
        self,
        allocation: Allocation,
        change: Callable[[FreeResources, Grant], FreeResources],
        sign: int,
    ) -> None:
        grants, index = self.cluster_index.bookings(allocation), self.index
        if len(grants) == 1:
            grant = grants[0]
            avail = change(index.free[grant.rank], grant)
            if avail.topo.gpus:
                self.mix.count(grant, sign, index.free[grant.rank], avail)
            index.put(grant.rank, avail)
            return
        # A wide job has the same of many nodes that are alike, so work each such run out once.
        runs: list[tuple[list[int], Grant, FreeResources]] = []
        ranks: list[int] = []
        avails, previous, before, fields = index.free, -1, None, None
        for grant in grants:
            rank, own = grant[0], grant[1:]
            if rank <= previous:
                raise BookingError(f"listed twice, or out of order: {grant}")
            if avails[rank] is not before or own != fields:
                before, fields, ranks = avails[rank], own, []
                runs.append((ranks, grant, change(before, grant)))
            ranks.append(previous := rank)
        for ranks, grant, avail in runs:
            if avail.topo.gpus:
                self.mix.count(grant, sign * len(ranks), avails[grant.rank], avail)
            index.put_all(ranks, avail)

    def _set_withdrawn(self, rank: int, cores: int, gpus: int) -> None:
        if (cores, gpus) != self.withdrawn(rank):
            devices = self.outages.devices | {rank: (cores, gpus)}
            if not cores | gpus:
                del devices[rank]
            self.outages = self.outages._replace(devices=devices)
            self._mark(rank, cores, gpus)

    def _mark(self, rank: int, cores: int, gpus: int) -> None:
        avail = self.index.free[rank]
        self.index.put(rank, avail._replace(out_cores=cores, out_gpus=gpus))

    def _mark_memory(self, rank: int, amount: int) -> None:
        avail = self.index.free[rank]
        free = 0 if avail.exclusive else avail.memory + avail.out_memory - amount
        self.index.put(rank, avail._replace(memory=free, out_memory=amount))


def _taken(avail: FreeResources, grant: Grant) -> FreeResources:
    avail = _taken_back(avail, grant)
    has_amounts = not grant.exclusive and (grant.memory or grant.gpu_shares or grant.pools)
    if has_amounts and avail.overdrawn_by(grant):
        raise BookingError(f"more than is free: {grant}")
    return avail


def _taken_back(avail: FreeResources, grant: Grant) -> FreeResources:
    if not avail.has_devices_of(grant):
        raise BookingError(f"booked twice: {grant}")
    return avail.allocate(grant)
