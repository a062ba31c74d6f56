"""Chunks, and the solver for a request of one chunk.

A chunk is one kind of thing that a request puts on nodes: a `node` vertex, or a slot that names
none. Its units are alike, so taking the best nodes in turn finds a match if there is one.
"""

import heapq
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from math import inf

from skerry.jobspec.count import Count
from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.column import ZERO, Column
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import ClusterIndex, Index
from skerry.scheduler.match.mix import Demand, Mix
from skerry.scheduler.match.placement import (
    Fragmented,
    Placement,
    has_distant_cores,
    place,
    place_and_rate,
)
from skerry.scheduler.match.policy import (
    Order,
    Policy,
    extremes,
    fewest_nodes,
    floors,
    least_loss_first,
    preference,
)
from skerry.scheduler.match.request import MEMORY, MIG, MatchOptions, Need, NodeRequest
from skerry.scheduler.match.search import Interrupted, tally
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.model.allocation import Allocation, Grant

_PLACEMENTS = 16_384  # of about 600 bytes each, and more for a node full of slots
_NODE_REQUESTS = 4_096
_MISSES = 6  # about as dear as reading a gauge
_UNBOUNDED = 1 << 62
_TRIES_ON_ONE_NODE = 4  # keeping slots together is only a preference, so do not look far
_TRIES_FOR_LOCALITY = 4  # and so is this: the nodes passed over, before one of them is taken
_new = tuple.__new__
_Found = tuple[list[Grant], int]  # and how many units they have


class MatchContext:
    """The cluster, policy and memos that all of a matcher's compiled requests share."""

    def __init__(self, cluster_index: ClusterIndex, policy: Policy) -> None:
        self.cluster_index = cluster_index
        self.policy = policy
        self.grid = cluster_index.grid
        self.place = lru_cache(_PLACEMENTS)(self._place)
        self.request = lru_cache(_NODE_REQUESTS)(NodeRequest)
        self.placed = 0  # how many placements the memo has not spared
        self.limit = inf  # of those, past which the next raises `Interrupted`

    def _place(self, request: NodeRequest, avail: FreeResources) -> Placement | Shortfall:
        if self.placed > self.limit or tally.choices > tally.limit:
            raise Interrupted
        self.placed += 1
        return place_and_rate(request, avail) if self.policy.packs else place(request, avail)


