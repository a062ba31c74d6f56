"""The search through time for starts at which enough nodes have room for a demand.

A node is looked at only if it has room now or once one of its jobs has ended, so a search that
succeeds early is short.
"""

from collections.abc import Iterable, Iterator, Mapping
from heapq import heappop, heappush
from math import inf, nextafter

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.node_timeline import NOW, Demand, NodeTimeline
from skerry.scheduler.match.readiness import Shares
from skerry.scheduler.match.running import Running

_NO_NODE = -1
_EFFORT_OF_LOOKING, _EFFORT_OF_CAPACITY = 0.4, 1.5  # on one node


class Sweep:
    """One search, from a floor on. `booked` has the timelines of the nodes with reservations."""

    def __init__(
        self,
        running: Running,
        booked: Mapping[int, NodeTimeline],
        demand: Demand,
        now: float,
        duration: float,
        floor: float,
    ) -> None:
        self._running, self._booked, self._demand = running, booked, demand
        self._now, self._soon, self._duration = now, nextafter(now, inf), duration
        self._floor = floor if floor >= self._soon else NOW
        self._hosts = demand.hosts & ~running.state.outages.nodes
        self.units: dict[int, int] = {}  # by rank, for the nodes that have room at this start
        self.changed: set[int] = set()  # the ranks whose room was worked out; a reader empties it
        self._total = 0
        # A heap: when a node may gain room, its rank, and when counts will take that away.
        self._due: list[tuple[float, int, float]] = []
        self._due_at: dict[int, float] = {}  # which entry holds, for each node that has been seen
        self._walls: list[tuple[float, int]] = []  # a heap: a run past it has less room on the node
        self._firsts: dict[NodeTimeline, tuple[float, float] | None] = {}  # their first openings
        self._capacities: dict[NodeTimeline, int] = {}  # at this start

    def earliest(self, count: Count) -> tuple[float, Shares] | None:
        """Return the first start at which so many units fit, and where; None if there is none.

        Nodes go by rank, so a job that starts in a gap does not change the choice. Under `pack`,
        those on which something ends just then go first: they are busy until then.
        """
        since = next(self.starts(count.min, count.largest(1 << 62)), None)
        if since is None:
            return None
        policy, units = self._demand.chunk.context.policy, self.units
        ranks, wanted, shares = (
            sorted(units, reverse=policy.high),
            count.largest(self._total),
            Shares(),
        )
        if policy.packs and wanted < self._total:
            ranks.sort(key=lambda rank: not self._node(rank).changes_at(since, self._soon))
        for rank in ranks:
            taken = min(units[rank], wanted)
            shares[taken] = shares.get(taken, 0) | 1 << rank
            if not (wanted := wanted - taken):
                break
        return since, shares

    def starts(self, least: int, limit: int = 0, moments: Iterable[float] = ()) -> Iterator[float]:
        """Yield each start, which may be NOW, at which the nodes have room for the least units.

        Nodes beyond the limit may be left out. Without a limit, a node counts as one unit if its
        counts allow that, and any change on it makes another start, as do the `moments`.
        """
        running, demand, due, hosts = self._running, self._demand, self._due, self._hosts
        due += [(max(at, self._soon), _NO_NODE, inf) for at in moments if at > self._floor]
        for rank in ascending(demand.passing(running.state.index, hosts)):
            self._look_at(rank, self._floor)
        first_ends, seen, position = running.first_ends, self._due_at, 0
        # Ties come by rising rank, so only a policy that prefers that can stop among them.
        enough = limit if limit and not demand.chunk.context.policy.high else inf
        since, preferred = self._floor, 0
        end = max(since, self._now) + self._duration
        while True:
            while position < len(first_ends) and (not due or first_ends[position] <= due[0]):
                rank, position = first_ends[position][1], position + 1
                if rank not in seen and hosts >> rank & 1:
                    self._look_at(rank, self._floor)
            if due and due[0][0] == since and preferred < enough:
                _, rank, wall = heappop(due)
                if seen.get(rank) == since:
                    room = self._open(rank, since, end, wall, limit)
                    if self._total >= least and self._node(rank).changes_at(since, self._soon):
                        preferred += room
                continue
            if self._total >= least:
                yield since
            if not due:
                return
            since, preferred = due[0][0], 0
            end = max(since, self._now) + self._duration
            self._close(since, end)

    def _node(self, rank: int) -> NodeTimeline:
        return self._booked.get(rank) or self._running.timeline_of(rank)

    def _look_at(self, rank: int, since: float) -> None:
        """Find when counts next allow a unit on the node."""
        node = self._booked.get(rank) or self._running.timeline_of(rank)
        if since == self._floor and node in self._firsts:
            opening = self._firsts[node]
            self._running.effort += _EFFORT_OF_LOOKING / 2
        else:
            opening = node.opening(self._demand, since, self._now, self._soon, self._duration)
            self._running.effort += _EFFORT_OF_LOOKING
            if since == self._floor:
                self._firsts[node] = opening
        self._due_at[rank] = opening[0] if opening else inf
        if opening:
            heappush(self._due, (opening[0], rank, opening[1]))

    def _open(self, rank: int, since: float, end: float, wall: float, limit: int) -> int:
        """Note the room of a node whose counts allow a unit until the wall, and return it."""
        node, demand, room = self._node(rank), self._demand, 1
        self._due_at[rank] = inf
        if not (limit and (limit == 1 or demand.is_one_per_node) and node.counts_tell(end, demand)):
            if limit and (room := self._capacities.get(node, -1)) < 0:
                room = self._capacities[node] = node.capacity(demand, since, end, limit)
                self._running.effort += _EFFORT_OF_CAPACITY
            wall = node.change_after(end, inclusive=True)
            if (later := node.change_after(since)) != inf:
                self._look_at(rank, max(later, self._soon))
            self.changed.add(rank)
        self._total += room - self.units.pop(rank, 0)
        if room:
            self.units[rank] = room
            if wall != inf:
                heappush(self._walls, (wall, rank))
        return room

    def _close(self, since: float, end: float) -> None:
        """Move on to a start, and look again at the nodes on which it runs into a change."""
        self._capacities.clear()
        walls = self._walls
        while walls and walls[0][0] < end:
            if (rank := heappop(walls)[1]) in self.units:
                self._total -= self.units.pop(rank)
                self._look_at(rank, since)
