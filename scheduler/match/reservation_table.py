"""The reservations that have been made since the last exit, in turn and on their nodes."""

from bisect import insort
from collections.abc import Generator, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.match.node_timeline import NOW, Booking, NodeTimeline, Portion
from skerry.scheduler.match.openings import Openings, Precedents
from skerry.scheduler.match.readiness import Tiers
from skerry.scheduler.match.running import BATCH, Running
from skerry.scheduler.model.allocation import Allocation, Grant

_EFFORT_OF_BOOKING = 1.5  # on one node


@dataclass(eq=False, slots=True)
class Reservation:
    """The resources that are kept for a waiting job, and for when.

    They are so many units of a portion on each node, or else `exactly` one allocation.
    """

    start: float  # math.inf for a claim, which waits for a job that has no time limit
    since: float  # the same, but NOW if it need not wait for any job, even one that has overrun
    end: float
    nodes: int  # none for a claim to which earlier ones leave nothing
    portion: Portion | None = None
    tiers: Tiers = field(default_factory=dict)
    exactly: Allocation | None = None

    @staticmethod
    def of_allocation(
        allocation: Allocation, since: float, now: float, end: float, index: ClusterIndex
    ) -> "Reservation":
        nodes = to_mask(grant.rank for grant in index.bookings(allocation))
        return Reservation(max(since, now), since, end, nodes, exactly=allocation)

    def samples(self) -> Iterator[tuple[Allocation, int]]:
        """Yield allocations, each with a number, that add up to its size. That is cheap."""
        if self.exactly is not None:
            yield self.exactly, 1
        elif portion := self.portion:
            for topo, ranks in portion.chunk.context.cluster_index.ranks_of.items():
                for units, nodes in self.tiers.items():
                    both = nodes & ranks
                    if both and (grant := portion.place(units, FreeResources.unused(topo))):
                        sample = _on_rank(both.bit_length() - 1, grant)
                        yield Allocation((sample,)), both.bit_count()


