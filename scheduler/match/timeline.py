"""The reservations of one plan, on their nodes."""

from collections.abc import Generator, Iterable, Iterator
from copy import copy
from math import inf
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.match.node_timeline import NOW, Booking, NodeTimeline, Portion
from skerry.scheduler.match.readiness import Tiers
from skerry.scheduler.match.running import BATCH, Running
from skerry.scheduler.match.sweep import Sweep
from skerry.scheduler.model.allocation import Allocation, Grant

_EFFORT_OF_BOOKING = 1.5  # on one node


class Hold(NamedTuple):
    """What one reservation keeps: tiers of a portion, or else exactly an allocation."""

    since: float  # may be NOW; math.inf for a claim
    end: float
    nodes: int
    portion: Portion | None
    tiers: Tiers
    allocation: Allocation | None = None

    @staticmethod
    def exactly(allocation: Allocation, since: float, end: float, index: ClusterIndex) -> "Hold":
        nodes = to_mask(grant.rank for grant in index.bookings(allocation))
        return Hold(since, end, nodes, None, {}, allocation)


class Timeline:
    """It holds until a job ends or anything leaves service. `running` must have caught up."""

    def __init__(self, running: Running) -> None:
        self.running, self.outages = running, running.state.outages
        self.holds: tuple[Hold, ...] = ()  # in turn
        self.held = 0  # the nodes of those
        self.pinned = 0  # the nodes whose bookings have kept their ids when a job started there
        self._booked: dict[int, NodeTimeline] = {}
        # The last hold goes onto its nodes only as they are asked for: a lone one seldom does.
        self._applied = 0
        self._successors: dict[tuple[NodeTimeline, int], NodeTimeline] = {}
        self._floors: dict[tuple[Portion, Count, float], float] = {}  # the last start of each

    def copy(self, running: Running) -> "Timeline":
        twin = copy(self)
        twin.running, twin._successors = running, {}
        twin._booked, twin._floors = self._booked.copy(), self._floors.copy()
        return twin

    def hold(self, hold: Hold) -> int:
        """Add a reservation, and return its turn."""
        self.held |= hold.nodes
        for _ in self._apply_last():
            pass
        self.holds += (hold,)
        return len(self.holds) - 1

    def node(self, rank: int) -> NodeTimeline:
        node = self._booked.get(rank) or self.running.timelines[rank]
        if self._applied < len(self.holds) and self.holds[-1].nodes >> rank & 1:
            node = self._booked[rank] = self._with_last(node, rank)
        return node

    def booked_on(self, allocation: Allocation) -> list[tuple[int, NodeTimeline]]:
        """Return the nodes of a job that has just started which `rebook` must be given."""
        ranks = [grant.rank for grant in self.running.state.cluster_index.bookings(allocation)]
        return [(rank, self.node(rank)) for rank in ranks if rank in self._booked]

    def rebook(self, nodes: Iterable[tuple[int, NodeTimeline]]) -> None:
        """Put the bookings of those nodes beside the jobs that now run there."""
        known: dict[tuple[NodeTimeline, NodeTimeline], NodeTimeline] = {}
        for rank, before in nodes:
            if before.bookings[0].turn == self._applied:  # It is here only since someone asked.
                del self._booked[rank]
                continue
            if (key := (self.running.timelines[rank], before)) not in known:
                known[key] = key[0].rebooked(before)
            self._booked[rank] = known[key]
            self.pinned |= before.is_particular << rank

    def allocation_of(self, turn: int) -> Allocation:
        hold = self.holds[turn]
        if hold.allocation is not None:
            return hold.allocation
        known: dict[NodeTimeline, Grant | None] = {}
        grants = []
        for rank in ascending(hold.nodes):
            if (node := self.node(rank)) not in known:
                known[node] = node.grant_of(turn, hold.portion)
            if grant := known[node]:
                grants.append(_on_rank(rank, grant))
        return Allocation(tuple(grants))

    def outline(self, turn: int, ranks: list[int]) -> Allocation:
        """Return a reservation's ids and amounts on some of its nodes, without its slots."""
        nodes = [self.node(rank) for rank in ranks]
        self.running.effort += sum(2 + len(node.bookings) for node in nodes)
        grants = (node.grants[turn] for node in nodes)
        return Allocation(tuple(map(_on_rank, ranks, grants)))

    def earliest(
        self, portion: Portion, count: Count, now: float, duration: float
    ) -> Generator[None, None, tuple[float, Tiers] | None]:
        """Return the first start at which so many units fit, and where; None if there is none."""
        floor = self._floors.get(key := (portion, count, duration), NOW)
        if floor == inf:
            return None
        sweep = yield from self.sweep(portion, now, duration, floor)
        found = yield from sweep.earliest(count)
        self._floors[key] = found[0] if found else inf
        return found

    def sweep(
        self, portion: Portion, now: float, duration: float, floor: float
    ) -> Generator[None, None, Sweep]:
        yield from self._apply_last()
        return Sweep(self.running, self._booked, portion, now, duration, floor)

    def _apply_last(self) -> Iterator[None]:
        if self._applied == len(self.holds):
            return
        for number, rank in enumerate(ascending(self.holds[-1].nodes), 1):
            node = self._booked.get(rank) or self.running.timelines[rank]
            self._booked[rank] = node = self._with_last(node, rank)
            self.running.effort += _EFFORT_OF_BOOKING * (2 if node.is_particular else 1)
            if not number % BATCH:
                yield
        self._applied = len(self.holds)
        self._successors.clear()

    def _with_last(self, node: NodeTimeline, rank: int) -> NodeTimeline:
        turn, (since, end, _, portion, tiers, allocation) = self._applied, self.holds[-1]
        if node.bookings and node.bookings[-1].turn == turn:
            return node
        if allocation is not None:
            cluster_index = self.running.state.cluster_index
            if rank == cluster_index.pool_rank:
                grant = cluster_index.bookings(allocation)[-1]
            else:
                grant = allocation.grant_on(rank)
            return node.booked(Booking(turn, since, end, grant=grant))
        if len(tiers) == 1:
            (units,) = tiers
        else:
            units = next(units for units, nodes in tiers.items() if nodes >> rank & 1)
        if (successor := self._successors.get((node, units))) is None:
            successor = node.booked(Booking(turn, since, end, portion, units))
            self._successors[node, units] = successor
        return successor


def _on_rank(rank: int, grant: Grant) -> Grant:
    return Grant(rank, *grant[1:])
