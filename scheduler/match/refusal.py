"""Why a request does not fit, as data. It looks at a few nodes, and counts the others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from operator import or_
from typing import Literal, NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.census import Census, Censuses, Stock
from skerry.scheduler.match.chunk import Chunk
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.composite import Capacities, Composite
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
from skerry.scheduler.match.survey import Survey, fits_by_counts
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
    compiled: CompiledRequest,
    index: Index,
    censuses: Censuses,
    *,
    never: bool,
    unreserved: Index | None = None,
) -> Refusal | None:
    """Return why the request does not fit, or None. `unreserved` is `index` with no reservation."""
    before = censuses.of(unreserved) if unreserved else None
    census, by_chunk = censuses.of(index), []
    for chunk, count in compiled.demands:
        by_chunk.append(
            _Verdicts(chunk, count, compiled.allowed, index.unavailable, census, before)
        )
        if refusal := by_chunk[-1].refusal(never, is_of_one_chunk=len(compiled.demands) > 1):
            return refusal
    solver = compiled.least
    return _explain_whole(solver, by_chunk, index, never) if isinstance(solver, Composite) else None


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
) -> Refusal | None:
    hosts = reduce(or_, (verdicts.usable for verdicts in by_chunk), 0)
    for shortfall, basis in chain(_sums(solver, by_chunk, hosts, index), _regions(solver, index)):
        return Refusal(never, "too_small" if never else "busy", *shortfall, basis=basis)
    try:
        if solver.match(index, None):
            return None
    except GaveUp:
        return Refusal(never, "search_limit", "slot", 1, 0, "cluster", basis=Basis(hosts))
    return Refusal(never, "together", "slot", 1, 0, "cluster", basis=Basis(hosts))


def _sums(
    solver: Composite, by_chunk: Sequence["_Verdicts"], hosts: int, index: Index
) -> Iterator[tuple[Shortfall, Basis]]:
    """Yield each resource of which all chunks together want too much."""
    wanted = _total((verdicts.chunk, verdicts.count) for verdicts in by_chunk)
    if lacking := _in_all(wanted, hosts, Stock(by_chunk[0].census, solver.options)):
        yield lacking[1], Basis(hosts, solver.options, lacking[0])
    of_nodes = [verdicts for verdicts in by_chunk if verdicts.chunk.one_per_node]
    fitting = reduce(or_, (verdicts.fitting for verdicts in of_nodes), 0)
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
            exact = Capacities(index, is_exact=True)
            regions = list(solver.usable_regions(need, solver.top.region, exact, solver.allowed))
            if len(regions) < count:
                others = solver.allowed & ~reduce(or_, (region.ranks for region in regions), 0)
                yield Shortfall(need.type, count, len(regions), "cluster"), Basis(others)
            if need.type == "cluster" or len(need.children) == 1:
                pending += [(child, count) for child in need.children]


class _Verdicts:
    """One chunk's verdict on every node."""

    def __init__(
        self,
        chunk: Chunk,
        count: int,
        allowed: int,
        unavailable: int,
        census: Census,
        unreserved: Census | None,
    ) -> None:
        self.chunk, self.count, self.census = chunk, count, census
        self.place, unit = chunk.context.place, chunk.unit
        self.ranks: dict[Cause, int] = {}
        self._note("constraint", chunk.context.cluster_index.working_ranks & ~allowed)
        self._too_small = self._rule_out_shapes(allowed)
        hosts = allowed & chunk.context.cluster_index.working_ranks & ~sum(self.ranks.values())
        self._note("drained", hosts & unavailable)
        self.usable = hosts & ~unavailable  # every available node that is large enough
        self._withdrawn = self._rule_out_degraded()
        whole = self.usable & ~self.ranks.get("withdrawn", 0)
        self._survey = survey = Survey(chunk, unit, whole, census)
        self.fitting = survey.fitting
        busy, exclusive, reserved = whole ^ self.fitting, census.exclusive, 0
        if unreserved:
            reserved = Survey(chunk, unit, busy, unreserved).fitting
            exclusive &= unreserved.exclusive  # Nobody holds the others whole as yet.
        anywhere = self._anywhere()
        scattered = Survey(chunk, anywhere, busy ^ reserved, census).fitting if anywhere else 0
        self._reserved, self._held = reserved, busy ^ reserved
        self._causes: dict[Cause, int] = {}
        causes: dict[Cause, int] = {"search_limit": survey.intricate, "reserved": reserved}
        causes |= {"locality": scattered, "exclusive": exclusive, "busy": busy}
        for cause, ranks in causes.items():
            self._causes[cause] = ranks & busy
            self._note(cause, ranks & busy)
            busy &= ~ranks

    def refusal(self, never: bool, *, is_of_one_chunk: bool) -> Refusal | None:
        chunk, count, unit = self.chunk, self.count, self.chunk.unit
        is_a_sum = count > 1 and not chunk.one_per_node
        lacking = None
        if is_a_sum and self.usable:
            lacking = _in_all(_total([(chunk, count)]), self.usable, self._survey.stock)
        room = 0 if lacking else self._survey.room(count)
        if room >= count:
            return None
        nearest, key, rival = self._nearest(never)
        cause: Cause = "busy"  # Only the whole request can show that an outage is to blame.
        if nearest and nearest.cause != "withdrawn":
            cause = nearest.cause
        elif never:
            cause = "constraint" if "constraint" in self.ranks else "too_small"
        fitting = self.fitting.bit_count()
        basis = Basis(1 << nearest.rank, unit.options, key) if nearest else Basis()
        if is_a_sum and (self.usable or not nearest):
            key, shortfall = lacking or (CORE, Shortfall("slot", count, room, "cluster"))
            nearest, rival, basis = None, None, Basis(self.usable, unit.options, key)
        elif nearest and not fitting and nearest.shortfall.resource != "node":
            shortfall = nearest.shortfall
        else:
            shortfall = Shortfall("node", count, fitting, "cluster")
        needed = count if chunk.one_per_node or count == 1 else 0
        about_nodes = needed, fitting, self.ranks, nearest
        return Refusal(never, cause, *shortfall, *about_nodes, basis, rival, is_of_one_chunk)

    def _rule_out_shapes(self, allowed: int) -> list[tuple[Miss, FreeResources]]:
        """Note the nodes that could not take the unit even empty, and return a miss a shape."""
        chunk, unit, misses = self.chunk, self.chunk.unit, []
        for topo, ranks in chunk.context.cluster_index.ranks_of.items():
            ranks &= allowed
            if not ranks or (ranks & chunk.hosts and fits_by_counts(unit, topo)):
                continue
            avail = FreeResources.unused(topo)
            if isinstance(verdict := self.place(unit, avail), Placement):
                continue
            cause: Cause = "too_small"
            if verdict is TOO_INTRICATE:
                cause = "search_limit"
            elif self._fits(self._unfiltered(), avail):
                cause = "gpu_filter"
            elif self._fits(self._anywhere(), avail):
                cause = "locality"
            self._note(cause, ranks)
            misses.append((Miss(next(ascending(ranks)), cause, verdict), avail))
        return misses

    def _rule_out_degraded(self) -> list[tuple[Shortfall, int]]:
        """Note the nodes that have too little in service, and return what each kind lacks."""
        found, degraded = [], self.usable & self.census.degraded
        for emptied, ranks in self.census.kinds(degraded, FreeResources.emptied):
            if isinstance(lacking := self.place(self.chunk.unit, emptied), Shortfall):
                self._note("withdrawn", ranks)
                found.append((lacking, ranks))
        return found

    def _misses(self, never: bool) -> list[tuple[Miss, FreeResources]]:
        """Return the candidates for the closest node, among those for which least must change."""
        unit, survey, misses = self.chunk.unit, self._survey, []
        for cause, nodes in self._causes.items():
            for avail, ranks in survey.closest(nodes & (self._reserved or self._held)):
                verdict = self.place(unit, avail)
                assert isinstance(verdict, Shortfall), "counts refused a node that fits"
                misses.append((Miss(next(ascending(ranks)), cause, verdict), avail))
        if misses:
            return misses
        for lacking, nodes in self._withdrawn:
            for avail, ranks in survey.kinds(nodes):
                miss = Miss(next(ascending(ranks)), "withdrawn", self._as_it_is(lacking, avail))
                misses.append((miss, avail))
        # A job that waits is not waiting for a node that could never take it.
        return misses or (self._too_small if never else [])

    def _nearest(self, never: bool) -> tuple[Miss | None, tuple[str, int], tuple[int, str] | None]:
        """Return the closest node, the key of what it lacks, and a node that only looks closer."""
        if not (misses := self._misses(never)):
            return None, CORE, None
        unit, ranked = self.chunk.unit, []
        for miss, avail in misses:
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

    def _unfiltered(self) -> NodeRequest | None:
        """Return the unit without its GPU filter, if it has one."""
        unit, request = self.chunk.unit, self.chunk.context.request
        options = unit.options._replace(gpu=None)
        return unit.options.gpu and request(unit.needs, unit.exclusive, options)

    def _anywhere(self) -> NodeRequest | None:
        """Return the unit without its required locality, if it has any."""
        unit, request = self.chunk.unit, self.chunk.context.request
        if not unit.vertex.confined or (needs := _anywhere(unit.needs)) == unit.needs:
            return None
        return request(needs, unit.exclusive, unit.options)

    def _fits(self, unit: NodeRequest | None, avail: FreeResources) -> bool:
        return unit is not None and isinstance(self.place(unit, avail), Placement)

    def _note(self, cause: Cause, ranks: int) -> None:
        if ranks:
            self.ranks[cause] = self.ranks.get(cause, 0) | ranks


