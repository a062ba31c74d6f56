"""What reservations leave of the free resources, as a state in which jobs can be matched.

Working a node out is dear beside a match, so it is done only for nodes that a job might get, and
kept for as long as the node has the same jobs and bookings, even in a plan that is made anew.
"""

from itertools import islice, zip_longest

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.node_timeline import NodeTimeline, Portion
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.match.timeline import Hold, Timeline


class Unreserved:
    """What stays free from now until just before one time, except on `stale` nodes.

    A node without room for any job is shown as it is now.
    """

    def __init__(self, live: ReadOnlyState, end: float) -> None:
        self.state, self.stale = live.copy(), 0
        self._live, self._end = live, end
        self._holds: tuple[Hold, ...] = ()
        self._pinned = 0

    def follow(self, timeline: Timeline) -> None:
        """Mark the nodes whose bookings differ from those of the last call."""
        if timeline.holds is not self._holds:
            differing = self._pinned | timeline.pinned
            for old, new in zip_longest(self._holds, timeline.holds):
                if old is not new:
                    differing |= _difference(old, new)
            index, pool = self._live.index, 1 << self._live.cluster_index.pool_rank
            self.stale |= differing & (index.nodes_in(index.grid.with_room) | pool)
        self._holds, self._pinned = timeline.holds, timeline.pinned

    def refresh(self, timeline: Timeline, nodes: int) -> None:
        index, live = self.state.index, self._live.index.free
        pool_rank = self._live.cluster_index.pool_rank
        known: dict[NodeTimeline, FreeResources] = {}
        for rank in ascending(nodes & self.stale):
            avail = live[rank]
            if avail.cores & ~avail.out_cores or rank == pool_rank or avail.idle:
                if (node := timeline.node(rank)) not in known:
                    known[node] = node.left_until(self._end) if node.bookings else avail
                avail = known[node]
            if avail is not index.free[rank]:
                index.put(rank, avail)
        self.stale &= ~nodes

    def first_passing(self, timeline: Timeline, portion: Portion, among: int, most: int) -> int:
        """Return the first nodes, in the policy's order of what is free now, that may take a unit.

        Which nodes happened to be stale makes no difference.
        """
        live, chunk = self._live.index, portion.chunk
        among = portion.passing(self.state.index, among & ~self.stale) | among & self.stale
        among = portion.passing(live, among)
        if among.bit_count() <= most:
            self.refresh(timeline, among)
            return portion.passing(self.state.index, among)
        ranks, found, size = chunk.context.policy.order(live, chunk.buckets, among), 0, most
        while (missing := most - found.bit_count()) and (batch := list(islice(ranks, size))):
            self.refresh(timeline, nodes := to_mask(batch))
            passing = portion.passing(self.state.index, nodes)
            if passing.bit_count() > missing:
                passing = to_mask(islice((rank for rank in batch if passing >> rank & 1), missing))
            found, size = found | passing, size * 2
        return found


def _difference(old: Hold | None, new: Hold | None) -> int:
    """Return the nodes on which two holds may not be the same."""
    if old and new and old.portion and (old[:2], old.portion) == (new[:2], new.portion):
        nodes = 0
        for units in old.tiers.keys() | new.tiers:
            nodes |= old.tiers.get(units, 0) ^ new.tiers.get(units, 0)
        return nodes
    return (old.nodes if old else 0) | (new.nodes if new else 0)
