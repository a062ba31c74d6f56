"""Matches a request with several chunks, racks or shared pools, whose choices interact.

Slots that span nodes confine nothing, so their counts multiply through. No node or rack counts
twice. Nodes in the same condition are interchangeable, so the search tries how many of them to
use, and never which.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Chunk, MatchContext
from skerry.scheduler.match.column import Column
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.mix import Mix
from skerry.scheduler.match.placement import TOO_INTRICATE, Placement
from skerry.scheduler.match.request import MatchOptions, Need, Needs, NodeRequest
from skerry.scheduler.match.search import DeadEnd, GaveUp, Trail, explore
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Region

# Choices replayed. On idle nodes the answer is final, and worth a few tenths of a second.
_ALLOWANCE, _ALLOWANCE_WHEN_BUSY = 30_000, 3_000
_Units = tuple[tuple[Chunk, tuple[str, ...], int], ...]  # on a node: chunk, spanning slots, count
_COMBINATIONS = 256  # of units on one node, whose requests are remembered


class Scope(NamedTuple):
    """The region in which a need is being placed."""

    region: Region
    claimed: int = 0  # the nodes of the exclusive regions that it is in


class _Lead(NamedTuple):
    """The unit on the first node of something, where the slots that span it are listed."""

    rank: int
    chunk: Chunk
    labels: list[str]


class Capacities:
    """How many units of each chunk some nodes take. The index must not change while it is in use.

    It counts free cores and GPUs, which is mostly right, until it is set to be exact.
    """

    def __init__(self, index: Index, *, is_exact: bool = False) -> None:
        self.index, self.is_exact = index, is_exact
        self._counted: dict[Hashable, Column] = {}
        self._placed: dict[Hashable, tuple[int, int]] = {}  # units, and how many were sought

    def reach(self, chunk: Chunk, among: int, count: int, *, is_one_of_many: bool) -> bool:
        """Return whether the nodes take so many. False is certain, and True only if exact."""
        index, kind = self.index, (chunk.unit, chunk.one_per_node)
        if not is_one_of_many:
            may_take = chunk.may_take(index, among, count)
        else:
            if kind not in self._counted:
                self._counted[kind] = chunk.units_by_node(index)
            may_take = self._counted[kind].total(among) >= count
        if not (may_take and self.is_exact):
            return may_take
        found, sought = self._placed.get((kind, among), (0, 0))
        if found == sought < count:
            found, order = 0, chunk.context.policy.order
            for rank in chunk.candidates(index, chunk.narrow(among), order, chunk.buckets):
                if (found := found + chunk.most(index.free[rank], count - found)[0]) == count:
                    break
            self._placed[kind, among] = found, count
        return found >= count


_rank = attrgetter("rank")
_new = tuple.__new__


class Composite:
    """Matches a request that is more than one chunk, by a bounded search."""

    def __init__(
        self, needs: Needs, options: MatchOptions, allowed: int, context: MatchContext
    ) -> None:
        self.options, self.allowed, self.context = options, allowed, context
        self.cluster_index = context.cluster_index
        self.chunks: dict[Need, Chunk] = {}
        self.demands: list[tuple[Need, int]] = []  # each chunk and shared pool, with its total
        self.root = Need("slot", children=self._compile(needs, 1), wide=True)
        self.top = Scope(self.cluster_index.regions[0])
        self.request = lru_cache(_COMBINATIONS)(partial(_node_request, context, options))

    def match(self, index: Index, among: int | None, mix: Mix | None = None) -> Allocation | None:
        """Return an allocation, or None. Raises GaveUp if the search is too long."""
        return self.match_within(Capacities(index), among)

    def match_within(self, capacities: Capacities, among: int | None) -> Allocation | None:
        """Do as `match`. If counting misleads it, it leaves the capacities exact."""
        index, among = capacities.index, self.allowed if among is None else among & self.allowed
        if not capacities.is_exact and self.may_fit(capacities, among):
            with suppress(DeadEnd, GaveUp):
                return _Attempt(self, capacities, among, Trail()).run().allocation
            capacities.is_exact = True
        if not (capacities.is_exact and self.may_fit(capacities, among)):
            return None
        try:
            found = self._search(capacities, among)
        except GaveUp:
            # Otherwise it might need every node idle, which its reservation does not bring about.
            if not (found := self._when_empty and self._when_empty.repeated(index, among)):
                raise
        return found.allocation if found else None

    @cached_property
    def _when_empty(self) -> "_Attempt | None":
        """The arrangement on the empty cluster, for which the job was admitted."""
        with suppress(GaveUp):
            return self._search(Capacities(self.cluster_index.unused, is_exact=True), self.allowed)
        return None

    def _search(self, capacities: Capacities, among: int) -> "_Attempt | None":
        index = capacities.index
        busy = index.nodes_in(index.grid.all ^ index.grid.idle) & among
        allowance = _ALLOWANCE_WHEN_BUSY if busy else _ALLOWANCE
        nodes = among & ~index.unavailable | 1 << self.cluster_index.pool_rank

        def key() -> Hashable:
            # Not the other nodes, or an exit there would make an interrupted search begin again.
            avails = tuple(map(index.free.__getitem__, ascending(nodes)))
            return self.root, self.options, self.context.policy, among, nodes, avails

        return explore(lambda trail: _Attempt(self, capacities, among, trail).run(), allowance, key)

    def may_fit(self, capacities: Capacities, among: int | None) -> bool:
        """Return False if some part lacks room."""
        among = self.allowed if among is None else among & self.allowed
        if self._lacks_in_all(capacities.index, among):
            return False
        return self.suffices(self.root, 1, self.top.region, capacities, among)

    def suffices(
        self, need: Need, times: int, region: Region, capacities: Capacities, among: int
    ) -> bool:
        """Return whether each chunk would fit if it were alone."""
        count = times * need.amount
        if chunk := self.chunks.get(need):
            is_inner = region is not self.top.region
            return capacities.reach(chunk, among & region.ranks, count, is_one_of_many=is_inner)
        if need.type == "slot":
            return all(self.suffices(c, count, region, capacities, among) for c in need.children)
        if need.type in self.cluster_index.shared_pools:
            return self.pool_total(need.type, region, capacities.index) >= count
        usable = self.usable_regions(need, region, capacities, among)
        return any(found >= count for found, _ in enumerate(usable, 1))

    def usable_regions(
        self, need: Need, outer: Region, capacities: Capacities, among: int
    ) -> Iterator[Region]:
        index = capacities.index
        idle = index.nodes_in(index.grid.idle) & among if need.exclusive else 0
        for region in self.cluster_index.regions[:: -1 if self.context.policy.high else 1]:
            inside = _is_within(region, outer) and (region is not outer or outer is self.top.region)
            if region.group.type != need.type or not inside:
                continue
            if need.exclusive and region.ranks & ~idle:
                continue
            if all(self.suffices(each, 1, region, capacities, among) for each in need.children):
                yield region

    def pools_in(self, kind: str, region: Region) -> Mapping[str, Region]:
        homes = self.cluster_index.pool_homes[kind].items()
        return {vertex: home for vertex, home in homes if _is_within(home, region)}

    def pool_total(self, kind: str, region: Region, index: Index) -> int:
        pools = index.free[self.cluster_index.pool_rank]
        return sum(max(pools.pool(vertex), 0) for vertex in self.pools_in(kind, region))

    def _lacks_in_all(self, index: Index, among: int) -> bool:
        """Return whether the chunks together want more of something than is free."""
        wanted: Counter[str] = Counter()
        buckets = hosts = 0
        for need, count in self.demands:
            if chunk := self.chunks.get(need):
                wanted.update(gpu=count * chunk.unit.gpus, core=count * chunk.unit.cores)
                wanted.update(node=count * chunk.one_per_node)
                buckets |= chunk.buckets
                hosts |= chunk.hosts
            else:
                wanted[need.type] += count
        pools = self.cluster_index.pool_homes
        free = Counter({kind: self.pool_total(kind, self.top.region, index) for kind in pools})
        for bucket in ascending(buckets & index.filled):
            counts = index.grid.counts[bucket]
            size = (index.nodes[bucket] & among & hosts).bit_count()
            free["node"] += size
            free["gpu"] += size * counts.gpus
            free["core"] += size * counts.cores
        return any(count > free[kind] for kind, count in wanted.items())

    def _compile(self, needs: Needs, times: int) -> Needs:
        """Make the chunks, and order the needs choosiest first, so that one attempt often does."""
        ranked = []
        for need in needs:
            count = times * need.amount
            if need.type == "node" or not need.wide:
                if need not in self.chunks:
                    self.chunks[need] = Chunk(need, self.options, self.allowed, self.context)
                self.demands.append((need, count))
            elif need.type in self.cluster_index.shared_pools:
                self.demands.append((need, count))
            else:
                need = need._replace(children=self._compile(need.children, count))
            ranked.append(need)
        return tuple(sorted(ranked, key=self._choice))

    def _choice(self, need: Need) -> tuple[bool, int, bool, int, int]:
        has_region = any(each.type in self.cluster_index.region_types for each in need.walk())
        chunks = [self.chunks[each] for each in need.walk() if each in self.chunks]
        keys = [
            (c.hosts.bit_count(), not c.need.exclusive, -c.unit.gpus, -c.unit.cores) for c in chunks
        ]
        return not has_region, *min(keys, default=(0, False, 0, 0))


def _node_request(
    context: MatchContext, options: MatchOptions, units: _Units, is_claimed: bool
) -> NodeRequest:
    needs = []
    for chunk, labels, count in units:
        contents = chunk.needs
        for label in labels:
            contents = (Need("slot", children=contents, label=label),)
        needs.append(Need("slot", children=contents).times(count))
    exclusive = is_claimed or any(chunk.need.exclusive for chunk, _, _ in units)
    return context.request(tuple(needs), exclusive, options)


def _is_within(region: Region, outer: Region) -> bool:
    return f"{region.path}/".startswith(f"{outer.path}/")


class _Attempt:
    """One try. Unless the capacities are exact it is the only one, and leaves no trail on nodes."""

    def __init__(
        self, composite: Composite, capacities: Capacities, among: int, trail: Trail
    ) -> None:
        self.composite, self.capacities, self.index = composite, capacities, capacities.index
        self.among, self.trail = among, trail
        self.units: dict[int, dict[Chunk, int]] = {}  # by rank
        self.labelled: dict[int, list[_Lead]] = {}  # those of them at which slots are listed
        self.alone: dict[int, tuple[int, Placement | None]] = {}  # the most of their first chunk
        self.used = 0  # the keys of `units`
        self.counted = 0  # nodes that stand for a `node` vertex
        self.closed = 0  # nodes that stand for an exclusive one
        self.regions: set[str] = set()
        self.claimed = 0
        self.draws: list[tuple[str, int, Region]] = []

    def run(self) -> "_Attempt":
        self._assign(self.composite.root, 1, self.composite.top, is_listed=False)
        return self._allocate()

    def repeated(self, index: Index, among: int) -> "_Attempt | None":
        """Put the same units on the same nodes of another state, if they fit there."""
        twin = copy(self)
        twin.index, twin.alone = index, {}
        with suppress(DeadEnd):
            if not (self.used | self.claimed) & (~among | index.unavailable):
                return twin._allocate()
        return None

    def _allocate(self) -> "_Attempt":
        pools = self._draw()
        grants = map(self._grant, ascending(self.used | self.claimed))
        self.allocation = Allocation(tuple([g for g in grants if g.cores or any(g[1:])]), pools)
        return self

    def _assign(self, need: Need, times: int, scope: Scope, *, is_listed: bool) -> list[_Lead]:
        """Place `times` repetitions of the need. In a labelled slot, return their leads."""
        composite, size = self.composite, need.amount
        count, each = times * size, list[_Lead]()
        if chunk := composite.chunks.get(need):
            placed = self._place(chunk, count, scope)
            if is_listed:
                each = [_Lead(rank, chunk, []) for rank, units in placed for _ in range(units)]
        elif need.type == "slot":
            each = self._children(need, count, scope, is_listed or need.label is not None)
            for lead in each if need.label is not None else ():
                if not lead.labels:
                    self.labelled.setdefault(lead.rank, []).append(lead)
                lead.labels.append(str(need.label))
        elif need.type in composite.cluster_index.shared_pools:
            self.draws.append((need.type, count, scope.region))
        else:
            for inner in self._enter(need, count, scope):
                each += self._children(need, 1, inner, is_listed)
        if not is_listed or size == 1:
            return each
        return [min(each[start : start + size], key=_rank) for start in range(0, len(each), size)]

    def _children(self, need: Need, times: int, scope: Scope, is_listed: bool) -> list[_Lead]:
        leads = [self._assign(child, times, scope, is_listed=is_listed) for child in need.children]
        if not is_listed:
            return []
        return [min(own, key=_rank) for own in zip(*filter(None, leads), strict=True)]

    def _enter(self, need: Need, count: int, scope: Scope) -> Iterator[Scope]:
        among = self.among & ~(self.claimed & ~scope.claimed)
        if need.exclusive:
            among &= ~self.used
        usable = self.composite.usable_regions(need, scope.region, self.capacities, among)
        places = [(region, 1) for region in usable if region.path not in self.regions]
        for region, _ in self.trail.deal(count, places):
            if region.path in self.regions:
                raise DeadEnd
            self.regions.add(region.path)
            claim = region.ranks if need.exclusive else 0
            self.claimed |= claim
            yield Scope(region, scope.claimed | claim)
            self.closed |= claim

    def _place(self, chunk: Chunk, count: int, scope: Scope) -> list[tuple[int, int]]:
        """Return each node that takes some of the units, and how many."""
        among = self.among & scope.region.ranks & ~self.closed
        if chunk.one_per_node:
            among &= ~(self.used if chunk.need.exclusive else self.counted)
        order, narrowed = self.composite.context.policy.order, chunk.narrow(among) or 0
        own = narrowed & self.used  # loose memory, say, should join the job's slots
        ranks = chain(
            chunk.candidates(self.index, own, order, chunk.buckets),
            chunk.candidates(self.index, narrowed ^ own, order, chunk.buckets),
        )
        placed, left = [], count
        ceilings: dict[Hashable, int] = {}  # what the last node in each condition was given
        for rank in ranks:
            if self.capacities.is_exact:
                condition = self._condition(rank)
                most = self._most(chunk, rank, min(left, ceilings.get(condition, left)))
                units = ceilings[condition] = most and self.trail.pick(range(most, -1, -1))
            else:
                units = self._most(chunk, rank, left)
            if units:
                placed.append((rank, units))
                if not (left := left - units):
                    self._put(chunk, placed)
                    return placed
        self.trail.effort += among.bit_count() // 4  # looking at nodes is work too
        raise DeadEnd

    def _condition(self, rank: int) -> Hashable:
        own = frozenset(self.units[rank].items()) if rank in self.units else None
        return self.index.free[rank], own, self.composite.cluster_index.nodes[rank].ancestors

    def _most(self, chunk: Chunk, rank: int, limit: int) -> int:
        most, placement = chunk.most(self.index.free[rank], limit) if limit else (0, None)
        own = self.units.get(rank)
        if not own:
            self.alone[rank] = most, placement
        while most and own:
            joint = own | {chunk: own.get(chunk, 0) + most}
            if self._try(rank, tuple([(each, (), count) for each, count in joint.items()])):
                break
            most -= 1
        return most

    def _put(self, chunk: Chunk, placed: list[tuple[int, int]]) -> None:
        for rank, units in placed:
            own = self.units.setdefault(rank, {})
            own[chunk] = own.get(chunk, 0) + units
        self.used |= (nodes := to_mask(rank for rank, _ in placed))
        self.counted |= nodes if chunk.one_per_node else 0
        self.closed |= nodes if chunk.need.exclusive else 0

    def _try(self, rank: int, units: _Units) -> Placement | None:
        request = self.composite.request(units, bool(self.claimed and self.claimed >> rank & 1))
        placement = self.composite.context.place(request, self.index.free[rank])
        if placement is TOO_INTRICATE:
            raise GaveUp
        return placement if isinstance(placement, Placement) else None

    def _grant(self, rank: int) -> Grant:
        own, leads = self.units.get(rank, {}), self.labelled.get(rank, ())
        if len(own) == 1 and not leads and not self.claimed >> rank & 1:
            ((chunk, count),) = own.items()
            found, placement = self.alone.get(rank, (0, None))
            if found != count:
                found, placement = chunk.most(self.index.free[rank], count)
            if placement and found == count:
                return _new(Grant, (rank, *placement))
        units: list[tuple[Chunk, tuple[str, ...], int]] = []
        for chunk, count in own.items():
            if listed := [tuple(lead.labels) for lead in leads if lead.chunk is chunk]:
                units += ((chunk, labels, n) for labels, n in Counter(listed).items())
            if count > len(listed):
                units.append((chunk, (), count - len(listed)))
        if (placement := self._try(rank, tuple(units))) is None:
            raise DeadEnd
        return Grant(rank, *placement)

    def _draw(self) -> tuple[tuple[str, int], ...]:
        """Draw from shared pools: for the innermost regions first, and near the job's nodes."""
        pools = self.index.free[self.composite.cluster_index.pool_rank]
        drawn: Counter[str] = Counter()
        for kind, amount, region in sorted(self.draws, key=lambda draw: -draw[2].path.count("/")):
            homes = self.composite.pools_in(kind, region)
            for vertex in sorted(homes, key=lambda vertex: not homes[vertex].ranks & self.used):
                taken = max(min(amount, pools.pool(vertex) - drawn[vertex]), 0)
                drawn[vertex] += taken
                amount -= taken
            if amount:
                raise DeadEnd
        return tuple(sorted((+drawn).items()))
