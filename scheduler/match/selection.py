"""Which cores and GPUs of a node are best. Every method is given enough to choose from."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import Protocol

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.match.bits import highest, lowest
from skerry.scheduler.match.layout import Domain, Layout

# With more sets of GPUs than this to compare, grow one from each GPU instead.
_MOST_SETS = 300


class Picks(Hashable, Protocol):
    """`idle` is the GPUs that nobody has, and `own` those of the slot that is being placed."""

    def domains(self, domains: list[tuple[Domain, int]], free: int, idle: int) -> None:
        """Sorts them, best first."""

    def gpus(self, layout: Layout, free: int, count: int, cores: int, wanted: int) -> int: ...

    def cores(self, layout: Layout, free: int, count: int, own: int, idle: int) -> int: ...


class ById:
    """Fluxion's way: the lowest or highest ids, within one socket if possible."""

    def __init__(self, *, high: bool) -> None:
        self._high = high
        self._take = highest if high else lowest

    def domains(self, domains: list[tuple[Domain, int]], free: int, idle: int) -> None:
        if self._high:
            domains.reverse()

    def gpus(self, layout: Layout, free: int, count: int, cores: int, wanted: int) -> int:
        for socket in self._sockets(layout):
            here = free & socket.gpus
            if here.bit_count() >= count and (cores & socket.cores).bit_count() >= wanted:
                return self._take(here, count)
        return self._take(free, count)

    def cores(self, layout: Layout, free: int, count: int, own: int, idle: int) -> int:
        for socket in self._sockets(layout):
            if not own & ~socket.gpus and (free & socket.cores).bit_count() >= count:
                return self._take(free & socket.cores, count)
        return self._take(free, count)

    def _sockets(self, layout: Layout) -> Sequence[Domain]:
        return layout.domains["socket"][:: -1 if self._high else 1]


class Nearest:
    """The way of `pack`."""

    def domains(self, domains: list[tuple[Domain, int]], free: int, idle: int) -> None:
        domains.sort(
            key=lambda item: ((item[0].gpus & idle).bit_count(), (item[0].cores & free).bit_count())
        )

    def gpus(self, layout: Layout, free: int, count: int, cores: int, wanted: int) -> int:
        best, most = 0, -1
        for gpus, near in _best_connected(layout, free, count):
            found = (near & cores).bit_count()
            if found >= wanted:
                return gpus
            if found > most:
                best, most = gpus, found
        return best

    def cores(self, layout: Layout, free: int, count: int, own: int, idle: int) -> int:
        if not own:
            return _gather(layout, free, count, idle)
        taken = 0
        for reach, sharers in _outwards(layout, own):
            here = free & reach & ~taken
            share = -(-(count - taken.bit_count()) // sharers)
            if here.bit_count() <= share:
                taken |= here
            elif reach in layout.smallest_domains:
                taken |= lowest(here, share)
            else:
                taken |= _gather(layout, here, share, idle)
            if taken.bit_count() == count:
                break
        return taken


def _gather(layout: Layout, free: int, count: int, idle: int) -> int:
    """From the fullest domain that has enough, and last of all from beside an idle GPU."""
    quiet = free & ~beside(layout, idle) if idle else free
    for pool in (free,) if quiet in (0, free) else (quiet, free):
        if pool.bit_count() < count:
            continue
        for level in layout.levels:
            best, least = 0, (False, 0, 0)
            for domain in level:
                spare = (pool & domain.cores).bit_count() - count
                if spare < 0:
                    continue
                strands_a_gpu = spare < (domain.gpus & idle).bit_count()
                cost = strands_a_gpu, max(count - (quiet & domain.cores).bit_count(), 0), spare
                if not best or cost < least:
                    best, least = pool & domain.cores, cost
            if best and level is layout.levels[0] and best & quiet in (0, best):
                return lowest(best, count)
            if best:
                return _span(layout, best, count, quiet)
    return _span(layout, free, count, quiet)


def _span(layout: Layout, free: int, count: int, quiet: int) -> int:
    """From as few domains as possible."""
    taken = 0
    for pool in (free & quiet, free & ~quiet):
        parts = [pool & domain.cores for domain in layout.levels[0]]
        for part in sorted(parts, key=int.bit_count, reverse=True):
            if part.bit_count() >= count:
                return taken | lowest(part, count)
            taken |= part
            count -= part.bit_count()
    return taken


@lru_cache(maxsize=4096)
def beside(layout: Layout, gpus: int) -> int:
    cores = 0
    for gpu in mask_ids(gpus):
        cores |= layout.near[gpu]
    return cores


@lru_cache(maxsize=4096)
def _outwards(layout: Layout, gpus: int) -> tuple[tuple[int, int], ...]:
    """Where to look for these GPUs' cores, in turn, and among how many places to divide them."""
    homes = list(dict.fromkeys(layout.near[gpu] for gpu in mask_ids(gpus)))
    near = beside(layout, gpus)
    wider = [sum(each.cores for each in level if each.cores & near) for level in layout.levels]
    return (
        *((home, len(homes) - position) for position, home in enumerate(homes)),
        *((reach, 1) for reach in dict.fromkeys([near, *wider, layout.cores])),
    )


@lru_cache(maxsize=4096)
def _best_connected(layout: Layout, free: int, count: int) -> tuple[tuple[int, int], ...]:
    """The sets of GPUs that tie for the best links, with the cores near each, best first."""
    ids = mask_ids(free)
    if comb(len(ids), count) <= _MOST_SETS:
        sets = list(combinations(ids, count))
    else:
        sets = sorted({_grown(layout, ids, seed, count) for seed in ids})
    costs = [link_cost(layout, gpus) for gpus in sets]
    least = min(costs)
    best = [gpus for gpus, cost in zip(sets, costs, strict=True) if cost == least]
    best.sort(key=lambda gpus: _loss(layout, gpus, ids))
    return tuple((to_mask(gpus), beside(layout, to_mask(gpus))) for gpus in best)


def _grown(layout: Layout, ids: list[int], seed: int, count: int) -> tuple[int, ...]:
    chosen = [seed]
    while len(chosen) < count:
        others = (gpu for gpu in ids if gpu not in chosen)
        chosen.append(min(others, key=lambda gpu: _cost(layout, [(gpu, c) for c in chosen])))
    return tuple(sorted(chosen))


def link_cost(layout: Layout, gpus: Sequence[int]) -> tuple[int, int, int]:
    return _cost(layout, list(combinations(gpus, 2)))


def _cost(layout: Layout, pairs: list[tuple[int, int]]) -> tuple[int, int, int]:
    """The slowest link matters most, then all of them, then the PCIe distance."""
    speeds = [layout.bandwidth[pair] for pair in pairs]
    return -min(speeds, default=0), -sum(speeds), sum(layout.distance[pair] for pair in pairs)


def _loss(layout: Layout, gpus: Sequence[int], free: list[int]) -> tuple[int, int, int]:
    """Keeps the largest GPUs, and the best linked sets, for jobs that need them."""
    pairs = [(gpu, other) for gpu in gpus for other in free if other not in gpus]
    return (
        sum(layout.gpu[gpu].memory or 0 for gpu in gpus) >> 32,
        max((layout.bandwidth[pair] for pair in pairs), default=0),
        sum(layout.near[gpu] == layout.near[other] for gpu, other in pairs),
    )