class ReservationTable:
    """The reservations so far, which hold until a job ends or anything leaves service.

    `running` has caught up whenever it has a reservation.
    """

    def __init__(self, running: Running) -> None:
        self.running, self.outages = running, running.state.outages
        self.reservations: tuple[Reservation, ...] = ()  # in turn
        self.starts: list[float] = []  # of those, in order
        self.nodes = 0  # of those
        self.pinned = 0  # the nodes whose bookings have kept their ids when a job started there
        self.is_settled = True  # A new table would be the same.
        self.is_first_wide = False
        self._is_by_counts = True  # No reservation's place depends on what else is free.
        self._endless: dict[int, int] = {}  # by turn: the nodes that `take_endless` has yet to give
        self._booked: dict[int, NodeTimeline] = {}
        # The last one goes onto its nodes only as they are asked for: a lone one seldom does.
        self._applied = 0  # how many are on all their nodes
        self._successors: dict[tuple[NodeTimeline, int], NodeTimeline] = {}
        self.precedents = Precedents()

    def copy(self, running: Running) -> "ReservationTable":
        twin = copy(self)
        twin.running, twin._successors = running, {}
        twin._booked, twin.precedents = self._booked.copy(), Precedents()
        twin.starts, twin._endless = self.starts.copy(), self._endless.copy()
        return twin

    def add(self, reservation: Reservation) -> None:
        start, portion = reservation.start, reservation.portion
        for _ in self._apply_last():
            pass
        if reservation.end == inf and (portion or start != inf):
            self._endless[len(self.reservations)] = reservation.nodes
        if start == inf or not (portion and portion.is_counted_everywhere):
            self._is_by_counts = False
        insort(self.starts, start)
        self.nodes |= reservation.nodes
        self.reservations += (reservation,)

    def node(self, rank: int) -> NodeTimeline:
        node = self._booked.get(rank) or self.running.timelines[rank]
        if self._applied < len(self.reservations) and self.reservations[-1].nodes >> rank & 1:
            node = self._booked[rank] = self._with_last(node, rank)
        return node

    def note_start(self, allocation: Allocation, end: float) -> None:
        """Put the bookings beside a job that `running` has just been given."""
        self.precedents = Precedents()
        if not self.reservations:
            return
        running = self.running
        ranks = [grant.rank for grant in running.state.cluster_index.bookings(allocation)]
        booked = [(rank, self.node(rank)) for rank in ranks if rank in self._booked]
        for _ in running.catch_up():
            pass
        known: dict[tuple[NodeTimeline, NodeTimeline], NodeTimeline] = {}
        for rank, before in booked:
            if before.bookings[0].turn == self._applied:  # It is here only since someone asked.
                del self._booked[rank]
                continue
            if (key := (running.timelines[rank], before)) not in known:
                known[key] = key[0].rebooked(before)
            self._booked[rank] = known[key]
            self.pinned |= before.is_particular << rank
        self.is_settled = self.is_settled and not self._moves_any(allocation, end)

    def grants_of(self, reservation: Reservation) -> Iterator[Grant]:
        if reservation.exactly is not None:
            yield from reservation.exactly.grants
            return
        turn = self.reservations.index(reservation)
        known: dict[NodeTimeline, Grant | None] = {}
        for rank in ascending(reservation.nodes):
            if (node := self.node(rank)) not in known:
                known[node] = node.grant_of(turn, reservation.portion)
            if grant := known[node]:
                yield _on_rank(rank, grant)

    def take_endless(self) -> Iterator[Allocation]:
        """Yield, in parts and once only, the ids and amounts that are reserved for good.

        Claims of exact ids are left out: `OpenEnded` has made those, and knows them.
        """
        while self._endless:
            turn, nodes = self._endless.popitem()
            ranks = list(islice(ascending(nodes), BATCH))
            if rest := nodes ^ to_mask(ranks):
                self._endless[turn] = rest
            timelines = [self.node(rank) for rank in ranks]
            self.running.effort += sum(2 + len(node.bookings) for node in timelines)
            yield Allocation(tuple(map(_on_rank, ranks, (node.grants[turn] for node in timelines))))

    def openings(
        self, portion: Portion, now: float, duration: float
    ) -> Generator[None, None, Openings]:
        """Begin a search beside these reservations."""
        yield from self._apply_last()
        return Openings(self.running, self._booked, self.precedents, portion, now, duration)

    def _moves_any(self, allocation: Allocation, end: float) -> bool:
        """Return whether a job that has started in a gap might give a reservation another place.

        As a rule it takes only what they have passed over. But they prefer the nodes on which
        something ends just as they start.
        """
        if not self._is_by_counts or self.pinned or end in self.starts:
            return True
        first = self.reservations[0].since
        if end < first or not self.is_first_wide:
            return False
        nodes = (self.running.timelines[grant.rank] for grant in allocation.grants)
        return any(node.changes_at(first, NOW) for node in nodes)

    def _apply_last(self) -> Iterator[None]:
        if self._applied == len(self.reservations):
            return
        for number, rank in enumerate(ascending(self.reservations[-1].nodes), 1):
            node = self._booked.get(rank) or self.running.timelines[rank]
            self._booked[rank] = node = self._with_last(node, rank)
            self.running.effort += _EFFORT_OF_BOOKING * (2 if node.is_particular else 1)
            if not number % BATCH:
                yield
                if self._applied == len(self.reservations):  # by another search
                    return
        self._applied = len(self.reservations)
        self._successors.clear()

    def _with_last(self, node: NodeTimeline, rank: int) -> NodeTimeline:
        turn, last = self._applied, self.reservations[-1]
        since, end, tiers = last.since, last.end, last.tiers
        if node.bookings and node.bookings[-1].turn == turn:
            return node
        if (allocation := last.exactly) is not None:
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
            successor = node.booked(Booking(turn, since, end, last.portion, units))
            self._successors[node, units] = successor
        return successor


def _on_rank(rank: int, grant: Grant) -> Grant:
    return Grant(rank, *grant[1:])
