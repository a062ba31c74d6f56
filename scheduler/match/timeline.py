"""What will be free when, as running jobs end and reservations come and go.

Each node that changes has exact `steps`. Time as a whole is cut into segments at every change, and
a segment holds only sets of nodes, so that a search passes over most of them at a glance. Segments
are made as far ahead as a search has looked. Every booking starts within them, so beyond the last
one resources only come free.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from heapq import heappop, heappush
from math import inf, nextafter
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.model.allocation import Allocation, Grant

IDLE, WITH_CORE, WITH_GPU, ANY = range(4)  # the sets of nodes that each segment holds
End = tuple[float, int, Allocation]  # with the job's id, so that a restart keeps their order
# Jobs that start together end together, by the thousand. Such a moment is cut into several
# segments with the same time, so that a search can stop as soon as it has enough.
_ENDS_AT_ONCE = 24


class Sieve(NamedTuple):
    """A request needs at least `count` of the `hosts` to be in one of the sets."""

    kind: int
    hosts: int
    count: int  # type: ignore[assignment]  # hides tuple.count


class Timeline:
    """Free resources from now on. `ends` is in order, and must not change while this is in use."""

    def __init__(self, state: ReadOnlyState, ends: Sequence[End], now: float) -> None:
        self.present = state.copy()
        self._cluster_index = cluster_index = state.cluster_index
        self._ends, self._ended = ends, 0
        self._soon = nextafter(now, inf)  # when a job that has overrun is expected to end
        self._expiries: list[tuple[float, int]] = []  # heap: (a booking's end, its nodes)
        self._steps: dict[int, tuple[list[float], list[FreeResources]]] = {}
        self._claims: dict[int, list[Grant]] = {}
        self.changing = 0  # the nodes with steps or claims
        self.times = [now]
        self.touched = [0]  # by segment: the nodes that change as it starts
        grid, nodes_in = cluster_index.grid, state.index.nodes_in
        buckets = grid.idle, grid.at_least(1, 0, idle=False), grid.at_least(0, 1, idle=False)
        self.sets = [[nodes_in(each)] for each in buckets] + [[cluster_index.working_ranks]]

    def copy(self) -> "Timeline":
        twin = copy(self)
        twin._expiries, twin.times, twin.touched = self._expiries[:], self.times[:], self.touched[:]
        twin._steps = {rank: (times[:], avails[:]) for rank, (times, avails) in self._steps.items()}
        twin._claims = {rank: grants[:] for rank, grants in self._claims.items()}
        twin.sets = [sets[:] for sets in self.sets]
        return twin

    def book(self, allocation: Allocation, start: float, end: float) -> int:
        """Book an allocation, and return its nodes. It must start within the segments made."""
        nodes, start = 0, max(start, self.times[0])
        losses: dict[tuple[int, float, float], int] = {}
        first = self._segment_at(start)
        for grant in self._cluster_index.bookings(allocation):
            node = 1 << grant.rank
            nodes |= node
            times, avails = self._steps_of(grant.rank)
            for step in range(_split(times, avails, start), _split(times, avails, end)):
                avails[step] = avails[step].allocate(grant)
                until = times[step + 1] if step + 1 < len(times) else inf
                for kind, member in enumerate(_memberships(avails[step])):
                    if not member:
                        key = kind, times[step], until
                        losses[key] = losses.get(key, 0) | node
        self.touched[first] |= nodes
        self.changing |= nodes
        if end <= self.times[-1]:
            last = self._segment_at(end)
            self.touched[last] |= nodes
        elif end != inf:
            heappush(self._expiries, (end, nodes))
        for (kind, since, until), lost in losses.items():
            span = slice(bisect_left(self.times, since), bisect_left(self.times, until))
            kept = self._cluster_index.working_ranks & ~lost
            self.sets[kind][span] = [members & kept for members in self.sets[kind][span]]
        return nodes

    def reach(self, time: float) -> None:
        """Make the segments up to that time."""
        while self._next_change() <= time and self._extend():
            pass

    def claim(self, allocation: Allocation) -> int:
        """Book from an unknown time on, which hinders only what never ends. Return the nodes."""
        nodes = 0
        for grant in self._cluster_index.bookings(allocation):
            self._claims.setdefault(grant.rank, []).append(grant)
            nodes |= 1 << grant.rank
        self.changing |= nodes
        return nodes

    def throughout(self, rank: int, start: float, end: float) -> FreeResources:
        """Return what stays free on a node from the start until just before the end."""
        if rank in self._steps:
            times, avails = self._steps[rank]
            first = bisect_right(times, start) - 1
            avail = avails[first]
            for later in avails[first + 1 : bisect_left(times, end)]:
                avail = avail.intersect(later)
        else:
            avail = self.present.index.free[rank]
        for grant in self._claims.get(rank, ()) if end == inf else ():
            avail = avail.allocate(grant)
        return avail

    def show(self, view: State, nodes: int, start: float, end: float) -> None:
        """Set those nodes of the view to what stays free from the start until the end."""
        for rank in ascending(nodes):
            view.index.put(rank, self.throughout(rank, start, end))

    def passing(self, sieve: Sieve, end: float) -> int:
        """Return the nodes that pass from now until just before the end."""
        nodes = sieve.hosts
        for members in self.sets[sieve.kind][: bisect_left(self.times, end)]:
            nodes &= members
            if not nodes:
                break
        return nodes

    def openings(self, sieve: Sieve, now: float, duration: float) -> Iterator[tuple[int, int, int]]:
        """Yield each (first segment, last segment, nodes) in which enough nodes pass throughout."""
        times, sets = self.times, self.sets[sieve.kind]
        first = reach = 0
        suffixes: list[int] = []  # the nodes that pass from each later first segment to `reach`
        beyond = sieve.hosts  # and those that pass after it
        while first < len(times) or self._extend():
            end = max(times[first], now) + duration
            last = max(bisect_left(times, end) - 1, first)
            if not suffixes:
                # Backwards: a window that is too narrow at its end rules out every earlier start.
                nodes = beyond = sieve.hosts
                for segment in range(last, first - 1, -1):
                    nodes &= sets[segment]
                    if nodes.bit_count() < sieve.count:
                        break
                    suffixes.append(nodes)
                reach = last
                if first != last + 1 - len(suffixes):
                    first = last + 1 - len(suffixes)
                    continue
            for segment in range(reach + 1, last + 1):
                beyond &= sets[segment]
            reach = last
            nodes = suffixes.pop() & beyond
            if nodes.bit_count() >= sieve.count:
                yield first, last, nodes
            first += 1

    def _next_change(self) -> float:
        ends, expiries = self._ends, self._expiries
        running = max(ends[self._ended][0], self._soon) if self._ended < len(ends) else inf
        return min(running, expiries[0][0]) if expiries else running

    def _extend(self) -> bool:
        time, ends, nodes = self._next_change(), self._ends, 0
        if time == inf:
            return False
        limit = min(len(ends), self._ended + _ENDS_AT_ONCE)
        while self._ended < limit and ends[self._ended][0] <= time:
            for grant in self._cluster_index.bookings(ends[self._ended][2]):
                times, avails = self._steps_of(grant.rank)
                for step in range(_split(times, avails, time), len(times)):
                    avails[step] = avails[step].release(grant)
                nodes |= 1 << grant.rank
            self._ended += 1
        while self._expiries and self._expiries[0][0] <= time:
            nodes |= heappop(self._expiries)[1]
        self._insert(len(self.times), time)
        self.touched[-1] = nodes
        self.changing |= nodes
        for rank in ascending(nodes):
            avail = self.throughout(rank, time, time)
            for sets, member in zip(self.sets, _memberships(avail), strict=False):
                if member:
                    sets[-1] |= 1 << rank
        return True

    def _segment_at(self, time: float) -> int:
        segment = bisect_left(self.times, time)
        if segment == len(self.times) or self.times[segment] != time:
            self._insert(segment, time)
        return segment

    def _insert(self, segment: int, time: float) -> None:
        self.times.insert(segment, time)
        self.touched.insert(segment, 0)
        for sets in self.sets:
            sets.insert(segment, sets[segment - 1])

    def _steps_of(self, rank: int) -> tuple[list[float], list[FreeResources]]:
        if rank not in self._steps:
            self._steps[rank] = [self.times[0]], [self.present.index.free[rank]]
        return self._steps[rank]


def _split(times: list[float], avails: list[FreeResources], time: float) -> int:
    """Return the step that starts at this time, which is made if there is none."""
    step = bisect_left(times, time)
    if time != inf and (step == len(times) or times[step] != time):
        times.insert(step, time)
        avails.insert(step, avails[step - 1])
    return step


def _memberships(avail: FreeResources) -> tuple[bool, bool, bool]:
    return avail.idle, bool(avail.cores), bool(avail.gpus)
