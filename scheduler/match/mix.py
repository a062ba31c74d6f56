"""The mix of GPU jobs that run, and what a node's free resources are worth to more such jobs.

To one kind of job, a node is worth the free GPUs and parts of GPUs that the kind can use, as far
as the node's free cores and memory can feed them. Its worth to the mix is the sum over the kinds,
each weighted by how many of it run. `pack` puts a job where that worth falls least. This refines
the fragmentation gradient descent of Weng and others (USENIX ATC 2023), which asks only whether
one more job fits, ignores memory, and is told the mix.

Jobs of several GPUs need nearly empty nodes, so their weight rises as those become scarce.

Sparing single GPUs spreads jobs, so that exits empty fewer nodes. So once such jobs lack empty
nodes, the mix chooses only among those with the fewest free GPUs. It stands aside altogether where
cores are scarcer than GPUs, or jobs of several GPUs hold most.

All of it follows from what is held, and is worked out in whole numbers, so a restart or a replay
chooses the same. Sizes are in MB.
"""

from bisect import bisect_left, insort
from copy import copy
from functools import lru_cache, partial
from heapq import nsmallest
from math import inf
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Counts, Index
from skerry.scheduler.match.request import CORE, DEVICE, GPU, MEMORY, Amounts
from skerry.scheduler.model.allocation import Grant

_KINDS = 32  # that count: more pack no better, and each adds to the cost of a match
# The leading bits that tell kinds apart. Shares need most, since they must add up to a GPU.
_CORE_BITS, _MEMORY_BITS, _SHARE_BITS = 4, 3, 6
_MB = 20  # as a shift
_WHOLE = 1024  # the parts in which fractions are counted
_UNFED = _WHOLE // 4  # what a GPU counts for if this kind cannot feed it: a lighter one may
_FED = _WHOLE - _UNFED
# Beside the jobs that run, one that wants a whole node is expected for this many GPUs of the
# cluster. So a node is not opened for a trifle, nor for the sake of a few GPU jobs.
_GPUS_PER_WHOLE_NODE_JOB = 2048
_MOST_PERCENT_TOGETHER = 60  # of the held GPUs. At half, the mix still packs better than the order.
_SCARCE = 2**2  # Empty nodes then have half of the free GPUs at most; see `_scarcity`.
_REMEMBERED = 4096  # of kinds, stocks and worths, at about 300 bytes each


class Kind(NamedTuple):
    """What jobs that are alike hold on one node."""

    cores: int
    memory: int
    gpus: int
    share: int  # of its one GPU, or 0 for whole ones


class Demand(NamedTuple):
    """What a request would take of one node."""

    cores: int
    memory: int
    gpus: int
    devices: int  # whole GPUs where there are any, and otherwise slices
    shares: tuple[tuple[int, int], ...]  # (size, how many), the largest first

    @classmethod
    def of(cls, amounts: Amounts, times: int = 1) -> "Demand":
        cores, memory, gpus, devices = (amounts.get(key, 0) for key in (CORE, MEMORY, GPU, DEVICE))
        shares = [(size >> _MB or 1, n * times) for (_, size), n in amounts.items() if size]
        totals = cores * times, memory * times >> _MB, gpus * times, devices * times
        return cls(*totals, tuple(sorted(shares, reverse=True)))


# All that a node's worth depends on: free cores, memory and whole GPUs, the room on each
# shared GPU in order, and the size of one GPU.
_Stock = tuple[int, int, int, tuple[int, ...], int]
_Empty = list[tuple[Counts, int]]  # the sizes of empty nodes, and how many have each
_Weights = tuple[tuple[Kind, int], ...]
_ByGpus = dict[tuple[int, int], list[tuple[int, int, int]]]  # each kind's cores, memory and weight


