"""One kind of thing that a request puts on nodes: a `node` vertex, or a slot that names none."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match import scoring
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.load import Load, Terms
from skerry.scheduler.match.locality import place_and_judge
from skerry.scheduler.match.need import Need
from skerry.scheduler.match.placement import Placement, place
from skerry.scheduler.match.policy import Order, Policy
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.match.site import Site

_PLACEMENTS = 16_384  # of about 600 bytes each, and more for a node full of slots
_LOADS = 4_096
_MISSES = 6  # about as dear as reading a gauge


class Bench:
    """What all of a matcher's plans share."""

    def __init__(self, site: Site, policy: Policy) -> None:
        self.site = site
        self.policy = policy
        self.place: Callable[[Load, FreeResources], Placement | Shortfall] = lru_cache(_PLACEMENTS)(
            place_and_judge if policy.packs else place
        )
        self.load = lru_cache(_LOADS)(Load)


class Part:
    """A unit is one node's contents, or one slot; a node takes one of the first kind at most."""

    def __init__(self, need: Need, terms: Terms, allowed: int, bench: Bench) -> None:
        self.need = need
        self.bench = bench
        self.one_per_node = need.type == "node"
        self.needs = need.children if self.one_per_node else (need.times(1),)
        self.unit = unit = bench.load(self.needs, need.exclusive, terms)
        self.buckets = bench.site.grid.at_least(unit.cores, unit.gpus, idle=unit.exclusive)
        shapes = bench.site.ranks_of.items()
        self.hosts = allowed & sum(
            ranks for layout, ranks in shapes if self._counts_suffice(FreeResources.unused(layout))
        )
        self._hosts = None if self.hosts == bench.site.everyone else self.hosts
        self._floors = [] if unit.exclusive else scoring.floors(unit.box.total)
        self.preference = scoring.preference(unit.box.total) if bench.policy.packs else None
        self._loads = {1: unit}  # no more than a node has cores or devices

    def load(self, units: int) -> Load:
        if units not in self._loads:
            self._loads[units] = self.bench.load((self.need.times(units),), False, self.unit.terms)
        return self._loads[units]

    def narrow(self, among: int | None) -> int | None:
        """Those of the nodes that have the right shape. None stands for all."""
        if self._hosts is None:
            return among
        return self._hosts if among is None else among & self._hosts

    def candidates(
        self, index: Index, among: int | None, order: Order, buckets: int
    ) -> Iterator[int]:
        if self.preference is None:
            if not self._floors:
                return order(index, buckets, among)
            return self._with_amounts(index, among, order, buckets)
        measure, least = self.preference
        gauge = index.gauge(measure)
        among = self._gauged(index, among)
        preferred = gauge.at_least(least, among)
        tiers = chain(gauge.least_first(preferred), [among ^ preferred])
        return chain.from_iterable(order(index, buckets, tier) for tier in tiers)

    def _with_amounts(
        self, index: Index, among: int | None, order: Order, buckets: int
    ) -> Iterator[int]:
        """Amounts are seldom what runs out, so the gauges are read only after a few misses."""
        seen, misses = [], 0
        for rank in order(index, buckets, among):
            seen.append(rank)
            stock = index.stocks[rank]
            if all(read(stock, argument) >= least for (read, argument), least in self._floors):
                yield rank
            elif (misses := misses + 1) > _MISSES:
                yield from order(index, buckets, self._gauged(index, among) & ~to_mask(seen))
                return

    def _gauged(self, index: Index, among: int | None) -> int:
        among = self.hosts if among is None else among
        for measure, least in self._floors:
            among = index.gauge(measure).at_least(least, among)
        return among

    def has_room(self, index: Index, among: int | None, units: int) -> bool:
        """By free cores and GPUs alone, so False is certain and True is not."""
        cores, gpus = self.unit.cores, self.unit.gpus
        counts, members = index.grid.counts, index.nodes
        for bucket in ascending(self.buckets & index.filled):
            nodes = members[bucket] if among is None else members[bucket] & among
            if not nodes:
                continue
            each = 1
            if not self.one_per_node:
                each = counts[bucket].cores // cores if cores else units
                if gpus:
                    each = min(each, counts[bucket].gpus // gpus)
            units -= each * nodes.bit_count()
            if units <= 0:
                return True
        return False

    def most(self, stock: FreeResources, limit: int) -> tuple[int, Placement | None]:
        """How many units, up to the limit, fit on a node together, and where."""
        place = self.bench.place
        if self.one_per_node or limit == 1:
            limit = 1
        elif self.unit.plain and not self._floors and not self.unit.terms.gpu:
            cores, gpus, _ = stock.offered()
            limit = min(limit, cores.bit_count() // self.unit.cores)
            limit = min(limit, gpus.bit_count() // self.unit.gpus) if self.unit.gpus else limit
        else:
            supply = Supply(stock, self.unit.terms)
            copies = supply.copies(self.unit.box.total, stock.layout.node)
            limit = min(limit, copies if self.unit.box.total else stock.layout.cores.bit_count())
        good, best, trial = 0, None, limit
        while trial > good:
            placement = place(self.load(trial), stock)
            if isinstance(placement, Placement):
                good, best = trial, placement
            else:
                limit = trial - 1
            trial = (good + limit + 1) // 2
        return good, best

    def _counts_suffice(self, stock: FreeResources) -> bool:
        supply = Supply(stock, self.unit.terms)
        return supply.shortfall(self.unit.box, stock.layout.node) is None
