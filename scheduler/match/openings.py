"""The search through time for starts at which enough nodes have room for a portion.

A node is looked at only if it has room now, or once the search has reached its *bound*: a time
before which it has none. At first that is the end of its first job. But bookings only take room, so
what one search has seen bounds every later one that asks for no less.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import islice
from math import inf, nextafter
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.node_timeline import NOW, NodeTimeline, Portion
from skerry.scheduler.match.readiness import Tiers
from skerry.scheduler.match.running import Running

_Opening = tuple[float, float] | None
_NO_NODE = -1
_EFFORT_OF_LOOKING, _EFFORT_OF_COUNTING, _EFFORT_OF_PLACING = 0.5, 1, 5  # on one node
_EFFORT_OF_STEP = 0.03  # in its timeline
_EFFORT_OF_BYTE = 0.0002  # in a precedent
_EFFORT_BETWEEN_PAUSES = 100
_PRECEDENTS, _PRECEDENT_BYTES = 256, 8 << 20  # at most, of all that are kept
_BYTES_OF_BOUND, _BYTES_OF_NEW_BOUND = 8, 56
_RESORTED = 16  # Once one bound in so many has moved, sorting them all is as quick.
_COMPARED = 4  # of those that bear on a search. Older ones have missed too many bookings.


class Precedent(NamedTuple):
    """What a search has shown. It holds until a job starts or ends."""

    portion: Portion
    least: int
    duration: float
    start: float  # So many units have none before this.
    roomy: int  # the nodes that may have room now
    bounds: list[tuple[float, int]]  # of any later room, in order and with the ranks
    size: int  # in bytes

    def delays(self, portion: Portion, least: int) -> bool:
        """Return whether so many units of a portion that covers this one can start no earlier."""
        own = self.portion
        is_spread = portion.is_one_per_node or not own.is_one_per_node or self.least == 1
        return least >= self.least and is_spread and portion.implies(own)


class Precedents:
    """The last searches beside one reservation table."""

    def __init__(self) -> None:
        self._kept: deque[Precedent] = deque()  # the latest first
        self._size = 0

    def add(self, precedent: Precedent) -> None:
        self._kept.appendleft(precedent)
        self._size += precedent.size
        while len(self._kept) > _PRECEDENTS or self._size > _PRECEDENT_BYTES:
            self._size -= self._kept.pop().size

    def of(self, portion: Portion, duration: float) -> Iterator[Precedent]:
        """Yield those that asked for no more on a node, and for no longer."""
        for each in self._kept:
            if each.duration <= duration and portion.covers(each.portion):
                yield each


class Openings:
    """One search, from a floor on. `booked` has the timelines of the nodes with reservations."""

    def __init__(
        self,
        running: Running,
        booked: Mapping[int, NodeTimeline],
        precedents: Precedents,
        portion: Portion,
        now: float,
        duration: float,
    ) -> None:
        self._running, self._booked, self._portion = running, booked, portion
        self._now, self._soon, self._duration = now, nextafter(now, inf), duration
        self._precedents, self._floor = precedents, NOW
        self._known = list(islice(precedents.of(portion, duration), _COMPARED))
        self._roomy, self._bounds = -1, running.first_ends
        if self._known:
            reach = (max(each.start for each in self._known),)
            best = min(self._known, key=lambda each: bisect_left(each.bounds, reach))
            self._roomy, self._bounds = best.roomy, best.bounds
        self._reached = 0  # how many of the bounds
        self._seen: dict[int, float] = {}  # each node's first opening, even before the floor
        self._hosts = portion.hosts & ~running.state.outages.nodes
        self.units: dict[int, int] = {}  # by rank, for the nodes that have room at this start
        self.changed: set[int] = set()  # the ranks whose room was worked out; a reader empties it
        self._total = 0
        # A heap: when a node may gain room, its rank, and when counts will take that away.
        self._due: list[tuple[float, int, float]] = []
        self._due_at: dict[int, float] = {}  # which entry holds, for each node that has been seen
        self._walls: list[tuple[float, int]] = []  # a heap: a run past it has less room on the node
        self._shared: dict[tuple[NodeTimeline, float], _Opening] = {}  # from a time on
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

    def first(
        self, least: int, limit: int, floor: float = NOW, until: float = inf
    ) -> Generator[None, None, float | None]:
        """Return the first of the `starts`, with pauses, and leave a precedent.

        If it is after `until`, any time between the two may be returned instead.
        """
        delaying = (each.start for each in self._known if each.delays(self._portion, least))
        if (known := max(delaying, default=NOW)) == inf:
            return None
        found = inf
        for start in self.starts(least, limit, max(floor, known), until):
            if start is not None:
                found = start
                break
            yield
        self._leave_precedent(least, found if floor <= known else known)
        return None if found == inf else found

    def starts(
        self,
        least: int,
        limit: int,
        floor: float,
        until: float = inf,
        moments: Iterable[float] = (),
    ) -> Iterator[float | None]:
        """Yield each start, which may be NOW, at which the nodes have room for the least units.

        Nodes beyond the limit may be left out. With a limit of 0, a node counts as one unit if its
        counts allow that, and any change on it makes another start, as do the `moments`.
        Every start after `until` is yielded untried. None is a pause, in which nothing may change.
        """
        running, portion, due, hosts = self._running, self._portion, self._due, self._hosts
        since = self._floor = floor if floor >= self._soon else NOW
        due += [(max(at, self._soon), _NO_NODE, inf) for at in moments if at > since]
        self._roomy = portion.passing(running.state.index, hosts & self._roomy)
        roomy = ascending(self._roomy)
        bounds, seen, walls, position = self._bounds, self._seen, self._walls, 0
        pause_at, unseen = running.effort + _EFFORT_BETWEEN_PAUSES, next(roomy, _NO_NODE)
        # Ties come by rising rank, so only a policy that prefers that can stop among them.
        enough = limit if limit and not portion.chunk.context.policy.high else inf
        preferred, end = 0, max(since, self._now) + self._duration
        while True:
            if running.effort > pause_at:
                yield None
                pause_at = running.effort + _EFFORT_BETWEEN_PAUSES
            if unseen != _NO_NODE:
                self._discover(unseen, NOW)
                unseen = next(roomy, _NO_NODE)
            elif position < len(bounds) and (not due or bounds[position] <= due[0]):
                (bound, rank), position = bounds[position], position + 1
                if rank not in seen and hosts >> rank & 1:
                    self._discover(rank, bound if bound > self._soon else self._soon)
            elif walls and walls[0][0] < end:
                self._close(heappop(walls)[1], since)
            elif due and due[0][0] == since <= until and preferred < enough:
                _, rank, wall = heappop(due)
                preferred += self._open(rank, since, end, wall, limit, least)
            else:
                self._reached = position
                if self._total >= least or since > until:
                    yield since
                if not due:
                    return
                since, preferred = due[0][0], 0
                end = max(since, self._now) + self._duration
                self._capacities.clear()

    def _leave_precedent(self, least: int, start: float) -> None:
        seen, bounds = self._seen, self._bounds[self._reached :]
        roomy = to_mask(rank for rank in ascending(self._roomy) if seen[rank] == NOW)
        moved = [(first, rank) for rank, first in seen.items() if first != inf and first != NOW]
        if roomy:
            moved += [each for each in self._bounds[: self._reached] if seen.get(each[1]) == NOW]
        if len(moved) * _RESORTED > len(bounds):
            bounds = sorted(bounds + moved)
        else:
            for each in moved:
                insort(bounds, each)
        size = len(bounds) * _BYTES_OF_BOUND + len(moved) * _BYTES_OF_NEW_BOUND
        self._running.effort += size * _EFFORT_OF_BYTE
        self._precedents.add(
            Precedent(self._portion, least, self._duration, start, roomy, bounds, size)
        )

    def _node(self, rank: int) -> NodeTimeline:
        return self._booked.get(rank) or self._running.timelines[rank]

    def _discover(self, rank: int, bound: float) -> None:
        opening = self._opening(rank, bound)
        self._seen[rank] = opening[0] if opening else inf
        if opening and opening[0] < self._floor:
            opening = self._opening(rank, self._floor)
        self._expect(rank, opening)

    def _opening(self, rank: int, since: float) -> _Opening:
        """Return when counts next allow a unit on the node, and until when."""
        running = self._running
        node = self._booked.get(rank) or running.timelines[rank]
        may_be_shared = len(node.held) < 2
        if may_be_shared and (node, since) in self._shared:
            running.effort += _EFFORT_OF_LOOKING / 2
            return self._shared[node, since]
        opening = node.opening(self._portion, since, self._now, self._soon, self._duration)
        running.effort += _EFFORT_OF_LOOKING + _EFFORT_OF_STEP * len(node.counts)
        if may_be_shared:
            self._shared[node, since] = opening
        return opening

    def _expect(self, rank: int, opening: _Opening) -> None:
        self._due_at[rank] = opening[0] if opening else inf
        if opening:
            heappush(self._due, (opening[0], rank, opening[1]))

    def _close(self, rank: int, since: float) -> None:
        """Look again at a node on which a run from this start would meet a change."""
        if rank in self.units:
            self._total -= self.units.pop(rank)
            self._expect(rank, self._opening(rank, since))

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
                self._expect(rank, self._opening(rank, max(later, self._soon)))
            self.changed.add(rank)
        self._total += room - self.units.pop(rank, 0)
        if room:
            self.units[rank] = room
            if wall != inf:
                heappush(self._walls, (wall, rank))
        return room if self._total >= least and node.changes_at(since, self._soon) else 0
