"""What a job was granted. Sets of cores, GPUs and slices are integer masks."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", int, str)

# Two kinds of pool that nobody asks for by name: they come with a GPU.
UNIFIED = "gpu:unified-memory"  # bytes of the node's memory, for a GPU that has none of its own
MPS_CLIENT = "mps-client"  # under MPS each share takes one, from the pool `clients_of` its GPU


class Slot(NamedTuple):
    """The cores and devices of a grant on which one slot's tasks run."""

    label: str
    cores: int  # bit i: the core with id i
    gpus: int = 0  # bit i: the GPU with id i, whole or shared
    slices: int = 0  # bit i: the node's i-th MIG slice, counting through its GPUs in order


class Grant(NamedTuple):
    """All that a job holds on one node."""

    rank: int
    cores: int
    gpus: int = 0  # whole GPUs only
    slices: int = 0
    gpu_shares: tuple[tuple[int, int], ...] = ()  # (GPU id, bytes)
    memory: int = 0  # bytes
    exclusive: bool = False
    slots: tuple[Slot, ...] = ()  # a slot that spans nodes is listed on its first
    pools: tuple[tuple[str, int], ...] = ()  # (type, amount) of the node's own pools

    @property
    def shared_gpus(self) -> int:
        return gpus_in(self.gpu_shares)

    @property
    def node_memory(self) -> int:
        """The memory that bounds the job's processes, plus what its GPUs take of the node's."""
        return self.memory + dict(self.pools).get(UNIFIED, 0)


class Allocation(NamedTuple):
    """All that a job holds: a grant on each of its nodes, and pools above them."""

    grants: tuple[Grant, ...]  # by rank
    pools: tuple[tuple[str, int], ...] = ()  # (vertex in Cluster.graph, amount), above the nodes

    def grant_on(self, rank: int) -> Grant:
        """Return the grant on that node, which must exist."""
        return self.grants[bisect_left(self.grants, rank, key=attrgetter("rank"))]


class Restored(Allocation):
    """An allocation from the store. Its amounts may exceed what a changed machine now has."""

    __slots__ = ()


def clients_of(gpu: int) -> str:
    return f"gpu{gpu}:{MPS_CLIENT}"


def gpus_in(shares: Iterable[tuple[int, int]]) -> int:
    mask = 0
    for gpu, _ in shares:
        mask |= 1 << gpu
    return mask


def added(
    amounts: Iterable[tuple[_Key, int]], changes: Iterable[tuple[_Key, int]], sign: int = 1
) -> tuple[tuple[_Key, int], ...]:
    """Add up shares or pools, in order, leaving out those that come to nothing."""
    totals = dict(amounts)
    for key, amount in changes:
        totals[key] = totals.get(key, 0) + sign * amount
    return tuple(sorted(item for item in totals.items() if item[1]))