def _total(demands: Iterable[tuple[Chunk, int]]) -> Amounts:
    total: Amounts = {}
    for chunk, count in demands:
        for key, each in chunk.unit.vertex.total.items():
            total[key] = total.get(key, 0) + each * count
    return total


def _in_all(amounts: Amounts, nodes: int, stock: Stock) -> tuple[tuple[str, int], Shortfall] | None:
    """Return what the nodes lack between them."""
    for key, wanted in sorted(amounts.items(), key=lambda item: item[0] == CORE):
        if (found := stock.of(key).total(nodes)) >= wanted:
            continue
        if key[0] == "gpu-memory":
            if (room := stock.shares_by_memory(key[1]).total(nodes)) >= wanted:
                return key, Shortfall(MPS_CLIENT, wanted, found, "cluster")
            found = room
        kind, size = ("gpu", 1) if key == DEVICE else (key[0], key[1] or 1)
        return key, Shortfall(kind, wanted * size, found * size, "cluster")
    return None


def _anywhere(needs: Needs) -> Needs:
    return tuple(need._replace(local=False, children=_anywhere(need.children)) for need in needs)


def _gap(lacking: Shortfall) -> float:
    return 1 - lacking.available / lacking.wanted


def _gaps(lacks: Iterable[Shortfall]) -> list[float]:
    """Return a key for closeness: what a node is shortest of, and then the next."""
    return sorted(map(_gap, lacks), reverse=True)
