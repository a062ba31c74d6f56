"""Why a request does not fit, as data. The verdicts on nodes are the matcher's own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import chain
from operator import or_
from typing import Literal, NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Chunk
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.composite import Composite
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import ClusterIndex, Index
from skerry.scheduler.match.placement import TOO_INTRICATE, Placement
from skerry.scheduler.match.request import (
    CORE,
    DEVICE,
    MEMORY,
    Amounts,
    MatchOptions,
    Need,
    Needs,
    NodeRequest,
)
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.model.allocation import MPS_CLIENT

Cause = Literal[
    "unknown_type",  # the graph has no `resource` below a `per`
    "constraint",
    "too_small",
    "gpu_filter",  # it would fit, but for the GPUs' model or memory
    "locality",  # it would fit, but for its required locality
    "drained",  # or down
    "withdrawn",  # it would fit, but for cores or GPUs that are out of service
    "exclusive",  # one job holds the whole node
    "busy",
    "reserved",  # it would fit, but for a reservation
    "together",  # each chunk of the request fits, but not all at once
    "search_limit",  # too many arrangements to try
]
# What must change before a node can take a request. The less that is, the closer the node.
_RESERVATIONS, _JOBS, _SERVICE, _HARDWARE = range(4)
_AMONG_EQUALS: tuple[Cause, ...] = (
    *("reserved", "search_limit", "busy", "locality", "exclusive"),
    *("withdrawn", "gpu_filter", "too_small"),
)


class Miss(NamedTuple):
    """Why one node cannot take a chunk."""

    rank: int
    cause: Cause
    shortfall: Shortfall


class Basis(NamedTuple):
    """What was counted as available. Whoever counts what is held must count the same."""

    ranks: int = 0  # with `pool_rank`, for a pool above the nodes
    options: MatchOptions | None = None  # which GPUs and slices qualify
    key: tuple[str, int] = CORE  # as in Amounts


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a request does not fit.

    For a request of several chunks, the counts of nodes are those of the one that is short.
    """

    never: bool  # if so, every number is that of the empty cluster
    cause: Cause
    resource: str
    wanted: int  # memory and gpu-memory are in bytes
    available: int
    per: str  # where: cluster (in all), node, or as in a Shortfall
    nodes_needed: int = 0  # 0 if the request names no nodes and may use several
    nodes_fitting: int = 0  # those that could take one node's or one slot's worth
    ranks: Mapping[Cause, int] = field(default_factory=dict)  # the others, by first cause, as masks
    nearest: Miss | None = None  # the closest of those, unless the numbers are sums over nodes
    basis: Basis = field(default_factory=Basis)  # of the nearest node's numbers, if there is one
    rival: tuple[int, str] | None = None  # a node with more than the nearest, and what it lacks
    is_of_one_chunk: bool = False  # the request has other chunks, which want more

    @property
    def nodes(self) -> dict[Cause, int]:
        return {cause: ranks.bit_count() for cause, ranks in self.ranks.items()}


def explain(
    compiled: CompiledRequest, index: Index, *, never: bool, unreserved: Index | None = None
) -> Refusal:
    """Return why the request does not fit. `unreserved` is `index` before any reservation."""
    by_chunk = []
    for chunk, count in compiled.demands:
        by_chunk.append(_Verdicts(chunk, count, compiled.allowed, index, unreserved))
        if refusal := by_chunk[-1].refusal(never, is_of_one_chunk=len(compiled.demands) > 1):
            return refusal
    assert isinstance(compiled.least, Composite), "a single chunk that fits was refused"
    return _explain_whole(compiled.least, by_chunk, index, never)


def closest_host(
    compiled: CompiledRequest, cluster_index: ClusterIndex
) -> tuple[int, Shortfall] | None:
    """Return the empty node that comes closest to taking all chunks, if none can."""
    filters = {chunk.unit.options.gpu for chunk, _ in compiled.demands}
    options = compiled.demands[0][0].unit.options
    options = options if len(filters) == 1 else options._replace(gpu=None)
    wanted = _total(compiled.demands)
    lacks = {
        next(ascending(hosts)): Supply(FreeResources.unused(topo), options).lacks(wanted)
        for topo, ranks in cluster_index.ranks_of.items()
        if (hosts := ranks & compiled.allowed)
    }
    if not lacks or not all(lacks.values()):
        return None
    rank = min(lacks, key=lambda rank: (_gaps(lacks[rank].values()), rank))
    return rank, max(lacks[rank].values(), key=_gap)


