"""Why a request does not fit, as data. The verdicts on nodes are the matcher's own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import chain
from operator import or_
from typing import Literal, NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Part
from skerry.scheduler.match.composite import Composite
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.load import CORE, DEVICE, MEMORY, Amounts, Load, Terms
from skerry.scheduler.match.need import Need
from skerry.scheduler.match.placement import TOO_INTRICATE, Placement
from skerry.scheduler.match.plan import Plan
from skerry.scheduler.match.ranges import Needs
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.match.site import Site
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
    "together",  # each part of the request fits, but not all at once
    "search_limit",  # too many arrangements to try
]
# What must change before a node can take a request. The less that is, the closer the node.
_RESERVATIONS, _JOBS, _SERVICE, _HARDWARE = range(4)
_AMONG_EQUALS: tuple[Cause, ...] = (
    *("reserved", "search_limit", "busy", "locality", "exclusive"),
    *("withdrawn", "gpu_filter", "too_small"),
)


class Miss(NamedTuple):
    rank: int
    cause: Cause
    shortfall: Shortfall


class Basis(NamedTuple):
    """What was counted as available. Whoever counts what is held must count the same."""

    ranks: int = 0  # with the site's commons, for a pool above the nodes
    terms: Terms | None = None  # which GPUs and slices qualify
    key: tuple[str, int] = CORE  # as in Amounts


@dataclass(frozen=True, slots=True)
class Refusal:
    """For a request of several parts, the counts of nodes are those of the part that is short."""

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
    is_of_a_part: bool = False  # the request has other parts, which want more

    @property
    def nodes(self) -> dict[Cause, int]:
        return {cause: ranks.bit_count() for cause, ranks in self.ranks.items()}


def explain(plan: Plan, index: Index, *, never: bool, unreserved: Index | None = None) -> Refusal:
    """The plan must not fit. `unreserved` is the same cluster, if `index` is less reservations."""
    surveys = []
    for part, count in plan.demands:
        surveys.append(_Survey(part, count, plan.allowed, index, unreserved))
        if refusal := surveys[-1].refusal(never, is_of_a_part=len(plan.demands) > 1):
            return refusal
    assert isinstance(plan.least, Composite), "a single part that fits was refused"
    return _explain_whole(plan.least, surveys, index, never)


def closest_host(plan: Plan, site: Site) -> tuple[int, Shortfall] | None:
    """The empty node that comes closest to taking all parts, if none has enough of everything."""
    filters = {part.unit.terms.gpu for part, _ in plan.demands}
    terms = plan.demands[0][0].unit.terms
    terms = terms if len(filters) == 1 else terms._replace(gpu=None)
    wanted = _total(plan.demands)
    lacks = {
        next(ascending(ranks & plan.allowed)): Supply(FreeResources.unused(layout), terms).lacks(
            wanted
        )
        for layout, ranks in site.ranks_of.items()
        if ranks & plan.allowed
    }
    if not lacks or not all(lacks.values()):
        return None
    rank = min(lacks, key=lambda rank: (_gaps(lacks[rank].values()), rank))
    return rank, max(lacks[rank].values(), key=_gap)


def _explain_whole(
    plan: Composite, surveys: Sequence["_Survey"], index: Index, never: bool
) -> Refusal:
    hosts = reduce(or_, (sum(survey.usable.values()) for survey in surveys), 0)
    for shortfall, basis in chain(_sums(plan, surveys, hosts, index), _regions(plan, index)):
        return Refusal(never, "too_small" if never else "busy", *shortfall, basis=basis)
    try:
        plan.match(index, None)
    except GaveUp:
        return Refusal(never, "search_limit", "slot", 1, 0, "cluster", basis=Basis(hosts))
    return Refusal(never, "together", "slot", 1, 0, "cluster", basis=Basis(hosts))


def _sums(
    plan: Composite, surveys: Sequence["_Survey"], hosts: int, index: Index
) -> Iterator[tuple[Shortfall, Basis]]:
    """Of what all parts together want too much."""
    wanted = _total((survey.part, survey.count) for survey in surveys)
    stocks = Counter(index.stocks[rank] for rank in ascending(hosts))
    if lacking := _in_all(wanted, stocks, plan.terms):
        yield lacking[1], Basis(hosts, plan.terms, lacking[0])
    of_nodes = [survey for survey in surveys if survey.part.one_per_node]
    fitting = reduce(or_, (sum(survey.fitting.values()) for survey in of_nodes), 0)
    if fitting.bit_count() < (nodes := sum(survey.count for survey in of_nodes)):
        yield Shortfall("node", nodes, fitting.bit_count(), "cluster"), Basis(hosts ^ fitting)
    for pool in plan.site.shared_pools:
        count = sum(count for need, count in plan.demands if need.type == pool)
        if (found := plan.pool_total(pool, plan.top.region, index)) < count:
            yield Shortfall(pool, count, found, "cluster"), Basis(1 << plan.site.commons)


def _regions(plan: Composite, index: Index) -> Iterator[tuple[Shortfall, Basis]]:
    """The racks and the like of which too few can take their contents."""
    pending: list[tuple[Need, int]] = [(plan.root, 1)]
    for need, times in pending:
        count = times * need.amount
        if need.wide and need.type == "slot":
            pending += [(child, count) for child in need.children]
        elif need.type in plan.site.region_types:
            regions = list(plan.usable_regions(need, plan.top.region, index, plan.allowed))
            if len(regions) < count:
                others = plan.allowed & ~reduce(or_, (region.ranks for region in regions), 0)
                yield Shortfall(need.type, count, len(regions), "cluster"), Basis(others)
            if need.type == "cluster" or len(need.children) == 1:
                pending += [(child, count) for child in need.children]


class _Survey:
    """One part's verdict on every node, reached once for each distinct stock."""

    def __init__(
        self, part: Part, count: int, allowed: int, index: Index, unreserved: Index | None
    ) -> None:
        self.part, self.count, self.place = part, count, part.bench.place
        self.ranks: dict[Cause, int] = {}
        self.misses: dict[int, list[tuple[Miss, FreeResources]]] = {}  # by what must change
        self.fitting: dict[FreeResources, int] = {}
        self.usable: dict[FreeResources, int] = {}  # every available node that is large enough
        site, unit = part.bench.site, part.unit
        representative = cache(partial(_representative, unit=unit))
        self._note("constraint", site.everyone & ~allowed)
        reserved = only_later = 0  # the second: nodes that nobody holds whole as yet
        for layout, ranks in site.ranks_of.items():
            ranks &= allowed
            if ranks and not self._refuses(
                FreeResources.unused(layout), ranks, "too_small", _HARDWARE
            ):
                self._note("drained", ranks & index.unavailable)
                for rank in ascending(ranks & ~index.unavailable):
                    stock = representative(index.stocks[rank])
                    self.usable[stock] = self.usable.get(stock, 0) | 1 << rank
                    if unreserved and unreserved.stocks[rank] is not index.stocks[rank]:
                        verdict = self.place(unit, representative(unreserved.stocks[rank]))
                        reserved |= isinstance(verdict, Placement) << rank
                        only_later |= (not unreserved.stocks[rank].exclusive) << rank
        for stock, ranks in self.usable.items():
            if isinstance(lacking := self.place(unit, stock.emptied()), Shortfall):
                self._miss(stock, ranks, "withdrawn", _SERVICE, self._as_it_is(lacking, stock))
            elif isinstance(self.place(unit, stock), Placement):
                self.fitting[stock] = ranks
            else:
                whole = ranks & ~only_later if stock.exclusive else 0
                self._refuses(stock, whole, "exclusive", _JOBS)
                self._refuses(stock, ranks & ~whole & ~reserved, "busy", _JOBS)
                self._refuses(stock, ranks & reserved, "reserved", _RESERVATIONS)

    def refusal(self, never: bool, *, is_of_a_part: bool) -> Refusal | None:
        part, count, unit = self.part, self.count, self.part.unit
        room = sum(part.most(s, count)[0] * ranks.bit_count() for s, ranks in self.fitting.items())
        if room >= count:
            return None
        nearest, key, rival = self._nearest(never)
        cause = self._cause(nearest, never)
        fitting = sum(ranks.bit_count() for ranks in self.fitting.values())
        basis = Basis(1 << nearest.rank, unit.terms, key) if nearest else Basis()
        if count > 1 and not part.one_per_node and (self.usable or not nearest):
            stocks = {stock: ranks.bit_count() for stock, ranks in self.usable.items()}
            lacking = _in_all(_total([(part, count)]), stocks, unit.terms) if stocks else None
            key, shortfall = lacking or (CORE, Shortfall("slot", count, room, "cluster"))
            nearest, rival, basis = None, None, Basis(sum(self.usable.values()), unit.terms, key)
        elif nearest and not fitting and nearest.shortfall.resource != "node":
            shortfall = nearest.shortfall
        else:
            shortfall = Shortfall("node", count, fitting, "cluster")
        needed = count if part.one_per_node or count == 1 else 0
        return Refusal(
            never,
            cause,
            *shortfall,
            nodes_needed=needed,
            nodes_fitting=fitting,
            ranks=self.ranks,
            nearest=nearest,
            basis=basis,
            rival=rival,
            is_of_a_part=is_of_a_part,
        )

    def _nearest(self, never: bool) -> tuple[Miss | None, tuple[str, int], tuple[int, str] | None]:
        """The closest node, the key of what it lacks, and a node that only looks closer."""
        change = min(self.misses, default=None)
        # A job that waits is not waiting for a node that could never take it.
        if change is None or (change == _HARDWARE and not never):
            return None, CORE, None
        unit, ranked = self.part.unit, []
        for miss, stock in self.misses[change]:
            lacks = Supply(stock, unit.terms).lacks(unit.box.total)
            if miss.shortfall.resource == "node":  # It must be idle: the less is held, the better.
                gaps = [1 - stock.cores.bit_count() / stock.layout.cores.bit_count()]
            else:
                gaps = _gaps(lacks.values())
            distance = gaps, _AMONG_EQUALS.index(miss.cause), _gap(miss.shortfall), miss.rank
            ranked.append((distance, miss, lacks, stock))
        ranked.sort(key=lambda entry: entry[0])
        _, nearest, own, _ = ranked[0]
        lacking = nearest.shortfall
        key = next((key for key, each in own.items() if each == lacking), None)
        if key is None:  # as within a socket
            return nearest, DEVICE if DEVICE in unit.box.total else CORE, None
        for _, miss, lacks, stock in ranked[1:]:
            if key[0] == "gpu-memory" and stock.layout.unified and MEMORY in lacks:
                continue  # The room on its GPU is not really there.
            if lacks and (key not in lacks or _gap(lacks[key]) < _gap(lacking)):
                return nearest, key, (miss.rank, max(lacks.values(), key=_gap).resource)
        return nearest, key, None

    def _cause(self, nearest: Miss | None, never: bool) -> Cause:
        """Whether what is out of service is to blame depends on the whole request."""
        if nearest and nearest.cause != "withdrawn":
            return nearest.cause
        if never:
            return "constraint" if "constraint" in self.ranks else "too_small"
        return "busy"

    def _as_it_is(self, lacking: Shortfall, stock: FreeResources) -> Shortfall:
        """What a node lacks even when it is empty, with the numbers of the present."""
        unit = self.part.unit
        lacks = Supply(stock, unit.terms).lacks(unit.box.total).values()
        verdict = self.place(unit, stock)
        alike = (each for each in lacks if each[:2] == lacking[:2] and lacking.per == "node")
        return next(alike, verdict if isinstance(verdict, Shortfall) else lacking)

    def _refuses(self, stock: FreeResources, ranks: int, cause: Cause, change: int) -> bool:
        unit = self.part.unit
        if not ranks or isinstance(verdict := self.place(unit, stock), Placement):
            return False
        if verdict is TOO_INTRICATE:
            cause = "search_limit"
        elif cause == "too_small" and unit.terms.gpu and self._fits(unit, stock, unfiltered=True):
            cause = "gpu_filter"
        elif cause != "reserved" and unit.box.confined and self._fits(unit, stock):
            cause = "locality"
        self._miss(stock, ranks, cause, change, verdict)
        return True

    def _miss(
        self, stock: FreeResources, ranks: int, cause: Cause, change: int, lacking: Shortfall
    ) -> None:
        self._note(cause, ranks)
        miss = Miss(next(ascending(ranks)), cause, lacking)
        self.misses.setdefault(change, []).append((miss, stock))

    def _fits(self, unit: Load, stock: FreeResources, *, unfiltered: bool = False) -> bool:
        """Without its required locality, or else without its GPU filter."""
        terms = unit.terms._replace(gpu=None) if unfiltered else unit.terms
        needs = unit.needs if unfiltered else _anywhere(unit.needs)
        relaxed = self.part.bench.load(needs, unit.exclusive, terms)
        return isinstance(self.place(relaxed, stock), Placement)

    def _note(self, cause: Cause, ranks: int) -> None:
        if ranks:
            self.ranks[cause] = self.ranks.get(cause, 0) | ranks


