"""What reservations leave of the free resources, as a state in which jobs can be matched.

Working a node out is dear beside a match, so it is done only for nodes that a job might get, and
kept for as long as the node has the same jobs and bookings, even in a table that is made anew.
"""

from itertools import islice, zip_longest
from math import inf

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.node_timeline import NodeTimeline, Portion
from skerry.scheduler.match.reservation_table import Reservation, ReservationTable
from skerry.scheduler.match.running import BATCH
from skerry.scheduler.match.state import ReadOnlyState

_EFFORT_OF_COUNTING, _EFFORT_OF_CHOOSING = 1.5, 3  # on one node, by whether its ids matter


class Paused(Exception):  # noqa: N818  # running out of budget is no error
    """An answer needs more nodes to be worked out than its budget allows. Those done stay done."""


class Unreserved:
    """What stays free from now until just before one time, except on `stale` nodes.

    A node without room for any job is shown as it is now.
    """

    def __init__(self, live: ReadOnlyState) -> None:
        self.state, self.stale = live.copy(), 0
        self._live, self._end, self._limit = live, inf, inf
        self._reservations: tuple[Reservation, ...] = ()
        self._pinned = 0

    def outdate(self, ranks: list[int]) -> None:
        self.stale |= to_mask(ranks)

    def follow(self, table: ReservationTable, end: float, budget: float) -> None:
        """Show that table until that end from now on, and pause once so much effort is spent."""
        before, after = self._reservations, table.reservations
        if after is not before or end != self._end:
            index, pool = self._live.index, 1 << self._live.cluster_index.pool_rank
            current = (index.nodes_in(index.grid.with_room) | pool) & ~self.stale
            differing = self._pinned | table.pinned
            if len(before) == len(after) == 1 and _is_moved(before[0], after[0]):
                # Most exits move the start a little, past the ends on only a few nodes.
                differing |= _regrouped(before[0], after[0])
                early, late = sorted((before[0].since, after[0].since))
                nodes = table.running.timelines
                ranks = ascending(after[0].nodes & current & ~differing)
                differing |= to_mask(r for r in ranks if nodes[r].change_after(early) <= late)
            else:
                for old, new in zip_longest(before, after):
                    if end != self._end or old is not new:
                        differing |= _difference(old, new, is_same_view=end == self._end)
            self.stale |= differing & current
        self._reservations, self._pinned, self._end = after, table.pinned, end
        self._limit = table.running.effort + budget

    def refresh(self, table: ReservationTable, nodes: int) -> None:
        """Work those nodes out. It may raise `Paused`."""
        index, live, running = self.state.index, self._live.index.free, table.running
        pool_rank = self._live.cluster_index.pool_rank
        known: dict[NodeTimeline, FreeResources] = {}
        for number, rank in enumerate(ascending(nodes & self.stale), 1):
            if not number % (BATCH // 4) and running.effort > self._limit:
                self.stale &= ~(nodes & (1 << rank) - 1)
                raise Paused
            avail = live[rank]
            if avail.cores & ~avail.out_cores or rank == pool_rank or avail.idle:
                if (node := table.node(rank)) not in known:
                    known[node] = node.left_until(self._end) if node.bookings else avail
                    dear = node.needs_ids(self._end) * len(node.bookings)
                    running.effort += _EFFORT_OF_COUNTING + _EFFORT_OF_CHOOSING * dear
                avail = known[node]
            if avail is not index.free[rank]:
                index.put(rank, avail)
        self.stale &= ~nodes

    def first_passing(
        self, table: ReservationTable, portion: Portion, among: int, most: int
    ) -> int:
        """Return the first nodes, in the policy's order of what is free now, that may take a unit.

        Which nodes happened to be stale makes no difference.
        """
        live, chunk = self._live.index, portion.chunk
        among = portion.passing(self.state.index, among & ~self.stale) | among & self.stale
        among = portion.passing(live, among)
        if among.bit_count() <= most:
            self.refresh(table, among)
            return portion.passing(self.state.index, among)
        ranks, found, size = chunk.context.policy.order(live, chunk.buckets, among), 0, most
        while (missing := most - found.bit_count()) and (batch := list(islice(ranks, size))):
            self.refresh(table, nodes := to_mask(batch))
            passing = portion.passing(self.state.index, nodes)
            if passing.bit_count() > missing:
                passing = to_mask(islice((rank for rank in batch if passing >> rank & 1), missing))
            found, size = found | passing, size * 2
        return found


def _is_moved(old: Reservation, new: Reservation) -> bool:
    """Return whether two lone reservations differ only in their nodes and their known starts."""
    is_alike = old.portion is not None and old.portion is new.portion
    return is_alike and old.since != new.since and inf not in (old.since, new.since)


def _regrouped(old: Reservation, new: Reservation) -> int:
    """Return the nodes on which two reservations of one portion have other numbers of units."""
    nodes = 0
    for units in old.tiers.keys() | new.tiers:
        nodes |= old.tiers.get(units, 0) ^ new.tiers.get(units, 0)
    return nodes


def _difference(old: Reservation | None, new: Reservation | None, *, is_same_view: bool) -> int:
    """Return the nodes on which two reservations may not leave the same."""
    is_alike = old and new and old.portion and old.portion is new.portion
    if old and new and is_alike and is_same_view and (old.since, old.end) == (new.since, new.end):
        return _regrouped(old, new)
    return (old.nodes if old else 0) | (new.nodes if new else 0)
