"""Matching a request with several parts, racks or shared pools, whose choices bear on each other.

Slots that span nodes confine nothing, so their counts multiply through. No node or rack counts
twice. Nodes in the same condition are interchangeable, so the search tries how many of them to
use, and never which.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Bench, Part
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.load import Terms
from skerry.scheduler.match.need import Need
from skerry.scheduler.match.placement import TOO_INTRICATE, Placement
from skerry.scheduler.match.ranges import Needs
from skerry.scheduler.match.search import DeadEnd, GaveUp, Trail, explore
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Region

# Choices replayed. On idle nodes the answer is final, and worth a few tenths of a second.
_ALLOWANCE, _ALLOWANCE_WHEN_BUSY = 30_000, 3_000


class Scope(NamedTuple):
    region: Region
    claimed: int = 0  # the nodes of the exclusive regions that it is in


@dataclass(slots=True)
class _Piece:
    """One unit on one node, with the spanning slots that are listed there."""

    rank: int
    part: Part
    labels: tuple[str, ...] = ()


class Composite:
    def __init__(self, needs: Needs, terms: Terms, allowed: int, bench: Bench) -> None:
        self.terms, self.allowed, self.bench, self.site = terms, allowed, bench, bench.site
        self.parts: dict[Need, Part] = {}
        self.demands: list[tuple[Need, int]] = []  # each part and shared pool, with its total
        self.root = Need("slot", children=self._compile(needs, 1), wide=True)
        self.top = Scope(self.site.regions[0])

    def match(self, index: Index, among: int | None) -> Allocation | None:
        """Raises GaveUp if the search is too long."""
        among = self.allowed if among is None else among & self.allowed
        if not self.suffices(self.root, 1, self.top.region, index, among):
            return None
        if next(self.overall_shortfalls(index, among), None):
            return None
        busy = index.nodes_in(index.grid.all ^ index.grid.idle) & among
        allowance = _ALLOWANCE_WHEN_BUSY if busy else _ALLOWANCE
        return explore(lambda trail: _Attempt(self, index, among, trail).run(), allowance)

    def suffices(self, need: Need, times: int, region: Region, index: Index, among: int) -> bool:
        """Whether each part would fit if it were alone."""
        count = times * need.amount
        if need in self.parts:
            return self.room(self.parts[need], index, among & region.ranks, count) >= count
        if need.type == "slot":
            return all(self.suffices(each, count, region, index, among) for each in need.children)
        if need.type in self.site.shared_pools:
            return self.pool_total(need.type, region, index) >= count
        usable = self.usable_regions(need, region, index, among)
        return any(found >= count for found, _ in enumerate(usable, 1))

    def room(self, part: Part, index: Index, among: int, enough: int) -> int:
        narrowed = part.narrow(among)
        found = 0
        if part.has_room(index, narrowed, enough):
            for rank in part.candidates(index, narrowed, self.bench.policy.order, part.buckets):
                found += part.most(index.stocks[rank], enough - found)[0]
                if found >= enough:
                    break
        return found

    def usable_regions(
        self, need: Need, outer: Region, index: Index, among: int
    ) -> Iterator[Region]:
        idle = index.nodes_in(index.grid.idle) & among if need.exclusive else 0
        for region in self.site.regions[:: -1 if self.bench.policy.high else 1]:
            inside = _is_within(region, outer) and (region is not outer or outer is self.top.region)
            if region.group.type != need.type or not inside:
                continue
            if need.exclusive and region.ranks & ~idle:
                continue
            if all(self.suffices(each, 1, region, index, among) for each in need.children):
                yield region

    def pools_in(self, kind: str, region: Region) -> Mapping[str, Region]:
        homes = self.site.pool_homes[kind].items()
        return {vertex: home for vertex, home in homes if _is_within(home, region)}

    def pool_total(self, kind: str, region: Region, index: Index) -> int:
        commons = index.stocks[self.site.commons]
        return sum(max(commons.pool(vertex), 0) for vertex in self.pools_in(kind, region))

    def overall_shortfalls(self, index: Index, among: int) -> Iterator[tuple[str, int, int]]:
        """The (resource, wanted, available) of which all parts together want too much."""
        wanted: Counter[str] = Counter()
        buckets = hosts = 0
        for need, count in self.demands:
            if part := self.parts.get(need):
                wanted.update(gpu=count * part.unit.gpus, core=count * part.unit.cores)
                wanted.update(node=count * part.one_per_node)
                buckets |= part.buckets
                hosts |= part.hosts
            else:
                wanted[need.type] += count
        free = Counter(
            {k: self.pool_total(k, self.top.region, index) for k in self.site.pool_homes}
        )
        for bucket in ascending(buckets & index.filled):
            counts, size = (
                index.grid.counts[bucket],
                (index.nodes[bucket] & among & hosts).bit_count(),
            )
            free.update(node=size, gpu=size * counts.gpus, core=size * counts.cores)
        return ((kind, count, free[kind]) for kind, count in wanted.items() if count > free[kind])

    def _compile(self, needs: Needs, times: int) -> Needs:
        """Puts the choosiest first, so that the first attempt usually succeeds."""
        ranked = []
        for need in needs:
            count = times * need.amount
            if need.type == "node" or not need.wide:
                if need not in self.parts:
                    self.parts[need] = Part(need, self.terms, self.allowed, self.bench)
                self.demands.append((need, count))
            elif need.type in self.site.shared_pools:
                self.demands.append((need, count))
            else:
                need = need._replace(children=self._compile(need.children, count))
            ranked.append(need)
        return tuple(sorted(ranked, key=self._choice))

    def _choice(self, need: Need) -> tuple[bool, int, bool, int, int]:
        has_region = any(each.type in self.site.region_types for each in need.walk())
        parts = [self.parts[each] for each in need.walk() if each in self.parts]
        keys = [
            (p.hosts.bit_count(), not p.need.exclusive, -p.unit.gpus, -p.unit.cores) for p in parts
        ]
        return not has_region, *min(keys, default=(0, False, 0, 0))


def _is_within(region: Region, outer: Region) -> bool:
    return f"{region.path}/".startswith(f"{outer.path}/")


class _Attempt:
    def __init__(self, plan: Composite, index: Index, among: int, trail: Trail) -> None:
        self.plan, self.index, self.among, self.trail = plan, index, among, trail
        self.units: dict[int, dict[Part, int]] = {}  # by rank
        self.used = 0  # the keys of `units`
        self.counted = 0  # nodes that stand for a `node` vertex
        self.closed = 0  # nodes that stand for an exclusive one
        self.regions: set[str] = set()
        self.claimed = 0
        self.draws: list[tuple[str, int, Region]] = []

    def run(self) -> Allocation:
        (pieces,) = self._assign(self.plan.root, 1, self.plan.top)
        pools = self._draw()
        by_rank: dict[int, Counter[tuple[Part, tuple[str, ...]]]] = {
            rank: Counter() for rank in ascending(self.used | self.claimed)
        }
        for piece in pieces:
            by_rank[piece.rank][piece.part, piece.labels] += 1
        grants = (self._grant(rank, units) for rank, units in by_rank.items())
        return Allocation(tuple(grant for grant in grants if any(grant[1:])), pools)

    def _assign(self, need: Need, times: int, scope: Scope) -> list[list[_Piece]]:
        """The pieces of each of `times` repetitions."""
        plan, count = self.plan, times * need.amount
        if need in plan.parts:
            each = [[piece] for piece in self._place(plan.parts[need], count, scope)]
        elif need.type == "slot":
            each = self._children(need, count, scope)
            for pieces in each if need.label is not None else ():
                first = min(pieces, key=lambda piece: piece.rank)
                first.labels += (str(need.label),)
        elif need.type in plan.site.shared_pools:
            self.draws.append((need.type, count, scope.region))
            return [[] for _ in range(times)]
        else:
            each = [self._children(need, 1, s)[0] for s in self._enter(need, count, scope)]
        size = need.amount
        return [list(chain(*each[start : start + size])) for start in range(0, count, size)]

    def _children(self, need: Need, times: int, scope: Scope) -> list[list[_Piece]]:
        pieces: list[list[_Piece]] = [[] for _ in range(times)]
        for child in need.children:
            for own, more in zip(pieces, self._assign(child, times, scope), strict=True):
                own += more
        return pieces

    def _enter(self, need: Need, count: int, scope: Scope) -> Iterator[Scope]:
        among = self.among & ~(self.claimed & ~scope.claimed)
        if need.exclusive:
            among &= ~self.used
        usable = self.plan.usable_regions(need, scope.region, self.index, among)
        places = [(region, 1) for region in usable if region.path not in self.regions]
        for region, _ in self.trail.deal(count, places):
            if region.path in self.regions:
                raise DeadEnd
            self.regions.add(region.path)
            claim = region.ranks if need.exclusive else 0
            self.claimed |= claim
            yield Scope(region, scope.claimed | claim)
            self.closed |= claim

    def _place(self, part: Part, count: int, scope: Scope) -> list[_Piece]:
        among = self.among & scope.region.ranks & ~self.closed
        if part.one_per_node:
            among &= ~(self.used if part.need.exclusive else self.counted)
        order, narrowed = self.plan.bench.policy.order, part.narrow(among) or 0
        own = narrowed & self.used  # loose memory, say, should join the job's slots
        ranks = chain(
            part.candidates(self.index, own, order, part.buckets),
            part.candidates(self.index, narrowed ^ own, order, part.buckets),
        )
        pieces: list[_Piece] = []
        ceilings: dict[Hashable, int] = {}  # what the last node in each condition was given
        for rank in ranks:
            left, condition = count - len(pieces), self._condition(rank)
            most = self._most(part, rank, min(left, ceilings.get(condition, left)))
            units = ceilings[condition] = most and self.trail.pick(range(most, -1, -1))
            if units:
                self._put(part, rank, units)
                pieces += [_Piece(rank, part) for _ in range(units)]
                if units == left:
                    return pieces
        self.trail.effort += among.bit_count() // 4  # looking at nodes is work too
        raise DeadEnd

    def _condition(self, rank: int) -> Hashable:
        own = frozenset(self.units[rank].items()) if rank in self.units else None
        return self.index.stocks[rank], own, self.plan.site.nodes[rank].ancestors

    def _most(self, part: Part, rank: int, limit: int) -> int:
        most = limit and part.most(self.index.stocks[rank], limit)[0]
        if rank in self.units:
            own = Counter({(other, ()): count for other, count in self.units[rank].items()})
            while most and not self._try(rank, own + Counter({(part, ()): most})):
                most -= 1
        return most

    def _put(self, part: Part, rank: int, units: int) -> None:
        own = self.units.setdefault(rank, {})
        own[part] = own.get(part, 0) + units
        self.used |= 1 << rank
        self.counted |= part.one_per_node << rank
        self.closed |= part.need.exclusive << rank

    def _try(
        self, rank: int, units: Mapping[tuple[Part, tuple[str, ...]], int]
    ) -> Placement | None:
        needs = []
        for (part, labels), count in units.items():
            contents = part.needs
            for label in labels:
                contents = (Need("slot", children=contents, label=label),)
            needs.append(Need("slot", children=contents).times(count))
        exclusive = bool(self.claimed >> rank & 1) or any(p.need.exclusive for p, _ in units)
        bench = self.plan.bench
        load = bench.load(tuple(needs), exclusive, self.plan.terms)
        placement = bench.place(load, self.index.stocks[rank])
        if placement is TOO_INTRICATE:
            raise GaveUp
        return placement if isinstance(placement, Placement) else None

    def _grant(self, rank: int, units: Mapping[tuple[Part, tuple[str, ...]], int]) -> Grant:
        placement = self._try(rank, units)
        if placement is None:
            raise DeadEnd
        return Grant(rank, *placement)

    def _draw(self) -> tuple[tuple[str, int], ...]:
        """The innermost regions draw first, and all prefer the pools above the job's nodes."""
        commons = self.index.stocks[self.plan.site.commons]
        drawn: Counter[str] = Counter()
        for kind, amount, region in sorted(self.draws, key=lambda draw: -draw[2].path.count("/")):
            homes = self.plan.pools_in(kind, region)
            for vertex in sorted(homes, key=lambda vertex: not homes[vertex].ranks & self.used):
                taken = max(min(amount, commons.pool(vertex) - drawn[vertex]), 0)
                drawn[vertex] += taken
                amount -= taken
            if amount:
                raise DeadEnd
        return tuple(sorted((+drawn).items()))
