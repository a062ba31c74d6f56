"""When the nodes become ready for one demand, kept in order while jobs start and end.

With no booking on it, a node only ever gains room. So a wide job that is first in line starts at
the moment that brings its last unit, and a change on one node moves only that node's entries.
After all moments come those that never do: the units that jobs without a limit hold, least first.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from math import inf

from skerry.jobspec.count import Count
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.node_timeline import Demand, NodeTimeline

Shares = dict[int, int]  # a number of units -> the nodes that have so many
_Moment = tuple[float, ...]  # a time; or math.inf, and then a lack
_Gains = tuple[tuple[_Moment, int], ...]
_BEFORE_ALL: _Moment = ()


class Readiness:
    """Without `has_starts`, it takes the nodes as they will be once every time limit has passed."""

    def __init__(self, demand: Demand, count: Count, hosts: int, *, has_starts: bool) -> None:
        self.demand, self.count, self.hosts = demand, count, hosts
        self.stale = set(ascending(hosts))
        self._has_starts, self._limit = has_starts, count.largest(1 << 62)
        self._gains: dict[int, _Gains] = dict.fromkeys(self.stale, ())
        self._moments: list[_Moment] = []
        self._gained: dict[_Moment, dict[int, int]] = {}  # by rank
        self._sums: dict[_Moment, int] = {}
        # Up to a moment and with it: each node's units, the same as shares, and their sum.
        self._at, self._units = _BEFORE_ALL, dict.fromkeys(self.stale, 0)
        self._shares: Shares = {0: hosts}
        self._total = 0
        self._next: tuple[_Moment, Shares] = _BEFORE_ALL, {}  # what the moment last chosen brings

    def outdate(self, ranks: set[int]) -> None:
        self.stale |= ranks & self._gains.keys()

    def refresh(self, timeline_of: Callable[[int], NodeTimeline], ranks: Iterable[int]) -> None:
        """Bring those stale nodes up to date."""
        known: dict[NodeTimeline, _Gains] = {}
        for rank in ranks:
            if (gains := known.get(node := timeline_of(rank))) is None:
                gains = known[node] = self._gains_of(node)
            if gains != (before := self._gains[rank]):
                for moment, units in before:
                    self._note(moment, rank, -units)
                for moment, units in gains:
                    self._note(moment, rank, units)
                self._gains[rank] = gains
            self.stale.discard(rank)

    def choose(self) -> tuple[float, Shares] | None:
        """Return the earliest start, which may be NOW or math.inf, and where; None if never."""
        moment = self._seek()
        if moment is None:
            return None
        policy = self.demand.chunk.context.policy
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

    def _after_gains(self, gains: Shares) -> Shares:
        after: Shares = {}
        for gain, gaining in (*gains.items(), (0, ~sum(gains.values()))):
            for units, nodes in self._shares.items():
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
        if position == len(moments):
            return None
        if self._next[0] != (moment := moments[position]):
            self._next = moment, {}
            for rank, units in self._gained[moment].items():
                self._next[1][units] = self._next[1].get(units, 0) | 1 << rank
        return moment

    def _pass(self, moment: _Moment, sign: int) -> None:
        for rank, units in self._gained[moment].items():
            self._give(rank, sign * units)

    def _give(self, rank: int, units: int) -> None:
        shares, node, before = self._shares, 1 << rank, self._units[rank]
        self._units[rank] = after = before + units
        shares[before] ^= node
        shares[after] = shares.get(after, 0) | node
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
        demand, limit, had = self.demand, self._limit, 0
        gains: dict[_Moment, int] = {}
        is_counted = demand.is_counted(node.avail)
        for time, cores, gpus, memory, vacancy in node.counts if self._has_starts else ():
            units = min(demand.units_in(cores, gpus, memory, vacancy), limit)
            if units and not is_counted:
                units = node.capacity(demand, time, time, limit)
            if units > had:
                gains[time,], had = units - had, units
                if demand.is_one_per_node:
                    return (((time,), 1),)
        has_lasting = not self._has_starts or (node.held and node.held[-1][0] == inf)
        if has_lasting and demand.is_counted_everywhere:
            for lack, units in node.lacks(demand, limit):
                if units > had:
                    gains[inf, *lack], had = gains.get((inf, *lack), 0) + units - had, units
        return tuple(gains.items())


def first_units(shares: Shares, wanted: int, *, high: bool) -> Shares:
    """Take up to so many units, by rank from the lowest or the highest."""
    shares = {units: nodes for units, nodes in shares.items() if nodes}
    if _units_in(shares) <= wanted or not wanted:
        return shares if wanted else {}
    width = max(shares.values()).bit_length()

    def among_first(count: int) -> Shares:
        ranks = (1 << count) - 1 << (width - count if high else 0)
        return {units: nodes & ranks for units, nodes in shares.items()}

    count = bisect_left(range(width + 1), wanted, key=lambda n: _units_in(among_first(n)))
    taken = among_first(count - 1)
    rest = wanted - _units_in(taken)
    taken[rest] = taken.get(rest, 0) | 1 << (width - count if high else count - 1)
    return {units: nodes for units, nodes in taken.items() if nodes}


def _units_in(shares: Shares) -> int:
    return sum([units * nodes.bit_count() for units, nodes in shares.items()])