def _total(demands: Iterable[tuple[Part, int]]) -> Amounts:
    total: Amounts = {}
    for part, count in demands:
        for key, each in part.unit.box.total.items():
            total[key] = total.get(key, 0) + each * count
    return total


def _in_all(
    amounts: Amounts, stocks: Mapping[FreeResources, int], terms: Terms
) -> tuple[tuple[str, int], Shortfall] | None:
    """What so many nodes with each stock lack between them."""
    supplies = [(Supply(stock, terms), nodes) for stock, nodes in stocks.items()]
    for key, wanted in sorted(amounts.items(), key=lambda item: item[0] == CORE):
        found = sum(supply.of(key, supply.layout.node) * nodes for supply, nodes in supplies)
        if found >= wanted:
            continue
        if key[0] == "gpu-memory":
            room = sum(s.shares_by_memory(key[1], s.layout.node) * n for s, n in supplies)
            if room >= wanted:
                return key, Shortfall(MPS_CLIENT, wanted, found, "cluster")
            found = room
        kind, size = ("gpu", 1) if key == DEVICE else (key[0], key[1] or 1)
        return key, Shortfall(kind, wanted * size, found * size, "cluster")
    return None


def _representative(stock: FreeResources, unit: Load) -> FreeResources:
    """A stock that gets the same verdict, and that many more nodes have in common."""
    if unit.box.confined or stock.out_cores or stock.out_memory or stock.idle:
        return stock
    if not unit.exclusive:
        layout = stock.layout
        memory = stock.memory if MEMORY in unit.box.total or layout.unified else layout.memory
        stock = stock._replace(memory=memory, gpus=stock.gpus if unit.box.needs_devices else 0)
    return stock._replace(cores=(1 << stock.cores.bit_count()) - 1)


def _anywhere(needs: Needs) -> Needs:
    return tuple(need._replace(local=False, children=_anywhere(need.children)) for need in needs)


def _gap(lacking: Shortfall) -> float:
    return 1 - lacking.available / lacking.wanted


def _gaps(lacks: Iterable[Shortfall]) -> list[float]:
    """The less is the closer: a node is judged by what it is shortest of, then by the next."""
    return sorted(map(_gap, lacks), reverse=True)
