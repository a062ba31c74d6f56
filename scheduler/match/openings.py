"""The search through time for starts at which enough nodes have room for a portion.

A node is looked at only if it has room now or once one of its jobs has ended, so a search that
succeeds early is short.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from heapq import heappop, heappush
from math import inf, nextafter

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.node_timeline import NOW, NodeTimeline, Portion
from skerry.scheduler.match.readiness import Tiers
from skerry.scheduler.match.running import Running

_NO_NODE = -1
_EFFORT_OF_LOOKING, _EFFORT_OF_COUNTING, _EFFORT_OF_PLACING = 0.5, 1, 5  # on one node
_EFFORT_OF_STEP = 0.03  # in its timeline
_EFFORT_BETWEEN_PAUSES = 100


class Openings:
    """One search, from a floor on. `booked` has the timelines of the nodes with reservations."""

    def __init__(
        self,
        running: Running,
        booked: Mapping[int, NodeTimeline],
        portion: Portion,
        now: float,
        duration: float,
        floor: float,
    ) -> None:
        self._running, self._booked, self._portion = running, booked, portion
        self._now, self._soon, self._duration = now, nextafter(now, inf), duration
        self._floor = floor if floor >= self._soon else NOW
        self._hosts = portion.hosts & ~running.state.outages.nodes
        self.units: dict[int, int] = {}  # by rank, for the nodes that have room at this start
        self.changed: set[int] = set()  # the ranks whose room was worked out; a reader empties it
        self._total = 0
        # A heap: when a node may gain room, its rank, and when counts will take that away.
        self._due: list[tuple[float, int, float]] = []
        self._due_at: dict[int, float] = {}  # which entry holds, for each node that has been seen
        self._walls: list[tuple[float, int]] = []  # a heap: a run past it has less room on the node
        self._firsts: dict[NodeTimeline, tuple[float, float] | None] = {}  # their first openings
        self._capacities: dict[NodeTimeline, int] = {}  # at this start

    def earliest(self, count: Count) -> Generator[None, None, tuple[float, Tiers] | None]:
        """Return the first start at which so many units fit, and where; None if there is none.

        Nodes go by rank, so a job that starts in a gap does not change the choice. Under `pack`,
        those on which something ends just then go first: they are busy until then.
        """
        since = yield from self.first(count.min, count.largest(1 << 62))
        if since is None:
            return None
        policy, units = self._portion.chunk.context.policy, self.units
        ranks = sorted(units, reverse=policy.high)
        wanted, tiers = count.largest(self._total), Tiers()
        if policy.packs and wanted < self._total:
            ranks.sort(key=lambda rank: not self._node(rank).changes_at(since, self._soon))
        for rank in ranks:
            taken = min(units[rank], wanted)
            tiers[taken] = tiers.get(taken, 0) | 1 << rank
            if not (wanted := wanted - taken):
                break
        return since, tiers

    def first(self, least: int, limit: int) -> Generator[None, None, float | None]:
        """Return the first of the `starts`, with pauses."""
        for start in self.starts(least, limit):
            if start is not None:
                return start
            yield
        return None

    def starts(
        self, least: int, limit: int = 0, moments: Iterable[float] = ()
    ) -> Iterator[float | None]:
        """Yield each start, which may be NOW, at which the nodes have room for the least units.

        Nodes beyond the limit may be left out. Without a limit, a node counts as one unit if its
        counts allow that, and any change on it makes another start, as do the `moments`.
        None is a pause, in which nothing may change.
        """
        running, portion, due, hosts = self._running, self._portion, self._due, self._hosts
        due += [(max(at, self._soon), _NO_NODE, inf) for at in moments if at > self._floor]
        roomy = ascending(portion.passing(running.state.index, hosts))
        first_ends, seen, walls, position = running.first_ends, self._due_at, self._walls, 0
        pause_at, unseen = running.effort + _EFFORT_BETWEEN_PAUSES, next(roomy, _NO_NODE)
        # Ties come by rising rank, so only a policy that prefers that can stop among them.
        enough = limit if limit and not portion.chunk.context.policy.high else inf
        since, preferred = self._floor, 0
        end = max(since, self._now) + self._duration
        while True:
            if running.effort > pause_at:
                yield None
                pause_at = running.effort + _EFFORT_BETWEEN_PAUSES
            if unseen != _NO_NODE:
                self._look_at(unseen, self._floor)
                unseen = next(roomy, _NO_NODE)
            elif position < len(first_ends) and (not due or first_ends[position] <= due[0]):
                rank, position = first_ends[position][1], position + 1
                if rank not in seen and hosts >> rank & 1:
                    self._look_at(rank, self._floor)
            elif walls and walls[0][0] < end:
                self._close(heappop(walls)[1], since)
            elif due and due[0][0] == since and preferred < enough:
                _, rank, wall = heappop(due)
                preferred += self._open(rank, since, end, wall, limit, least)
            else:
                if self._total >= least:
                    yield since
                if not due:
                    return
                since, preferred = due[0][0], 0
                end = max(since, self._now) + self._duration
                self._capacities.clear()

    def _node(self, rank: int) -> NodeTimeline:
        return self._booked.get(rank) or self._running.timelines[rank]

    def _look_at(self, rank: int, since: float) -> None:
        """Find when counts next allow a unit on the node."""
        running = self._running
        node = self._booked.get(rank) or running.timelines[rank]
        may_be_shared = len(node.held) < 2 and since == self._floor
        if may_be_shared and node in self._firsts:
            opening = self._firsts[node]
            running.effort += _EFFORT_OF_LOOKING / 2
        else:
            opening = node.opening(self._portion, since, self._now, self._soon, self._duration)
            running.effort += _EFFORT_OF_LOOKING + _EFFORT_OF_STEP * len(node.counts)
            if may_be_shared:
                self._firsts[node] = opening
        self._due_at[rank] = opening[0] if opening else inf
        if opening:
            heappush(self._due, (opening[0], rank, opening[1]))

    def _close(self, rank: int, since: float) -> None:
        """Look again at a node on which a run from this start would meet a change."""
        if rank in self.units:
            self._total -= self.units.pop(rank)
            self._look_at(rank, since)

    def _open(
        self, rank: int, since: float, end: float, wall: float, limit: int, least: int
    ) -> int:
        """Note the room of a node that is due. Return it if the node is among the preferred."""
        if self._due_at.get(rank) != since:
            return 0
        node, portion, room = self._node(rank), self._portion, 1
        self._due_at[rank], is_counted = inf, node.counts_tell(end, portion)
        self._running.effort += _EFFORT_OF_LOOKING
        if not (limit and (limit == 1 or portion.is_one_per_node) and is_counted):
            if limit and (room := self._capacities.get(node, -1)) < 0:
                room = self._capacities[node] = node.capacity(portion, since, end, limit)
                self._running.effort += _EFFORT_OF_COUNTING if is_counted else _EFFORT_OF_PLACING
            wall = node.change_after(end, inclusive=True)
            if (later := node.change_after(since)) != inf:
                self._look_at(rank, max(later, self._soon))
            self.changed.add(rank)
        self._total += room - self.units.pop(rank, 0)
        if room:
            self.units[rank] = room
            if wall != inf:
                heappush(self._walls, (wall, rank))
        return room if self._total >= least and node.changes_at(since, self._soon) else 0