class Worth:
    """What free resources are worth to kinds with fixed weights."""

    def __init__(self, weights: _Weights, scarcity: int, all_gpus: int) -> None:
        self.weights, self.scarcity = weights, scarcity
        self.lacks_empty_nodes = scarcity >= _SCARCE and any(kind.gpus > 1 for kind, _ in weights)
        self._whole_node_weight = all_gpus * scarcity
        kinds: _ByGpus = {}
        for (cores, memory, gpus, share), weight in weights:
            kinds.setdefault((gpus, share), []).append((cores, memory, weight))
        # A thousandth of a GPU for each job. Smaller differences are ties.
        self._step = _WHOLE * sum(weight for _, weight in weights) or 1
        of = partial(_worth, kinds)
        self._of = lru_cache(_REMEMBERED)(of) if kinds else of  # Each new state has none.

    def loss(self, demand: Demand, avail: FreeResources) -> float:
        """Return how far the node's worth would fall, which is infinite if it has too little."""
        before, opening = _stock(avail)
        if (after := _without(before, demand)) is None:
            return inf
        return (
            opening * self._whole_node_weight + self._of(before) - self._of(after)
        ) // self._step


def _worth(by_gpus: _ByGpus, stock: _Stock) -> int:
    cores, memory, whole, rooms, size = stock
    worth = 0
    for (gpus, share), kinds in by_gpus.items() if whole or rooms else ():
        if not share:
            jobs, usable = whole // gpus, whole * _WHOLE
        elif share <= size:
            jobs, usable = size // share * whole, size * whole
            for room in rooms:
                if room >= share:
                    jobs += room // share
                    usable += room
            usable = usable * _WHOLE // size
        else:
            continue
        if not jobs:
            continue
        cores_each, memory_each, weighted = cores * _FED // jobs, memory * _FED // jobs, 0
        for its_cores, its_memory, weight in kinds:
            if its_cores <= cores and its_memory <= memory:
                fed = cores_each // its_cores
                if memory_each < fed * its_memory:
                    fed = memory_each // its_memory
                weighted += weight * (_UNFED + fed if fed < _FED else _WHOLE)
        worth += weighted * usable
    return worth


class Mix:
    """How many grants of each kind are held in one state, whose index this is."""

    def __init__(self, index: Index, gpus: int, cores: int) -> None:
        """Only the cores of nodes with GPUs count."""
        self.counts: dict[Kind, int] = {}
        self._index, self._cores, self._held_cores = index, cores, 0
        self._gpus = self._unheld = gpus
        self._together = 0  # GPUs in grants of several
        self._commonest: list[tuple[int, Kind]] | None = None  # as `_standing` gives them
        self._worth = Worth((), 1, gpus)
        self._grounds: object = None  # all that `_worth` was made from

    def copy(self, index: Index) -> "Mix":
        twin = copy(self)
        twin.counts, twin._index = self.counts.copy(), index
        return twin

    @property
    def stands_aside(self) -> bool:
        """Whether the fullest node is the better choice."""
        held = self._gpus - self._unheld
        if 100 * self._together > _MOST_PERCENT_TOGETHER * held:
            return True
        return self._held_cores * self._gpus > held * self._cores

    def count(self, grant: Grant, times: int, before: FreeResources, after: FreeResources) -> None:
        """Count a grant on so many GPU nodes that are alike. A release is negative."""
        self._held_cores += grant.cores.bit_count() * times
        if not (grant.gpus or grant.gpu_shares):
            return
        self._unheld += (after.gpus.bit_count() - before.gpus.bit_count()) * abs(times)
        kind = _kind(
            grant.cores.bit_count(), grant.memory, grant.gpus.bit_count(), grant.gpu_shares
        )
        if kind.gpus > 1:
            self._together += kind.gpus * times
        was = self.counts.pop(kind, 0)
        if now := was + times:
            self.counts[kind] = now
        commonest = self._commonest
        if commonest is None or was.bit_length() == now.bit_length():
            return
        if len(commonest) < _KINDS or _standing(kind, max(was, now)) <= commonest[-1]:
            self._commonest = None

    def worth(self) -> Worth:
        """Return the present weights. They are powers of two, so that they seldom change."""
        if self._commonest is None:
            self._commonest = nsmallest(_KINDS, map(_standing, self.counts, self.counts.values()))
        index, empty = self._index, []
        for bucket in ascending(index.filled & index.grid.idle):
            empty.append((index.grid.counts[bucket], _leading(index.nodes[bucket].bit_count(), 3)))
        if (grounds := (self._commonest, _leading(self._unheld, 3), empty)) != self._grounds:
            self._grounds, weights = grounds, _weights(*grounds)
            scarcity = _scarcity(0, 1, *grounds[1:])
            if (weights, scarcity) != (self._worth.weights, self._worth.scarcity):
                self._worth = Worth(weights, scarcity, self._gpus)
        return self._worth


