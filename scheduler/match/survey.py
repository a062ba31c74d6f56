"""Which nodes can take a unit, by counts in a census instead of a placement on each.

Counts decide for a unit that names one kind of device, and lies anywhere on its node or wholly in
sockets, NUMA nodes or the like. For any other, they only rule nodes out, and the unit is placed on
one node of each kind that is left. For a unit of GPUs and shares, counts also tell the kinds apart.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.census import Census, Stock
from skerry.scheduler.match.chunk import Chunk
from skerry.scheduler.match.column import ZERO, Column, best_of
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.placement import TOO_INTRICATE, Placement
from skerry.scheduler.match.request import (
    CORE,
    GPU,
    MEMORY,
    MIG,
    NodeRequest,
    RequestVertex,
    is_any_device,
)
from skerry.scheduler.match.shortfall import domains_for, wanted_of
from skerry.scheduler.match.topology import Domain, NodeTopology

_Needs = list[tuple[Column, int]]  # each with the least that will do
_FEW = 8  # nodes of one shape, on which placing is quicker than counting in each domain
_MOST_LOADS = 16  # With more, nearly every node is a kind of its own.


class Survey:
    """One unit's verdicts on some nodes. `fitting` and `intricate` are sets of them."""

    def __init__(self, chunk: Chunk, unit: NodeRequest, nodes: int, census: Census) -> None:
        self._chunk, self._unit, self._census = chunk, unit, census
        self.stock = Stock(census, unit.options)
        self._needs: _Needs = []
        self._places: list[_Places] = []
        self._placed: list[tuple[FreeResources, int]] = []  # those that a placement has refused
        # On unified memory, what a GPU takes of the node's memory is none of the unit's amounts.
        doubtful = census.censuses.unified if unit.vertex.needs_devices else 0
        for key, wanted in wanted_of(unit.vertex.total).items():
            self._needs += (needs := _needs_for(self.stock, key, wanted))
            if key[0] == "gpu-memory" and unit.options.mps:  # Clients alone may be lacking.
                doubtful |= _passing(needs, nodes) & ~self.stock.of(key).at_least(wanted, nodes)
        offered = nodes & census.idle if unit.exclusive else nodes
        doubtful &= offered
        passing = _passing(self._needs, offered ^ doubtful)
        self._short = nodes ^ passing ^ doubtful
        self.fitting = self._counted = self._count(passing)
        self.intricate = 0
        passing &= ~reduce(or_, (each.nodes for each in self._places), self.fitting)
        by_gpus = self._by_gpus(passing)
        self._sorted = sum(by_gpus)
        kinds = ((census.free[next(ascending(ranks))], ranks) for ranks in by_gpus)
        for avail, ranks in chain(kinds, self.kinds(doubtful | passing ^ self._sorted)):
            if isinstance(verdict := chunk.context.place(unit, avail), Placement):
                self.fitting |= ranks
            else:
                self._placed.append((avail, ranks))
                self.intricate |= ranks if verdict is TOO_INTRICATE else 0

    def kinds(self, nodes: int) -> Iterable[tuple[FreeResources, int]]:
        """Return free resources that get the nodes' verdicts, each with those it stands for."""
        return self._census.kinds(nodes, cache(partial(_representative, unit=self._unit)))

    def closest(self, nodes: int) -> Iterator[tuple[FreeResources, int]]:
        """Yield those of some refused nodes that may be the closest, or have most of something."""
        census, short, best = self._census, nodes & self._short, 0
        if self._unit.exclusive:
            for ranks in self._chunk.context.cluster_index.ranks_of.values():
                best |= _first(census.unheld_cores.greatest(short & ranks)[1])
        else:
            best = best_of(short, self._needs)
        for places in self._places:
            best |= places.closest(nodes & places.nodes)
        yield from ((census.free[rank], 1 << rank) for rank in ascending(best))
        yield from ((avail, ranks & nodes) for avail, ranks in self._placed if ranks & nodes)

    def room(self, limit: int) -> int:
        """Return how many units the nodes can take in all; beyond the limit, no fewer than that."""
        if self._chunk.one_per_node or self.fitting.bit_count() >= limit or not self.fitting:
            return self.fitting.bit_count()
        counted, room = self._counted if self._unit.vertex.total else 0, 0
        if counted:
            copies = self.stock.copies(self._unit.vertex.total)
            for places in self._places:
                copies = copies.replaced(places.nodes, copies.lesser(places.units))
            room = copies.total(counted)
        nodes, units = self.fitting & self._sorted, 1  # Those take at least so many.
        while nodes and room < limit and _loads(more := self._chunk.request(units + 1)):
            fitting = Survey(self._chunk, more, nodes, self._census).fitting
            room, nodes, units = room + units * (nodes ^ fitting).bit_count(), fitting, units + 1
        for avail, ranks in self.kinds(self.fitting & ~self._sorted ^ counted | nodes):
            if room >= limit:
                break
            room += self._chunk.most(avail, limit)[0] * ranks.bit_count()
        return room

    def _by_gpus(self, passing: int) -> list[int]:
        """Return sets of nodes, with enough in all, that differ in nothing that the unit needs."""
        if not (passing and (loads := _loads(self._unit))):
            return []
        stock, total = self.stock, self._unit.vertex.total
        shares = sum(count for (kind, _), count in total.items() if kind == "gpu-memory")
        sets = [passing := stock.with_clients(shares, passing)]
        counts = (column for load in loads for column in stock.gpus_with(load, passing))
        for digit in (digit for column in (stock.of(GPU), *counts) for digit in column.digits):
            sets = [part for each in sets for part in (each & digit, each & ~digit) if part]
        return list(filter(None, sets))

    def _count(self, passing: int) -> int:
        """Return those of the nodes with enough in all on which counts show that the unit fits."""
        vertex = self._unit.vertex
        if not (passing and _has_plain_devices(vertex)):
            return 0
        if not vertex.confined:
            return passing
        (inner, count), fitting = vertex.confined[0], 0
        inside = {key: amount * count for key, amount in inner.total.items()}
        if vertex.confined[1:] or inner.confined or not inside or inside != vertex.total:
            return 0
        passing &= ~self._census.degraded if inner.exclusive else -1
        for topo, ranks in self._chunk.context.cluster_index.ranks_of.items():
            if (nodes := ranks & passing).bit_count() > _FEW:
                domains = domains_for(inner, topo, topo.node)
                if _are_apart(domains, are_taken_whole=inner.exclusive):
                    self._places.append(_Places.of(self.stock, inner, count, topo, domains, nodes))
                    fitting |= self._places[-1].units.at_least(1, nodes)
        return fitting


