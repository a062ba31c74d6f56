"""A request, or a group of requests, compiled for one cluster and policy."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import and_, or_

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.chunk import Chunk, MatchContext, Single
from skerry.scheduler.match.composite import Capacities, Composite
from skerry.scheduler.match.index import ClusterIndex, Index
from skerry.scheduler.match.mix import Mix
from skerry.scheduler.match.request import (
    ONE,
    MatchOptions,
    Need,
    Needs,
    at,
    at_least,
    grow,
    ranges_in,
    with_count,
)
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.model.allocation import Allocation, Grant, added

_ORDERS = 4  # tried before the group is taken not to fit
_VARIANTS = 32  # of one request with ranges: about what resolving two of them tries


class Joined(Allocation):
    """All that a group gets, as one allocation."""

    members: Sequence[Allocation]  # one for each member


class Joint:
    """Matches a group's members one after another, so that all fit at once or none does.

    `hosts` are the nodes that every member may use, if they must all share one.
    """

    def __init__(
        self, solvers: Sequence["Solver"], cluster_index: ClusterIndex, hosts: int | None
    ) -> None:
        self._solvers, self._cluster_index, self._hosts = solvers, cluster_index, hosts

    def match(self, index: Index, among: int | None, mix: Mix | None = None) -> Joined | None:
        try:
            if self._hosts is None:
                return self._in_some_order(index, among)
            return self._on_one_node(index, self._hosts if among is None else self._hosts & among)
        except GaveUp:
            return None

    def _on_one_node(self, index: Index, nodes: int) -> Joined | None:
        # Asking each member first rules out most nodes of a busy cluster at once.
        firsts = [solver.match(index, nodes) for solver in dict.fromkeys(self._solvers)]
        preferred = [found.grants[0].rank for found in firsts if found and found.grants]
        if len(preferred) < len(firsts):
            return None
        nodes &= index.nodes_in(index.grid.with_room)
        tried = set()  # Nodes that are alike give equal answers.
        for rank in (*preferred, *ascending(nodes)):
            if (avail := index.free[rank]) not in tried:
                tried.add(avail)
                if joined := self._in_some_order(index, 1 << rank):
                    return joined
        return None

    def _in_some_order(self, index: Index, among: int | None) -> Joined | None:
        """Try a few orders. A member whose only place was taken goes first the next time."""
        order = list(range(len(self._solvers)))
        for _ in range(_ORDERS):
            left, members = index.copy(), {}
            for member in order:
                if (allocation := self._solvers[member].match(left, among)) is None:
                    break
                members[member] = allocation
                for grant in self._cluster_index.bookings(allocation):
                    left.put(grant.rank, left.free[grant.rank].allocate(grant))
            else:
                return _join([members[member] for member in sorted(members)])
            if self._solvers[member] is self._solvers[order[0]]:
                return None
            order.remove(member)
            order.insert(0, member)
        return None


Solver = Single | Composite | Joint
_Match = Callable[[Index, int | None, Mix | None], Allocation | None]


def _join(members: Sequence[Allocation]) -> Joined:
    grants: dict[int, Grant] = {}
    for grant in (grant for member in members for grant in member.grants):
        other = grants.get(grant.rank)
        grants[grant.rank] = grant if other is None else _both(grant, other)
    pools = added((), (pool for member in members for pool in member.pools))
    joined = Joined(tuple(sorted(grants.values())), pools)
    joined.members = members
    return joined


def _both(one: Grant, other: Grant) -> Grant:
    masks = one.cores | other.cores, one.gpus | other.gpus, one.slices | other.slices
    shares, pools = added(one.gpu_shares, other.gpu_shares), added(one.pools, other.pools)
    return Grant(one.rank, *masks, shares, one.memory + other.memory, pools=pools)


class CompiledRequest:
    """A request with its solver. Ranges across nodes grow first, and then those inside them."""

    def __init__(
        self, needs: Needs, options: MatchOptions, allowed: int, context: MatchContext
    ) -> None:
        self.needs = needs = _simplified(needs)
        self.allowed = allowed
        self._grid = context.grid
        paths = list(ranges_in(needs))
        compile = partial(_compile, options=options, allowed=allowed, context=context)
        self._compile = lru_cache(_VARIANTS)(compile) if paths else compile
        self.solver = self._compile(needs)
        self.least: Solver = self._compile(at_least(needs)) if paths else self.solver
        self._outer = [path for path in paths if len(path) == 1 or _is_outer(at(needs, path[:-1]))]
        # Fluxion takes what the next node has; `pack` looks for the nodes that have most.
        self._inner = [path for path in paths if path not in self._outer and context.policy.packs]
        self._are_all_outer = self._outer == paths
        self.match: _Match = self._match_ranges
        if isinstance(self.solver, Single) and not self._inner:
            self.match = self.solver.match

    @property
    def demands(self) -> list[tuple[Chunk, int]]:
        """Each chunk, and the least number of its units."""
        if isinstance(self.least, Single):
            return [(self.least.chunk, self.least.count.min)]
        assert isinstance(self.least, Composite), "a group has its members' demands"
        chunks = self.least.chunks
        return [(chunks[need], count) for need, count in self.least.demands if need in chunks]

    @cached_property
    def fewest_nodes(self) -> int:
        """A lower bound on the nodes that the request takes."""
        cores = max(self._grid.row - 1, 1)
        bounds = (
            count if chunk.one_per_node else max(-(-count * chunk.unit.cores // cores), 1)
            for chunk, count in self.demands
        )
        return max(bounds, default=0)

    def _match_ranges(self, index: Index, among: int | None, mix: Mix | None) -> Allocation | None:
        found: dict[Needs, Allocation | None] = {}
        capacities = Capacities(index)

        def attempt(needs: Needs, mix: Mix | None = None) -> Allocation | None:
            solver = self.solver if needs is self.needs else self._compile(needs)
            return _attempt(solver, capacities, among, mix)

        def may_fit(needs: Needs) -> bool:
            return _may_fit(self._compile(needs), capacities, among)

        def fits(needs: Needs) -> bool:
            if needs not in found:
                found[needs] = attempt(needs)
            return found[needs] is not None

        needs = self.needs
        if not self._outer and not self._inner:
            return attempt(needs, mix)
        if not fits(least := at_least(needs)):
            return None
        paths = self._outer + self._inner
        if self._outer and isinstance(self.solver, Single):
            counter = self._compile(with_count(least, (0,), needs[0].count))
            assert isinstance(counter, Single), "only counts differ"
            units = counter.counted(index, among)[1]
            needs, paths = with_count(needs, (0,), Count(units, units)), self._inner
        for path in paths:
            # Counting costs little, and is mostly right: then one match does instead of thirty.
            was_exact, most = capacities.is_exact, grow(needs, path, may_fit)
            if not fits(at_least(most)) and capacities.is_exact and not was_exact:
                most = grow(needs, path, may_fit)
            needs = most if fits(at_least(most)) else grow(needs, path, fits)
        # The last match that fitted is the answer, unless ranges grow further or the mix has a say.
        if isinstance(self.solver, Composite) and self._are_all_outer:
            return found.get(at_least(needs)) or found[least]
        return attempt(needs, mix) or found[least]


class CompiledGroup(CompiledRequest):
    """Requests that start together. Their ranges stay at the least."""

    def __init__(
        self, members: Sequence[CompiledRequest], cluster_index: ClusterIndex, *, same_node: bool
    ) -> None:
        self._members = members
        self.needs = tuple(need for member in members for need in member.needs)
        self._grid = cluster_index.grid
        self.allowed = reduce(and_ if same_node else or_, (member.allowed for member in members))
        solvers = [member.least for member in members]
        self.least = Joint(solvers, cluster_index, self.allowed if same_node else None)
        self.match = self.least.match

    @property
    def demands(self) -> list[tuple[Chunk, int]]:
        return [demand for member in self._members for demand in member.demands]


def _attempt(
    solver: Single | Composite, capacities: Capacities, among: int | None, mix: Mix | None
) -> Allocation | None:
    try:
        if isinstance(solver, Composite):
            return solver.match_within(capacities, among)
        return solver.match(capacities.index, among, mix)
    except GaveUp:
        return None


def _may_fit(solver: Single | Composite, capacities: Capacities, among: int | None) -> bool:
    if isinstance(solver, Composite):
        return solver.may_fit(capacities, among)
    return solver.chunk.may_take(capacities.index, among, solver.count.min)


def _is_outer(parent: Need) -> bool:
    return parent.wide and parent.type != "node"


def _compile(
    needs: Needs, options: MatchOptions, allowed: int, context: MatchContext
) -> Single | Composite:
    if len(needs) == 1 and not _is_outer(needs[0]):
        return Single(Chunk(needs[0], options, allowed, context))
    return Composite(needs, options, allowed, context)


def _simplified(needs: Needs) -> Needs:
    """Turn a slot of one node into a node with one slot, which needs no search."""
    if len(needs) == 1 and needs[0].type == "slot" and len(needs[0].children) == 1:
        slot, node = needs[0], needs[0].children[0]
        if node.type == "node" and node.count == ONE:
            contents = (Need("slot", children=node.children, label=slot.label),)
            return (node._replace(count=slot.count, children=contents),)
    return needs