class Chunk:
    """Units that are each one node's contents, or one slot. A node takes one of the former."""

    def __init__(
        self, need: Need, options: MatchOptions, allowed: int, context: MatchContext
    ) -> None:
        self.need = need
        self.context = context
        self.one_per_node = need.type == "node"
        self.needs = need.children if self.one_per_node else (need.times(1),)
        self.unit = unit = context.request(self.needs, need.exclusive, options)
        self.buckets = context.grid.at_least(unit.cores, unit.gpus, idle=unit.exclusive)
        shapes = context.cluster_index.ranks_of.items()
        self.hosts = allowed & sum(
            ranks for topo, ranks in shapes if self._counts_suffice(FreeResources.unused(topo))
        )
        self._hosts = None if self.hosts == context.cluster_index.working_ranks else self.hosts
        self._floors = [] if unit.exclusive else floors(unit.vertex.total)
        self.preference = preference(unit.vertex.total) if context.policy.packs else None
        self._requests = {1: unit}  # no more than a node has cores or devices

    def request(self, units: int) -> NodeRequest:
        if units not in self._requests:
            needs = (self.need.times(units),)
            self._requests[units] = self.context.request(needs, False, self.unit.options)
        return self._requests[units]

    def narrow(self, among: int | None) -> int | None:
        """Return those of the nodes that have the right shape. None stands for all."""
        if self._hosts is None:
            return among
        return self._hosts if among is None else among & self._hosts

    def candidates(
        self, index: Index, among: int | None, order: Order, buckets: int
    ) -> Iterator[int]:
        """Yield the ranks that may take a unit, in the policy's order."""
        if self.preference is None:
            if not self._floors:
                return order(index, buckets, among)
            return self._with_amounts(index, among, order, buckets)
        return self.in_line(index, self.gauged(index, among), order, buckets)

    def in_line(self, index: Index, gauged: int, order: Order, buckets: int) -> Iterator[int]:
        """Do as `candidates`, among nodes that have passed `gauged`."""
        if self.preference is None:
            return order(index, buckets, gauged)
        preferred = self.preferred(index, gauged)
        tiers = chain(index.gauge(self.preference[0]).least_first(preferred), [gauged ^ preferred])
        return chain.from_iterable(order(index, buckets, tier) for tier in tiers)

    def preferred(self, index: Index, among: int) -> int:
        """Return those of the nodes that go first, as where a share can join a shared GPU."""
        if self.preference is None:
            return 0
        measure, least = self.preference
        return index.gauge(measure).at_least(least, among)

    def _with_amounts(
        self, index: Index, among: int | None, order: Order, buckets: int
    ) -> Iterator[int]:
        """Yield candidates, reading gauges only after a few misses: amounts seldom run out."""
        seen, misses = [], 0
        for rank in order(index, buckets, among):
            seen.append(rank)
            avail = index.free[rank]
            if all(read(avail, argument) >= least for (read, argument), least in self._floors):
                yield rank
            elif (misses := misses + 1) > _MISSES:
                yield from order(index, buckets, self.gauged(index, among) & ~to_mask(seen))
                return

    def gauged(self, index: Index, among: int | None) -> int:
        """Return those of the nodes that have enough of each amount."""
        among = self.hosts if among is None else among
        for measure, least in self._floors:
            among = index.gauge(measure).at_least(least, among)
        return among

    def has_room(self, index: Index, among: int | None, units: int) -> bool:
        """Return whether cores and GPUs suffice by count. False is certain, and True is not."""
        for each, nodes in self._by_bucket(index, among):
            units -= each * nodes.bit_count()
            if units <= 0:
                return True
        return False

    def units_by_node(self, index: Index) -> Column:
        """Return how many units `may_take` counts on each node."""
        tiers: dict[int, int] = {}
        for each, nodes in self._by_bucket(index, self.gauged(index, None)):
            tiers[each] = tiers.get(each, 0) | nodes
        return ZERO.flipped(tiers)

    def may_take(self, index: Index, among: int | None, units: int) -> bool:
        """Do as `has_room`, on the nodes that have the right shape and the amounts for one unit."""
        return self.has_room(index, self.gauged(index, self.narrow(among)), units)

    def lacks_amounts(self, index: Index, among: int | None, units: int) -> bool:
        """Return whether the gauges leave too few nodes, which spares trying each of the others."""
        return bool(self._floors) and not self.has_room(index, self.gauged(index, among), units)

    def most(self, avail: FreeResources, limit: int) -> tuple[int, Placement | None]:
        """Return how many units, up to the limit, fit on a node together, and where."""
        place = self.context.place
        if self.one_per_node or limit == 1:
            limit = 1
        elif self.unit.plain and not self.unit.options.gpu:
            cores, gpus, _ = avail.offered()
            limit = min(limit, cores.bit_count() // self.unit.cores)
            limit = min(limit, gpus.bit_count() // self.unit.gpus) if self.unit.gpus else limit
            if memory := self.unit.vertex.total.get(MEMORY):
                limit = min(limit, max(avail.memory, 0) // memory)
        else:
            supply = Supply(avail, self.unit.options)
            copies = supply.copies(self.unit.vertex.total, avail.topo.node)
            limit = min(limit, copies if self.unit.vertex.total else avail.topo.cores.bit_count())
        good, best, trial = 0, None, limit
        while trial > good:
            placement = place(self.request(trial), avail)
            if isinstance(placement, Placement):
                good, best = trial, placement
            else:
                limit = trial - 1
            trial = (good + limit + 1) // 2
        return good, best

    def _by_bucket(self, index: Index, among: int | None) -> Iterator[tuple[int, int]]:
        """Yield how many units the free cores and GPUs allow, with the nodes that have those."""
        cores, gpus = self.unit.cores, self.unit.gpus
        counts, members = index.grid.counts, index.nodes
        for bucket in ascending(self.buckets & index.filled):
            if nodes := members[bucket] if among is None else members[bucket] & among:
                each = 1
                if not self.one_per_node:
                    each = counts[bucket].cores // cores if cores else _UNBOUNDED
                    each = min(each, counts[bucket].gpus // gpus) if gpus else each
                yield each, nodes

    def _counts_suffice(self, avail: FreeResources) -> bool:
        supply = Supply(avail, self.unit.options)
        return supply.shortfall(self.unit.vertex, avail.topo.node) is None


class Single:
    """Matches a request of one chunk."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.count: Count = chunk.need.count
        self._policy = policy = chunk.context.policy
        self._place = chunk.context.place
        self._limit = self.count.largest(_UNBOUNDED)
        # Filling shared GPUs, and taking the smallest slice, come before locality.
        self._skips = 0 if chunk.preference else _TRIES_FOR_LOCALITY
        # Most jobs want one unit and get the first node in line, so try that without a search.
        is_simple = self._limit == 1 and chunk.unit.cores and chunk.narrow(None) is None
        self._tries_the_fullest = policy.packs and is_simple and not chunk.preference
        # The mix decides once more kinds than this run: among equal jobs there is nothing to gain.
        self._plain_kinds = 1 if chunk.unit.vertex.needs_devices else 0
        has_choice = policy.packs and chunk.hosts & chunk.hosts - 1 and not chunk.unit.exclusive
        if not has_choice or MIG in chunk.unit.vertex.total:
            self._plain_kinds = _UNBOUNDED
        self._find = self._on_nodes
        if not chunk.one_per_node and policy.spreads:
            self._find = self._by_core_id
        elif not chunk.one_per_node and self._limit > 1:
            self._find = self._in_slots
            cores, gpus = chunk.unit.cores * self._limit, chunk.unit.gpus * self._limit
            self._together = chunk.context.grid.at_least(cores, gpus, idle=False)

    @cached_property
    def _demand(self) -> Demand:
        """What the request takes of a node, if it has one node or all its slots stay on one."""
        chunk = self.chunk
        return Demand.of(chunk.unit.vertex.total, 1 if chunk.one_per_node else self._limit)

    def match(self, index: Index, among: int | None, mix: Mix | None = None) -> Allocation | None:
        if mix and len(mix.counts) > self._plain_kinds and not mix.stands_aside:
            return self.counted(index, among, mix)[0]
        may_try = self._tries_the_fullest and among is None
        if may_try and (buckets := self.chunk.buckets & index.filled):
            nodes = index.nodes[(buckets & -buckets).bit_length() - 1]
            rank = (nodes ^ nodes - 1).bit_length() - 1
            placement = self._place(self.chunk.unit, index.free[rank])
            if type(placement) is Placement:
                return _new(Allocation, ((_new(Grant, (rank, *placement)),), ()))
        return self.counted(index, among)[0]

    def counted(
        self, index: Index, among: int | None, mix: Mix | None = None
    ) -> tuple[Allocation | None, int]:
        """Return the allocation, and how many units it has."""
        chunk, count = self.chunk, self.count
        if not chunk.buckets & index.filled:
            return None, 0
        among = chunk.narrow(among)
        if among == 0 or (count.min > 1 and not chunk.has_room(index, among, count.min)):
            return None, 0
        if count.min > _MISSES and chunk.lacks_amounts(index, among, count.min):
            return None, 0
        grants, found = self._find(index, among, self._limit, mix)
        if found != self._limit:
            if found < count.min:
                return None, 0
            if count.largest(found) != found:
                grants, found = self._find(index, among, count.largest(found), mix)
        if len(grants) > 1:
            grants.sort()
        if not chunk.unit.vertex.total and not chunk.unit.exclusive:  # a bare node is only checked
            grants = [grant for grant in grants if grant.cores]
        return _new(Allocation, (tuple(grants), ())), found

    def _in_order(
        self, index: Index, among: int | None, buckets: int, mix: Mix | None, units: int
    ) -> Iterator[int]:
        """Return the candidates for so many units each, those that the mix prefers first."""
        chunk, order = self.chunk, self._policy.order
        if mix is None:
            return chunk.candidates(index, among, order, buckets)
        in_line = chunk.in_line(index, among := chunk.gauged(index, among), order, buckets)
        if (first := next(in_line, None)) is None:
            return in_line
        if (preferred := chunk.preferred(index, among)) >> first & 1:
            among = preferred
        if (worth := mix.worth()).lacks_empty_nodes:
            width = index.grid.row
            buckets &= ((1 << width) - 1) << index.bucket_of(first) // width * width
        loss, request = partial(worth.loss, self._demand), chunk.request(units)

        def is_local(avail: FreeResources) -> bool:
            placement = self._place(request, avail)
            return type(placement) is Placement and not has_distant_cores(avail.topo, placement)

        rivals, has_gpus = extremes(index, buckets, among), request.vertex.needs_devices
        best = least_loss_first(index, rivals, first, loss, is_local, has_gpus=has_gpus)
        return _unique(chain(best, [first], in_line))

    def _on_nodes(self, index: Index, among: int | None, limit: int, mix: Mix | None) -> _Found:
        chunk, place, avails = self.chunk, self._place, index.free
        ranks = self._in_order(index, among, chunk.buckets, mix, 1)
        unit, skips, avail = chunk.unit, self._skips, None
        grants: list[Grant] = []
        passed: list[Grant] = []
        for rank in ranks:
            if passed and (not skips or index.kind_of(rank) != index.kind_of(passed[0].rank)):
                grants += passed[: limit - len(grants)]
                passed.clear()
                if len(grants) == limit:
                    break
            if avails[rank] is not avail:
                avail = avails[rank]
                placement = place(unit, avail)
            if isinstance(placement, Shortfall):
                continue
            if skips and isinstance(placement, Fragmented):
                passed.append(_new(Grant, (rank, *placement)))
                skips -= 1
                continue
            grants.append(_new(Grant, (rank, *placement)))
            if len(grants) == limit:
                break
        if passed:
            grants += passed[: limit - len(grants)]
        return grants, len(grants)

    def _in_slots(self, index: Index, among: int | None, limit: int, mix: Mix | None) -> _Found:
        chunk, order = self.chunk, self._policy.order
        if self._policy.packs:
            if limit == self._limit and (grant := self._on_one_node(index, among, mix)):
                return [grant], limit
            order = fewest_nodes
        grants, left = [], limit
        for rank in chunk.candidates(index, among, order, chunk.buckets):
            units, placement = chunk.most(index.free[rank], left)
            if placement:
                grants.append(_new(Grant, (rank, *placement)))
                left -= units
                if not left:
                    break
        return grants, limit - left

    def _on_one_node(self, index: Index, among: int | None, mix: Mix | None) -> Grant | None:
        """Put all slots on one node of the kind that is next in line: open no empty one early."""
        chunk, block = self.chunk, index.grid.block
        first = next(chunk.candidates(index, among, self._policy.order, chunk.buckets), None)
        if first is None:
            return None
        buckets = self._together & ((1 << block) - 1) << index.kind_of(first) * block
        ranks = self._in_order(index, among, buckets, mix, self._limit)
        fallback = None
        for rank in islice(ranks, _TRIES_ON_ONE_NODE):
            units, placement = chunk.most(index.free[rank], self._limit)
            if placement and units == self._limit:
                grant = _new(Grant, (rank, *placement))
                if not self._skips or not isinstance(placement, Fragmented):
                    return grant
                fallback = fallback or grant
        return fallback

    def _by_core_id(self, index: Index, among: int | None, limit: int, mix: Mix | None) -> _Found:
        """Spread slots so that core 0 of every node goes before any core 1, or the reverse."""
        chunk, high = self.chunk, self._policy.high
        offers: list[tuple[int, int, int, Placement]] = []

        def offer(rank: int, units: int) -> None:
            placement = self._place(chunk.request(units), index.free[rank])
            if isinstance(placement, Placement):
                ids = placement.cores or placement.gpus
                worst = -next(ascending(ids), 0) if high else ids.bit_length()
                heapq.heappush(offers, (worst, -rank if high else rank, units, placement))

        for rank in chunk.candidates(index, among, self._policy.order, chunk.buckets):
            offer(rank, 1)
        grants: dict[int, Grant] = {}
        found = 0
        while offers and found < limit:
            _, rank, units, placement = heapq.heappop(offers)
            grants[abs(rank)] = Grant(abs(rank), *placement)
            found += 1
            offer(abs(rank), units + 1)
        return list(grants.values()), found


def _unique(ranks: Iterator[int]) -> Iterator[int]:
    seen = set()
    for rank in ranks:
        if rank not in seen:
            seen.add(rank)
            yield rank
