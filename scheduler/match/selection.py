"""Selects the best cores and GPUs of a node. Every method is given enough to choose from.

`domains` sorts its list, best first. `idle` is the free GPUs, and `own` those of the slot.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.match.bits import highest, lowest
from skerry.scheduler.match.topology import Domain, NodeTopology

# With more sets of GPUs than this to compare, grow one from each GPU instead.
_MOST_SETS = 300


class ById:
    """Selects as Fluxion does: the lowest or highest ids, within one socket if possible."""

    def __init__(self, *, high: bool) -> None:
        self._high = high
        self._take = highest if high else lowest

    def domains(self, domains: list[tuple[Domain, int]], free: int, idle: int) -> None:
        if self._high:
            domains.reverse()

    def gpus(self, topo: NodeTopology, free: int, count: int, cores: int, wanted: int) -> int:
        for socket in self._sockets(topo):
            here = free & socket.gpus
            if here.bit_count() >= count and (cores & socket.cores).bit_count() >= wanted:
                return self._take(here, count)
        return self._take(free, count)

    def cores(self, topo: NodeTopology, free: int, count: int, own: int, idle: int) -> int:
        for socket in self._sockets(topo):
            if not own & ~socket.gpus and (free & socket.cores).bit_count() >= count:
                return self._take(free & socket.cores, count)
        return self._take(free, count)

    def _sockets(self, topo: NodeTopology) -> Sequence[Domain]:
        return topo.domains["socket"][:: -1 if self._high else 1]


class Nearest:
    """Selects for `pack`: the best linked GPUs, and the cores nearest to them."""

    def domains(self, domains: list[tuple[Domain, int]], free: int, idle: int) -> None:
        domains.sort(
            key=lambda item: ((item[0].gpus & idle).bit_count(), (item[0].cores & free).bit_count())
        )

    def gpus(self, topo: NodeTopology, free: int, count: int, cores: int, wanted: int) -> int:
        best, most = 0, -1
        for gpus, near in _best_connected(topo, free, count):
            found = (near & cores).bit_count()
            if found >= wanted:
                return gpus
            if found > most:
                best, most = gpus, found
        return best

    def cores(self, topo: NodeTopology, free: int, count: int, own: int, idle: int) -> int:
        if not own:
            return _gather(topo, free, count, idle)
        taken = 0
        for reach, sharers in _outwards(topo, own):
            here = free & reach & ~taken
            share = -(-(count - taken.bit_count()) // sharers)
            if here.bit_count() <= share:
                taken |= here
            elif reach in topo.smallest_domains:
                taken |= lowest(here, share)
            else:
                taken |= _gather(topo, here, share, idle)
            if taken.bit_count() == count:
                break
        return taken


Selector = ById | Nearest


def _gather(topo: NodeTopology, free: int, count: int, idle: int) -> int:
    """Take cores from the fullest domain that has enough, and last from beside an idle GPU."""
    quiet = free & ~beside(topo, idle) if idle else free
    for pool in (free,) if quiet in (0, free) else (quiet, free):
        if pool.bit_count() < count:
            continue
        for level in topo.levels:
            best, least = 0, (False, 0, 0)
            for domain in level:
                spare = (pool & domain.cores).bit_count() - count
                if spare < 0:
                    continue
                strands_a_gpu = spare < (domain.gpus & idle).bit_count()
                cost = strands_a_gpu, max(count - (quiet & domain.cores).bit_count(), 0), spare
                if not best or cost < least:
                    best, least = pool & domain.cores, cost
            if best and level is topo.levels[0] and best & quiet in (0, best):
                return lowest(best, count)
            if best:
                return _span(topo, best, count, quiet)
    return _span(topo, free, count, quiet)


def _span(topo: NodeTopology, free: int, count: int, quiet: int) -> int:
    """Take cores from as few domains as possible."""
    taken = 0
    for pool in (free & quiet, free & ~quiet):
        pieces = [pool & domain.cores for domain in topo.levels[0]]
        for piece in sorted(pieces, key=int.bit_count, reverse=True):
            if piece.bit_count() >= count:
                return taken | lowest(piece, count)
            taken |= piece
            count -= piece.bit_count()
    return taken


@lru_cache(maxsize=4096)
def beside(topo: NodeTopology, gpus: int) -> int:
    cores = 0
    for gpu in mask_ids(gpus):
        cores |= topo.near[gpu]
    return cores


@lru_cache(maxsize=4096)
def _outwards(topo: NodeTopology, gpus: int) -> tuple[tuple[int, int], ...]:
    """Return where to look for these GPUs' cores, in turn, and among how many places."""
    homes = list(dict.fromkeys(topo.near[gpu] for gpu in mask_ids(gpus)))
    near = beside(topo, gpus)
    wider = [sum(each.cores for each in level if each.cores & near) for level in topo.levels]
    return (
        *((home, len(homes) - position) for position, home in enumerate(homes)),
        *((reach, 1) for reach in dict.fromkeys([near, *wider, topo.cores])),
    )


@lru_cache(maxsize=4096)
def _best_connected(topo: NodeTopology, free: int, count: int) -> tuple[tuple[int, int], ...]:
    """Return the sets of GPUs that tie for the best links, each with its cores, best first."""
    ids = mask_ids(free)
    if comb(len(ids), count) <= _MOST_SETS:
        sets = list(combinations(ids, count))
    else:
        sets = sorted({_grown(topo, ids, seed, count) for seed in ids})
    costs = [link_cost(topo, gpus) for gpus in sets]
    least = min(costs)
    best = [gpus for gpus, cost in zip(sets, costs, strict=True) if cost == least]
    best.sort(key=lambda gpus: _loss(topo, gpus, ids))
    return tuple((to_mask(gpus), beside(topo, to_mask(gpus))) for gpus in best)


def _grown(topo: NodeTopology, ids: list[int], seed: int, count: int) -> tuple[int, ...]:
    chosen = [seed]
    while len(chosen) < count:
        others = (gpu for gpu in ids if gpu not in chosen)
        chosen.append(min(others, key=lambda gpu: _cost(topo, [(gpu, c) for c in chosen])))
    return tuple(sorted(chosen))


def link_cost(topo: NodeTopology, gpus: Sequence[int]) -> tuple[int, int, int]:
    return _cost(topo, list(combinations(gpus, 2)))


def _cost(topo: NodeTopology, pairs: list[tuple[int, int]]) -> tuple[int, int, int]:
    """Return a key by the slowest link, then by all links, then by the PCIe distance."""
    speeds = [topo.bandwidth[pair] for pair in pairs]
    return -min(speeds, default=0), -sum(speeds), sum(topo.distance[pair] for pair in pairs)


def _loss(topo: NodeTopology, gpus: Sequence[int], free: list[int]) -> tuple[int, int, int]:
    """Return a key that keeps the largest GPUs, and the best linked sets, for other jobs."""
    pairs = [(gpu, other) for gpu in gpus for other in free if other not in gpus]
    return (
        sum(topo.gpu[gpu].memory or 0 for gpu in gpus) >> 32,
        max((topo.bandwidth[pair] for pair in pairs), default=0),
        sum(topo.near[gpu] == topo.near[other] for gpu, other in pairs),
    )
