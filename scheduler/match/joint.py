"""Placing the requests of a group one after another, so that all fit at once or none does."""

from collections.abc import Sequence
from typing import Protocol

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.match.site import Site
from skerry.scheduler.model.allocation import Allocation, Grant, added

_ORDERS = 4  # tried before the group is taken not to fit


class _Solver(Protocol):
    def match(self, index: Index, among: int | None) -> Allocation | None: ...


class Joined(Allocation):
    """All that a group gets, as one allocation."""

    parts: Sequence[Allocation]  # one for each member


class Joint:
    """`hosts` are the nodes that every member may use, if they must all share one."""

    def __init__(self, solvers: Sequence[_Solver], site: Site, hosts: int | None) -> None:
        self._solvers, self._site, self._hosts = solvers, site, hosts

    def match(self, index: Index, among: int | None) -> Joined | None:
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
        tried = set()  # Nodes with equal stocks give equal answers.
        for rank in (*preferred, *ascending(nodes)):
            if (stock := index.stocks[rank]) not in tried:
                tried.add(stock)
                if joined := self._in_some_order(index, 1 << rank):
                    return joined
        return None

    def _in_some_order(self, index: Index, among: int | None) -> Joined | None:
        """A member that finds its only place taken by another goes first the next time."""
        order = list(range(len(self._solvers)))
        for _ in range(_ORDERS):
            left, parts = index.copy(), {}
            for member in order:
                if (allocation := self._solvers[member].match(left, among)) is None:
                    break
                parts[member] = allocation
                for grant in self._site.bookings(allocation):
                    left.put(grant.rank, left.stocks[grant.rank].without(grant))
            else:
                return _join([parts[member] for member in sorted(parts)])
            if self._solvers[member] is self._solvers[order[0]]:
                return None
            order.remove(member)
            order.insert(0, member)
        return None


def _join(parts: Sequence[Allocation]) -> Joined:
    grants: dict[int, Grant] = {}
    for grant in (grant for part in parts for grant in part.grants):
        other = grants.get(grant.rank)
        grants[grant.rank] = grant if other is None else _both(grant, other)
    pools = added((), (pool for part in parts for pool in part.pools))
    joined = Joined(tuple(sorted(grants.values())), pools)
    joined.parts = parts
    return joined


def _both(one: Grant, other: Grant) -> Grant:
    return Grant(
        one.rank,
        one.cores | other.cores,
        one.gpus | other.gpus,
        one.slices | other.slices,
        added(one.gpu_shares, other.gpu_shares),
        one.memory + other.memory,
        pools=added(one.pools, other.pools),
    )