def _explain_whole(
    solver: Composite, by_chunk: Sequence["_Verdicts"], index: Index, never: bool
) -> Refusal:
    hosts = reduce(or_, (sum(verdicts.usable.values()) for verdicts in by_chunk), 0)
    for shortfall, basis in chain(_sums(solver, by_chunk, hosts, index), _regions(solver, index)):
        return Refusal(never, "too_small" if never else "busy", *shortfall, basis=basis)
    try:
        solver.match(index, None)
    except GaveUp:
        return Refusal(never, "search_limit", "slot", 1, 0, "cluster", basis=Basis(hosts))
    return Refusal(never, "together", "slot", 1, 0, "cluster", basis=Basis(hosts))


def _sums(
    solver: Composite, by_chunk: Sequence["_Verdicts"], hosts: int, index: Index
) -> Iterator[tuple[Shortfall, Basis]]:
    """Yield each resource of which all chunks together want too much."""
    wanted = _total((verdicts.chunk, verdicts.count) for verdicts in by_chunk)
    avails = Counter(index.free[rank] for rank in ascending(hosts))
    if lacking := _in_all(wanted, avails, solver.options):
        yield lacking[1], Basis(hosts, solver.options, lacking[0])
    of_nodes = [verdicts for verdicts in by_chunk if verdicts.chunk.one_per_node]
    fitting = reduce(or_, (sum(verdicts.fitting.values()) for verdicts in of_nodes), 0)
    if fitting.bit_count() < (nodes := sum(verdicts.count for verdicts in of_nodes)):
        yield Shortfall("node", nodes, fitting.bit_count(), "cluster"), Basis(hosts ^ fitting)
    above_nodes = Basis(1 << solver.cluster_index.pool_rank)
    for pool in solver.cluster_index.shared_pools:
        count = sum(count for need, count in solver.demands if need.type == pool)
        if (found := solver.pool_total(pool, solver.top.region, index)) < count:
            yield Shortfall(pool, count, found, "cluster"), above_nodes


def _regions(solver: Composite, index: Index) -> Iterator[tuple[Shortfall, Basis]]:
    """Yield the racks and the like of which too few can take their contents."""
    pending: list[tuple[Need, int]] = [(solver.root, 1)]
    for need, times in pending:
        count = times * need.amount
        if need.wide and need.type == "slot":
            pending += [(child, count) for child in need.children]
        elif need.type in solver.cluster_index.region_types:
            regions = list(solver.usable_regions(need, solver.top.region, index, solver.allowed))
            if len(regions) < count:
                others = solver.allowed & ~reduce(or_, (region.ranks for region in regions), 0)
                yield Shortfall(need.type, count, len(regions), "cluster"), Basis(others)
            if need.type == "cluster" or len(need.children) == 1:
                pending += [(child, count) for child in need.children]