def _weights(commonest: list[tuple[int, Kind]], unheld: int, empty: _Empty) -> _Weights:
    weights = []
    for standing, kind in commonest:
        scarcity = _scarcity(kind.cores, kind.gpus, unheld, empty) if kind.gpus > 1 else 1
        weights.append((kind, -standing // kind.gpus * scarcity))
    return tuple(weights)


def _scarcity(cores: int, gpus: int, unheld: int, empty: _Empty) -> int:
    """Return the square of how many GPUs are free, for each on an empty node that is this large."""
    on_empty = gpus
    for counts, nodes in empty:
        if counts.cores >= cores and counts.gpus >= gpus:
            on_empty += nodes * counts.gpus
    return _leading(unheld**2 // on_empty**2, 1) or 1


def _standing(kind: Kind, count: int) -> tuple[int, Kind]:
    """Return a key that puts first the kinds that use the most GPUs."""
    return -_leading(count, 1) * kind.gpus, kind


def _leading(number: int, bits: int) -> int:
    """Round down to so many significant bits."""
    dropped = max(number.bit_length() - bits, 0)
    return number >> dropped << dropped


@lru_cache(_REMEMBERED)
def _kind(cores: int, memory: int, gpus: int, shares: tuple[tuple[int, int], ...]) -> Kind:
    share = 0
    if not gpus:  # Shares of several GPUs stand for a job of one.
        gpus, share = 1, _leading(max(size for _, size in shares) >> _MB, _SHARE_BITS) or 1
        cores, memory = cores // len(shares), memory // len(shares)
    return Kind(
        _leading(cores, _CORE_BITS) or 1, _leading(memory >> _MB, _MEMORY_BITS), gpus, share
    )


@lru_cache(_REMEMBERED)
def _stock(avail: FreeResources) -> tuple[_Stock, int]:
    """Return the node's stock, and its worth to jobs that want a whole node, at a weight of 1."""
    cores, gpus, _ = avail.offered()
    rooms = tuple(sorted(room >> _MB for room in avail.room_in_shared().values()))
    size = max((gpu.memory or 0 for gpu in avail.topo.gpu.values()), default=0) >> _MB
    stock = cores.bit_count(), max(avail.memory, 0) >> _MB, gpus.bit_count(), rooms, size
    return stock, avail.idle * gpus.bit_count() * _WHOLE**2 // _GPUS_PER_WHOLE_NODE_JOB


def _without(stock: _Stock, demand: Demand) -> _Stock | None:
    """Return what is left, if there is enough. A share goes to the fullest GPU that has room."""
    cores, memory, whole, rooms, size = stock
    its_cores, its_memory, gpus, devices, shares = demand
    if its_cores > cores or its_memory > memory or gpus > whole:
        return None
    whole = max(whole - gpus - devices, 0) if devices else whole - gpus
    if shares:
        left = list(rooms)
        for share, count in shares:
            while count:
                if (fullest := bisect_left(left, share)) < len(left):
                    room = left.pop(fullest)
                elif whole and share <= size:
                    room, whole = size, whole - 1
                else:
                    return None
                taken = min(count, room // share)
                insort(left, room - taken * share)
                count -= taken
        rooms = tuple(left)
    return cores - its_cores, memory - its_memory, whole, rooms, size
