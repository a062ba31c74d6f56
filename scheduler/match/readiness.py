"""When the nodes become ready for one portion, kept in order while jobs start and end.

With no booking on it, a node only ever gains room. So a wide job that is first in line starts at
the moment that brings its last unit, and a change on one node moves only that node's entries.
After all moments come those that never do: the units that jobs without a limit hold, least first.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from math import inf

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.node_timeline import NodeTimeline, Portion
from skerry.scheduler.match.running import BATCH, Running

Tiers = dict[int, int]  # a number of units -> the nodes that have so many
_Moment = tuple[float, ...]  # a time; or math.inf, and then a lack
_Gains = tuple[tuple[_Moment, int], ...]
_BEFORE_ALL: _Moment = ()


class Readiness:
    """The moments at which nodes gain units, and how many they have up to one of those.

    Without `has_starts` it serves one claim behind other reservations, and takes the nodes as they
    will be once every time limit has passed.
    """

    def __init__(
        self, running: Running, portion: Portion, count: Count, *, has_starts: bool
    ) -> None:
        self._running, self.portion, self.count = running, portion, count
        hosts = portion.hosts & ~running.state.outages.nodes
        running.followers.add(self)
        self.stale = set(ascending(hosts))
        self._has_starts, self._limit = has_starts, count.largest(1 << 62)
        self._gains: dict[int, _Gains] = dict.fromkeys(self.stale, ())
        self._moments: list[_Moment] = []
        self._gained: dict[_Moment, dict[int, int]] = {}  # by rank
        self._sums: dict[_Moment, int] = {}
        # Up to a moment and with it: each node's units, the same as tiers, and their sum.
        self._at, self._units = _BEFORE_ALL, dict.fromkeys(self.stale, 0)
        self._tiers: Tiers = {0: hosts}
        self._total = 0
        self._next: tuple[_Moment, Tiers] = _BEFORE_ALL, {}  # what the moment last chosen brings

    @staticmethod
    def effort_on_node(portion: Portion) -> float:
        if not portion.is_counted_everywhere:
            return 6 if portion.is_one_per_node else 20
        return 0.8 if portion.is_one_per_node else 2.5

    def outdate(self, ranks: list[int]) -> None:
        self.stale |= self._gains.keys() & ranks

    def refresh(self, node_at: Callable[[int], NodeTimeline]) -> Iterator[None]:
        """Bring the stale nodes up to date, with pauses."""
        running, effort = self._running, self.effort_on_node(self.portion)
        while count := min(len(self.stale), BATCH // 4):
            self._refresh([self.stale.pop() for _ in range(count)], node_at)
            self._seek()  # A little each time, as one long way could not pause.
            if self._has_starts:
                running.upkeep += count * effort
            else:
                running.effort += count * effort
            yield

    def choose(self) -> tuple[float, Tiers] | None:
        """Return the earliest start, which may be NOW or math.inf, and where; None if never."""
        moment = self._seek()
        if moment is None:
            return None
        if self._next[0] != moment:
            self._next = moment, {}
            for rank, units in self._gained[moment].items():
                self._next[1][units] = self._next[1].get(units, 0) | 1 << rank
        policy = self.portion.chunk.context.policy
        high = policy.high
        if moment[0] == inf:
            # All that is less held is claimed, so that what the job waits for never grows.
            wanted = self.count.min - self._total
            return inf, self._after_gains(first_units(self._next[1], wanted, high=high))
        # Under `pack` the nodes that are busy until then go first, and others stay open.
        wanted = self.count.largest(self._total + self._sums[moment])
        gaining = sum(self._next[1].values()) if policy.packs else 0
        after = self._after_gains(self._next[1])
        chosen = first_units({n: nodes & gaining for n, nodes in after.items()}, wanted, high=high)
        others = {units: nodes & ~gaining for units, nodes in after.items()}
        for units, nodes in first_units(others, wanted - _units_in(chosen), high=high).items():
            chosen[units] = chosen.get(units, 0) | nodes
        return moment[0], chosen

    def _refresh(self, ranks: list[int], node_at: Callable[[int], NodeTimeline]) -> None:
        known: dict[NodeTimeline, _Gains] = {}
        for rank in ranks:
            if (gains := known.get(node := node_at(rank))) is None:
                gains = known[node] = self._gains_of(node)
            if gains != (before := self._gains[rank]):
                for moment, units in before:
                    self._note(moment, rank, -units)
                for moment, units in gains:
                    self._note(moment, rank, units)
                self._gains[rank] = gains

    def _after_gains(self, gains: Tiers) -> Tiers:
        after: Tiers = {}
        for gain, gaining in (*gains.items(), (0, ~sum(gains.values()))):
            for units, nodes in self._tiers.items():
                if units + gain and (both := nodes & gaining):
                    after[units + gain] = after.get(units + gain, 0) | both
        return after

    def _seek(self) -> _Moment | None:
        """Move to the last moment that has too few units, and return the one after it."""
        moments, least = self._moments, self.count.min
        position = bisect_right(moments, self._at)
        while self._total >= least:
            position -= 1
            self._pass(moments[position], -1)
        while position < len(moments) and self._total + self._sums[moments[position]] < least:
            self._pass(moments[position], 1)
            position += 1
        self._at = moments[position - 1] if position else _BEFORE_ALL
        return moments[position] if position < len(moments) else None

    def _pass(self, moment: _Moment, sign: int) -> None:
        for rank, units in self._gained[moment].items():
            self._give(rank, sign * units)

    def _give(self, rank: int, units: int) -> None:
        tiers, node, before = self._tiers, 1 << rank, self._units[rank]
        self._units[rank] = after = before + units
        tiers[before] ^= node
        tiers[after] = tiers.get(after, 0) | node
        self._total += units

    def _note(self, moment: _Moment, rank: int, units: int) -> None:
        """Add a node's gain at a moment, or with a negative number take it back."""
        if units < 0:
            del self._gained[moment][rank]
        elif moment in self._gained:
            self._gained[moment][rank] = units
        else:
            self._gained[moment], self._sums[moment] = {rank: units}, 0
            insort(self._moments, moment)
        self._sums[moment] += units
        if not self._sums[moment]:
            del self._gained[moment], self._sums[moment]
            del self._moments[bisect_left(self._moments, moment)]
        if moment <= self._at:
            self._give(rank, units)
        if moment == self._next[0]:
            self._next[1][abs(units)] = self._next[1].get(abs(units), 0) ^ 1 << rank

    def _gains_of(self, node: NodeTimeline) -> _Gains:
        portion, limit, had = self.portion, self._limit, 0
        gains: dict[_Moment, int] = {}
        is_counted = portion.is_counted(node.avail)
        for time, cores, gpus, memory, vacancy in node.counts if self._has_starts else ():
            units = min(portion.units_in(cores, gpus, memory, vacancy), limit)
            if units and not is_counted:
                units = node.capacity(portion, time, time, limit)
            if units > had:
                gains[time,], had = units - had, units
                if portion.is_one_per_node:
                    return (((time,), 1),)
        has_lasting = not self._has_starts or (node.held and node.held[-1][0] == inf)
        if has_lasting and portion.is_counted_everywhere:
            for lack, units in node.lacks(portion, limit):
                if units > had:
                    gains[inf, *lack], had = gains.get((inf, *lack), 0) + units - had, units
        return tuple(gains.items())


def first_units(tiers: Tiers, wanted: int, *, high: bool) -> Tiers:
    """Take up to so many units, by rank from the lowest or the highest."""
    tiers = {units: nodes for units, nodes in tiers.items() if nodes}
    if _units_in(tiers) <= wanted or not wanted:
        return tiers if wanted else {}
    width = max(tiers.values()).bit_length()

    def among_first(count: int) -> Tiers:
        ranks = (1 << count) - 1 << (width - count if high else 0)
        return {units: nodes & ranks for units, nodes in tiers.items()}

    count = bisect_left(range(width + 1), wanted, key=lambda n: _units_in(among_first(n)))
    taken = among_first(count - 1)
    rest = wanted - _units_in(taken)
    taken[rest] = taken.get(rest, 0) | 1 << (width - count if high else count - 1)
    return {units: nodes for units, nodes in taken.items() if nodes}


def _units_in(tiers: Tiers) -> int:
    return sum([units * nodes.bit_count() for units, nodes in tiers.items()])