class _Verdicts:
    """One chunk's verdict on every node, reached once for all nodes that are alike."""

    def __init__(
        self, chunk: Chunk, count: int, allowed: int, index: Index, unreserved: Index | None
    ) -> None:
        self.chunk, self.count, self.place = chunk, count, chunk.context.place
        self.ranks: dict[Cause, int] = {}
        self.misses: dict[int, list[tuple[Miss, FreeResources]]] = {}  # by what must change
        self.fitting: dict[FreeResources, int] = {}
        self.usable: dict[FreeResources, int] = {}  # every available node that is large enough
        cluster_index, unit = chunk.context.cluster_index, chunk.unit
        representative = cache(partial(_representative, unit=unit))
        self._note("constraint", cluster_index.working_ranks & ~allowed)
        reserved = only_later = 0  # the second: nodes that nobody holds whole as yet
        for topo, ranks in cluster_index.ranks_of.items():
            ranks &= allowed
            if not self._refuses(FreeResources.unused(topo), ranks, "too_small", _HARDWARE):
                self._note("drained", ranks & index.unavailable)
                for rank in ascending(ranks & ~index.unavailable):
                    avail = representative(index.free[rank])
                    self.usable[avail] = self.usable.get(avail, 0) | 1 << rank
                    if unreserved and unreserved.free[rank] is not index.free[rank]:
                        verdict = self.place(unit, representative(unreserved.free[rank]))
                        reserved |= isinstance(verdict, Placement) << rank
                        only_later |= (not unreserved.free[rank].exclusive) << rank
        for avail, ranks in self.usable.items():
            if isinstance(lacking := self.place(unit, avail.emptied()), Shortfall):
                self._miss(avail, ranks, "withdrawn", _SERVICE, self._as_it_is(lacking, avail))
            elif isinstance(self.place(unit, avail), Placement):
                self.fitting[avail] = ranks
            else:
                whole = ranks & ~only_later if avail.exclusive else 0
                self._refuses(avail, whole, "exclusive", _JOBS)
                self._refuses(avail, ranks & ~whole & ~reserved, "busy", _JOBS)
                self._refuses(avail, ranks & reserved, "reserved", _RESERVATIONS)

    def refusal(self, never: bool, *, is_of_one_chunk: bool) -> Refusal | None:
        chunk, count, unit = self.chunk, self.count, self.chunk.unit
        room = sum(chunk.most(a, count)[0] * ranks.bit_count() for a, ranks in self.fitting.items())
        if room >= count:
            return None
        nearest, key, rival = self._nearest(never)
        cause: Cause = "busy"  # Only the whole request can show that an outage is to blame.
        if nearest and nearest.cause != "withdrawn":
            cause = nearest.cause
        elif never:
            cause = "constraint" if "constraint" in self.ranks else "too_small"
        fitting = sum(ranks.bit_count() for ranks in self.fitting.values())
        basis = Basis(1 << nearest.rank, unit.options, key) if nearest else Basis()
        if count > 1 and not chunk.one_per_node and (self.usable or not nearest):
            avails = {avail: ranks.bit_count() for avail, ranks in self.usable.items()}
            lacking = _in_all(_total([(chunk, count)]), avails, unit.options) if avails else None
            key, shortfall = lacking or (CORE, Shortfall("slot", count, room, "cluster"))
            nearest, rival, basis = None, None, Basis(sum(self.usable.values()), unit.options, key)
        elif nearest and not fitting and nearest.shortfall.resource != "node":
            shortfall = nearest.shortfall
        else:
            shortfall = Shortfall("node", count, fitting, "cluster")
        needed = count if chunk.one_per_node or count == 1 else 0
        about_nodes = needed, fitting, self.ranks, nearest
        return Refusal(never, cause, *shortfall, *about_nodes, basis, rival, is_of_one_chunk)

    def _nearest(self, never: bool) -> tuple[Miss | None, tuple[str, int], tuple[int, str] | None]:
        """Return the closest node, the key of what it lacks, and a node that only looks closer."""
        change = min(self.misses, default=None)
        # A job that waits is not waiting for a node that could never take it.
        if change is None or (change == _HARDWARE and not never):
            return None, CORE, None
        unit, ranked = self.chunk.unit, []
        for miss, avail in self.misses[change]:
            lacks = Supply(avail, unit.options).lacks(unit.vertex.total)
            if miss.shortfall.resource == "node":  # It must be idle: the less is held, the better.
                gaps = [1 - avail.cores.bit_count() / avail.topo.cores.bit_count()]
            else:
                gaps = _gaps(lacks.values())
            distance = gaps, _AMONG_EQUALS.index(miss.cause), _gap(miss.shortfall), miss.rank
            ranked.append((distance, miss, lacks, avail))
        ranked.sort(key=lambda entry: entry[0])
        _, nearest, own, _ = ranked[0]
        lacking = nearest.shortfall
        key = next((key for key, each in own.items() if each == lacking), None)
        if key is None:  # as within a socket
            return nearest, DEVICE if DEVICE in unit.vertex.total else CORE, None
        for _, miss, lacks, avail in ranked[1:]:
            if key[0] == "gpu-memory" and avail.topo.unified and MEMORY in lacks:
                continue  # The room on its GPU is not really there.
            if lacks and (key not in lacks or _gap(lacks[key]) < _gap(lacking)):
                return nearest, key, (miss.rank, max(lacks.values(), key=_gap).resource)
        return nearest, key, None

    def _as_it_is(self, lacking: Shortfall, avail: FreeResources) -> Shortfall:
        """Restate what a node lacks even when it is empty, with the numbers of the present."""
        unit = self.chunk.unit
        lacks = Supply(avail, unit.options).lacks(unit.vertex.total).values()
        verdict = self.place(unit, avail)
        alike = (each for each in lacks if each[:2] == lacking[:2] and lacking.per == "node")
        return next(alike, verdict if isinstance(verdict, Shortfall) else lacking)

    def _refuses(self, avail: FreeResources, ranks: int, cause: Cause, change: int) -> bool:
        unit = self.chunk.unit
        if not ranks or isinstance(verdict := self.place(unit, avail), Placement):
            return False
        if verdict is TOO_INTRICATE:
            cause = "search_limit"
        elif cause == "too_small" and unit.options.gpu and self._fits(unit, avail, unfiltered=True):
            cause = "gpu_filter"
        elif cause != "reserved" and unit.vertex.confined and self._fits(unit, avail):
            cause = "locality"
        self._miss(avail, ranks, cause, change, verdict)
        return True

    def _miss(
        self, avail: FreeResources, ranks: int, cause: Cause, change: int, lacking: Shortfall
    ) -> None:
        self._note(cause, ranks)
        miss = Miss(next(ascending(ranks)), cause, lacking)
        self.misses.setdefault(change, []).append((miss, avail))

    def _fits(self, unit: NodeRequest, avail: FreeResources, *, unfiltered: bool = False) -> bool:
        """Return whether the unit fits without its required locality, or its GPU filter."""
        options = unit.options._replace(gpu=None) if unfiltered else unit.options
        needs = unit.needs if unfiltered else _anywhere(unit.needs)
        relaxed = self.chunk.context.request(needs, unit.exclusive, options)
        return isinstance(self.place(relaxed, avail), Placement)

    def _note(self, cause: Cause, ranks: int) -> None:
        if ranks:
            self.ranks[cause] = self.ranks.get(cause, 0) | ranks