class _Places(NamedTuple):
    """What the domains of nodes of one shape have for a confined vertex."""

    nodes: int
    needs: list[list[_Needs]]  # by domain, and then by amount in the order that a shortfall takes
    room: Column  # for how many such vertices
    wanted: int  # of them, by one unit
    units: Column

    @classmethod
    def of(
        cls,
        stock: Stock,
        vertex: RequestVertex,
        wanted: int,
        topo: NodeTopology,
        domains: Sequence[Domain],
        nodes: int,
    ) -> "_Places":
        amounts = sorted(vertex.total.items(), key=lambda item: item[0] == CORE)
        needs, room = [], ZERO
        for domain in domains:
            there = stock.within(domain)
            needs.append([_needs_for(there, key, amount) for key, amount in amounts])
            copies = there.copies(vertex.total)
            if not vertex.local:  # No socket or NUMA node counts twice.
                offered = nodes & stock.census.idle_in(domain, topo) if vertex.exclusive else nodes
                copies = Column([copies.at_least(1, offered)])
            room += copies
        most = room
        if vertex.exclusive and domains and domains[0].memory:  # Each comes with its memory.
            most = room.lesser(stock.of(MEMORY) // domains[0].memory)
        return cls(nodes, needs, room, wanted, most // wanted)

    def closest(self, nodes: int) -> int:
        """Return the refused nodes that have most room, or most of what some domain lacks."""
        fewer = nodes ^ self.room.at_least(self.wanted, nodes)
        best, lacking = _first(nodes) | _first(self.room.greatest(fewer)[1]), nodes
        for amounts in self.needs:
            lacking &= ~_passing([need for needs in amounts for need in needs], nodes)
        for amounts in self.needs:
            rest = lacking
            for needs in amounts:
                enough = _passing(needs, rest)
                best, rest = best | best_of(rest ^ enough, needs), enough
        return best


def fits_by_counts(unit: NodeRequest, topo: NodeTopology) -> bool:
    """Return whether the unit fits any such node that has enough of each of its amounts."""
    return _has_plain_devices(unit.vertex) and not (unit.vertex.confined or topo.unified)


def _has_plain_devices(vertex: RequestVertex) -> bool:
    """Return whether no two of the vertex's amounts compete for a device, or hide one."""
    kinds = [key for key in vertex.total if is_any_device(key)]
    if any(kind.startswith("mig-") for kind, _ in kinds):
        kinds.remove(MIG)  # which a profile implies
    return len(kinds) <= 1 and not vertex.bundles


def _loads(unit: NodeRequest) -> set[int]:
    """Return the bytes that the unit's shares can add up to, if those few decide where it fits."""
    vertex, loads = unit.vertex, {0}
    for (kind, size), count in vertex.total.items():
        if kind == "gpu-memory" and count <= _MOST_LOADS:
            loads = {load + size * number for load in loads for number in range(count + 1)}
        elif (kind, size) != GPU and is_any_device((kind, size)):
            return set()
        if len(loads) > _MOST_LOADS + 1:
            return set()
    return set() if vertex.confined else loads - {0}


def _are_apart(domains: Sequence[Domain], *, are_taken_whole: bool) -> bool:
    """Return whether what is taken in one domain leaves each of the others as good as before."""
    if are_taken_whole and len({domain.memory for domain in domains}) > 1:
        return False
    cores, gpus = [domain.cores for domain in domains], [domain.gpus for domain in domains]
    return all(sum(masks) == reduce(or_, masks, 0) for masks in (cores, gpus))


def _needs_for(stock: Stock, key: tuple[str, int], wanted: int) -> _Needs:
    if key[0] != "gpu-memory":
        return [(stock.of(key), wanted)]
    one = stock.largest_room(), key[1]
    return [one, (stock.shares_by_memory(key[1]), wanted)] if wanted > 1 else [one]


def _passing(needs: _Needs, nodes: int) -> int:
    for column, wanted in needs:
        nodes = nodes and column.at_least(wanted, nodes)
    return nodes


def _first(nodes: int) -> int:
    return nodes & -nodes


def _representative(avail: FreeResources, unit: NodeRequest) -> FreeResources:
    """Return free resources that get the same verdict, and that many more nodes have."""
    if unit.vertex.confined or avail.out_cores or avail.out_memory or avail.idle:
        return avail
    if not unit.exclusive:
        topo = avail.topo
        memory = avail.memory if MEMORY in unit.vertex.total or topo.unified else topo.memory
        avail = avail._replace(memory=memory, gpus=avail.gpus if unit.vertex.needs_devices else 0)
    return avail._replace(cores=(1 << avail.cores.bit_count()) - 1)
