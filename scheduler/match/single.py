"""Matching a request of one part. Its units are alike, so taking the best in turn is complete."""

import heapq
from itertools import islice

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Part
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.locality import Strained
from skerry.scheduler.match.placement import Placement
from skerry.scheduler.match.policy import fewest_nodes
from skerry.scheduler.match.shortfall import Shortfall
from skerry.scheduler.model.allocation import Allocation, Grant

_UNBOUNDED = 1 << 62
_TRIES_ON_ONE_NODE = 4  # keeping slots together is only a preference, so do not look far
_TRIES_FOR_LOCALITY = 4  # and so is this: the nodes passed over, before one of them is taken
_new = tuple.__new__


class Single:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.count: Count = part.need.count
        self._policy = policy = part.bench.policy
        self._place = part.bench.place
        self._limit = self.count.largest(_UNBOUNDED)
        # Filling shared GPUs, and taking the smallest slice, come before locality.
        self._patience = 0 if part.preference else _TRIES_FOR_LOCALITY
        # Most jobs want one unit and get the first node in line, so try that without a search.
        is_simple = self._limit == 1 and part.unit.cores and part.narrow(None) is None
        self._tries_the_fullest = policy.packs and is_simple and not part.preference
        self._find = self._on_nodes
        if not part.one_per_node and policy.spreads:
            self._find = self._by_core_id
        elif not part.one_per_node and self._limit > 1:
            self._find = self._in_slots
            unit = part.unit
            self._together = part.bench.site.grid.at_least(
                unit.cores * self._limit, unit.gpus * self._limit, idle=False
            )

    def match(self, index: Index, among: int | None) -> Allocation | None:
        if (
            self._tries_the_fullest
            and among is None
            and (buckets := self.part.buckets & index.filled)
        ):
            nodes = index.nodes[(buckets & -buckets).bit_length() - 1]
            rank = (nodes ^ nodes - 1).bit_length() - 1
            placement = self._place(self.part.unit, index.stocks[rank])
            if type(placement) is Placement:
                return _new(Allocation, ((_new(Grant, (rank, *placement)),), ()))
        return self.counted(index, among)[0]

    def counted(self, index: Index, among: int | None) -> tuple[Allocation | None, int]:
        """The allocation, and how many units it has."""
        part, count = self.part, self.count
        if not part.buckets & index.filled:
            return None, 0
        among = part.narrow(among)
        if among == 0 or (count.min > 1 and not part.has_room(index, among, count.min)):
            return None, 0
        grants, found = self._find(index, among, self._limit)
        if found != self._limit:
            if found < count.min:
                return None, 0
            if count.largest(found) != found:
                grants, found = self._find(index, among, count.largest(found))
        if len(grants) > 1:
            grants.sort()
        if not part.unit.box.total and not part.unit.exclusive:  # a bare node is only checked
            grants = [grant for grant in grants if grant.cores]
        return _new(Allocation, (tuple(grants), ())), found

    def _on_nodes(self, index: Index, among: int | None, limit: int) -> tuple[list[Grant], int]:
        part, place, stocks = self.part, self._place, index.stocks
        unit, patience, stock = part.unit, self._patience, None
        grants: list[Grant] = []
        passed: list[Grant] = []
        for rank in part.candidates(index, among, self._policy.order, part.buckets):
            if passed and (not patience or index.kind_of(rank) != index.kind_of(passed[0].rank)):
                grants += passed[: limit - len(grants)]
                passed.clear()
                if len(grants) == limit:
                    break
            if stocks[rank] is not stock:
                stock = stocks[rank]
                placement = place(unit, stock)
            if isinstance(placement, Shortfall):
                continue
            if patience and isinstance(placement, Strained):
                passed.append(_new(Grant, (rank, *placement)))
                patience -= 1
                continue
            grants.append(_new(Grant, (rank, *placement)))
            if len(grants) == limit:
                break
        if passed:
            grants += passed[: limit - len(grants)]
        return grants, len(grants)

    def _in_slots(self, index: Index, among: int | None, limit: int) -> tuple[list[Grant], int]:
        part, order = self.part, self._policy.order
        if self._policy.packs:
            if limit == self._limit and (grant := self._on_one_node(index, among)):
                return [grant], limit
            order = fewest_nodes
        grants, left = [], limit
        for rank in part.candidates(index, among, order, part.buckets):
            units, placement = part.most(index.stocks[rank], left)
            if placement:
                grants.append(_new(Grant, (rank, *placement)))
                left -= units
                if not left:
                    break
        return grants, limit - left

    def _on_one_node(self, index: Index, among: int | None) -> Grant | None:
        """Only on the kind of node that is next in line: it opens no empty node early."""
        part, block = self.part, index.grid.block
        first = next(part.candidates(index, among, self._policy.order, part.buckets), None)
        if first is None:
            return None
        buckets = self._together & ((1 << block) - 1) << index.kind_of(first) * block
        ranks = part.candidates(index, among, self._policy.order, buckets)
        fallback = None
        for rank in islice(ranks, _TRIES_ON_ONE_NODE):
            units, placement = part.most(index.stocks[rank], self._limit)
            if placement and units == self._limit:
                grant = _new(Grant, (rank, *placement))
                if not self._patience or not isinstance(placement, Strained):
                    return grant
                fallback = fallback or grant
        return fallback

    def _by_core_id(self, index: Index, among: int | None, limit: int) -> tuple[list[Grant], int]:
        """Core 0 of every node goes before any core 1, or the reverse."""
        part, high = self.part, self._policy.high
        offers: list[tuple[int, int, int, Placement]] = []

        def offer(rank: int, units: int) -> None:
            placement = self._place(part.load(units), index.stocks[rank])
            if isinstance(placement, Placement):
                ids = placement.cores or placement.gpus
                worst = -next(ascending(ids), 0) if high else ids.bit_length()
                heapq.heappush(offers, (worst, -rank if high else rank, units, placement))

        for rank in part.candidates(index, among, self._policy.order, part.buckets):
            offer(rank, 1)
        grants: dict[int, Grant] = {}
        found = 0
        while offers and found < limit:
            _, rank, units, placement = heapq.heappop(offers)
            grants[abs(rank)] = Grant(abs(rank), *placement)
            found += 1
            offer(abs(rank), units + 1)
        return list(grants.values()), found