def _total(demands: Iterable[tuple[Chunk, int]]) -> Amounts:
    total: Amounts = {}
    for chunk, count in demands:
        for key, each in chunk.unit.vertex.total.items():
            total[key] = total.get(key, 0) + each * count
    return total


def _in_all(
    amounts: Amounts, avails: Mapping[FreeResources, int], options: MatchOptions
) -> tuple[tuple[str, int], Shortfall] | None:
    """Return what so many nodes with each set of free resources lack between them."""
    supplies = [(Supply(avail, options), nodes) for avail, nodes in avails.items()]
    for key, wanted in sorted(amounts.items(), key=lambda item: item[0] == CORE):
        found = sum(supply.of(key, supply.topo.node) * nodes for supply, nodes in supplies)
        if found >= wanted:
            continue
        if key[0] == "gpu-memory":
            room = sum(s.shares_by_memory(key[1], s.topo.node) * n for s, n in supplies)
            if room >= wanted:
                return key, Shortfall(MPS_CLIENT, wanted, found, "cluster")
            found = room
        kind, size = ("gpu", 1) if key == DEVICE else (key[0], key[1] or 1)
        return key, Shortfall(kind, wanted * size, found * size, "cluster")
    return None


def _representative(avail: FreeResources, unit: NodeRequest) -> FreeResources:
    """Return free resources that get the same verdict, and that many more nodes have."""
    if unit.vertex.confined or avail.out_cores or avail.out_memory or avail.idle:
        return avail
    if not unit.exclusive:
        topo = avail.topo
        memory = avail.memory if MEMORY in unit.vertex.total or topo.unified else topo.memory
        avail = avail._replace(memory=memory, gpus=avail.gpus if unit.vertex.needs_devices else 0)
    return avail._replace(cores=(1 << avail.cores.bit_count()) - 1)


def _anywhere(needs: Needs) -> Needs:
    return tuple(need._replace(local=False, children=_anywhere(need.children)) for need in needs)


def _gap(lacking: Shortfall) -> float:
    return 1 - lacking.available / lacking.wanted


def _gaps(lacks: Iterable[Shortfall]) -> list[float]:
    """Return a key for closeness: what a node is shortest of, and then the next."""
    return sorted(map(_gap, lacks), reverse=True)
