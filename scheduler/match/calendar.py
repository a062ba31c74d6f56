"""Matching over time, on exact resources: the backfill that a queue policy is built from.

    calendar.add(job, allocation, end)     with every state.take
    calendar.remove(job)                   with every state.release

    calendar.clear()                       to start a pass; then, for each job in order:
    calendar.match(request, now, duration) or calendar.reserve(job, request, now, duration)

A duration of 0 or `math.inf` is no limit. Reservations are disposable: `clear`, `remove`,
`set_end` and any change in what is out of service drop them all. Until then they hold, so jobs
that arrive later can be matched against them.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from copy import copy
from functools import reduce
from math import inf, nextafter
from operator import or_
from typing import NamedTuple

from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import lowest
from skerry.scheduler.match.chunk import Single
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.open_ended import OpenEnded, repack_reservation, swapped
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.match.timeline import ANY, IDLE, WITH_CORE, WITH_GPU, End, Sieve, Timeline
from skerry.scheduler.model.allocation import Allocation, Grant

_VIEWS = 8  # of the present, each for the jobs that would end between the same two reservations
_EXACT_TRIES = 48  # of a request with several chunks, each of which may take milliseconds


class Reservation(NamedTuple):
    """The resources that are kept for a waiting job, and for when."""

    start: float  # math.inf if it waits for a job that has no time limit
    allocation: Allocation  # empty if that is so, and earlier reservations leave it nothing
    end: float


class _View:
    """What is free from now until some time. `stale` nodes are brought up to date when needed."""

    def __init__(self, timeline: Timeline) -> None:
        self.state = timeline.present.copy()
        self.stale = timeline.changing


class Calendar:
    """The running jobs' expected ends, and the reservations that follow from them."""

    def __init__(self, matcher: Matcher, state: State) -> None:
        self._matcher, self._state = matcher, state
        self._running: dict[int, End] = {}
        self._ends: list[End] = []  # in order, but for the arrivals and departures
        self._arrivals: dict[int, End] = {}
        self._departures: list[End] = []
        self._open_ended = OpenEnded(matcher, state)
        self._timeline: Timeline | None = None
        self._starts: list[float] = []  # of the reservations, in order
        self._views: dict[float, _View] = {}

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        """Note a running job, and when it is expected to end; math.inf is never."""
        self._running[job] = entry = end, job, allocation
        if end == inf:
            self._open_ended.add(job, allocation)
        else:
            self._arrivals[job] = entry
        if timeline := self._timeline:
            now = timeline.times[0]
            self._outdate(timeline.book(allocation, now, max(end, nextafter(now, inf))))

    def remove(self, job: int) -> None:
        end, _, allocation = entry = self._running.pop(job)
        if end == inf:
            self._open_ended.remove(job, allocation)
        elif self._arrivals.pop(job, None) is None:
            self._departures.append(entry)
        self.clear()

    def end_of(self, job: int) -> float:
        return self._running[job][0]

    def set_end(self, job: int, end: float) -> None:
        if end != self.end_of(job):
            allocation = self._running[job][2]
            self.remove(job)
            self.add(job, allocation, end)

    def copy(self, state: State) -> "Calendar":
        """Return the same jobs and reservations over that state, which must equal this one's."""
        if not self._timeline:
            self._sort_ends()  # Else each copy would, for as long as no pass needs a timeline.
        twin = copy(self)
        twin._state, twin._open_ended = state, self._open_ended.copy(state)
        twin._running, twin._arrivals = self._running.copy(), self._arrivals.copy()
        twin._ends, twin._departures = self._ends.copy(), self._departures.copy()
        twin._timeline = self._timeline and self._timeline.copy()
        twin._starts, twin._views = self._starts.copy(), {}
        return twin

    def clear(self) -> None:
        self._timeline = None
        self._starts.clear()
        self._views.clear()
        self._open_ended.clear()

    def match(
        self, request: Request, now: float, duration: float, among: int | None = None
    ) -> Allocation | None:
        """Return where the job can start now without delaying a reservation. Books nothing."""
        allocation = self._matcher.match(request, self._state, among)
        if allocation is None or not self._starts or not (timeline := self._valid_timeline()):
            return allocation
        end = now + (duration or inf)
        if end != inf and end <= self._starts[0]:
            return allocation
        (view, end), sieve = self._view_until(timeline, end), self._sieve(request)
        nodes = timeline.passing(sieve, end) & (-1 if among is None else among)
        if nodes.bit_count() < sieve.count:
            return None
        return self._match_in(view, request, nodes, timeline.times[0], end)

    def free_until(self, end: float) -> ReadOnlyState | None:
        """Return what `match` has for a job that crosses a reservation. None if none holds."""
        if not self._starts or not (timeline := self._valid_timeline()):
            return None
        view, end = self._view_until(timeline, end)
        timeline.show(view.state, view.stale, timeline.times[0], end)
        view.stale = 0
        return view.state

    def reserve(
        self, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Book the earliest start that delays no earlier reservation, which may be now.

        None if the request does not fit what is in service: such a job blocks nobody.
        """
        compiled, duration = self._matcher.compile(request), duration or inf
        timeline = self._timeline_at(now)
        if not isinstance(compiled, CompiledRequest) or not self._open_ended.in_service(request):
            return None
        if self._open_ended.may_have_a_start(request, endless=duration == inf) and (
            reservation := self._earliest(timeline, request, now, duration)
        ):
            self._hold(timeline, reservation)
            return reservation
        allocation = self._open_ended.claim(job, request, compiled)
        self._outdate(timeline.claim(allocation))
        self._starts.append(inf)
        return Reservation(inf, allocation, inf)

    def _view_until(self, timeline: Timeline, end: float) -> tuple[_View, float]:
        # Only a reservation's start takes anything away, so look no further than the last one.
        if end != inf:
            end = nextafter(self._starts[bisect_left(self._starts, end) - 1], inf)
        if end not in self._views:
            if len(self._views) == _VIEWS:
                del self._views[next(iter(self._views))]
            self._views[end] = _View(timeline)
        return self._views[end], end

    def _hold(self, timeline: Timeline, reservation: Reservation) -> None:
        start, allocation, end = reservation
        self._outdate(timeline.book(allocation, start, end))
        insort(self._starts, start)
        if end == inf:
            self._open_ended.promise(allocation)

    def _earliest(
        self, timeline: Timeline, request: Request, now: float, duration: float
    ) -> Reservation | None:
        view, sieve = _View(timeline), self._sieve(request)
        seen_first = seen_last = -1
        openings = timeline.openings(sieve, now, duration)
        for first, last, nodes in openings if sieve.count else _thinned(openings):
            since = timeline.times[first]
            start = max(since, now)
            end = max(start + duration, nextafter(start, inf))
            if seen_first < 0:
                view.stale = timeline.changing
            else:
                view.stale = reduce(or_, timeline.touched[seen_first + 1 : first + 1], view.stale)
                view.stale = reduce(or_, timeline.touched[seen_last + 1 : last + 1], view.stale)
            seen_first, seen_last = first, last
            if allocation := self._match_in(view, request, nodes, since, end):
                if first:
                    allocation = self._sparing(request, allocation, view.state, nodes, sieve)
                return Reservation(start, allocation, end)
        return None

    def _match_in(
        self, view: _View, request: Request, nodes: int, start: float, end: float
    ) -> Allocation | None:
        assert self._timeline, "a view outlived its timeline"
        due = view.stale & (nodes | 1 << self._state.cluster_index.pool_rank)
        self._timeline.show(view.state, due, start, end)
        view.stale ^= due
        return self._matcher.match(request, view.state, nodes)

    def _sparing(
        self, request: Request, allocation: Allocation, view: State, nodes: int, sieve: Sieve
    ) -> Allocation:
        """Move a reservation onto what is busy, so that what is free stays open to longer jobs."""
        live = self._state.index
        if self._matcher.policy == "pack" and (idle := nodes & live.nodes_in(live.grid.idle)):
            busy = nodes ^ idle
            fewer = busy | lowest(idle, max(sieve.count - busy.bit_count(), 0))
            allocation = self._matcher.match(request, view, fewer) or allocation

        def busy_first(grant: Grant, cores: int, gpus: int) -> tuple[int, int]:
            free = live.free[grant.rank]
            return swapped(grant.cores, cores, ~free.cores), swapped(grant.gpus, gpus, ~free.gpus)

        return repack_reservation(self._matcher, request, allocation, view, busy_first)

    def _sieve(self, request: Request) -> Sieve:
        compiled = self._matcher.compile(request)
        assert isinstance(compiled, CompiledRequest), "only a request that can fit gets this far"
        if not isinstance(compiled.least, Single):
            return Sieve(ANY, compiled.allowed, 0)
        chunk, unit = compiled.least.chunk, compiled.least.chunk.unit
        kind = WITH_GPU if unit.gpus else WITH_CORE if unit.cores else ANY
        kind = IDLE if unit.exclusive else kind
        return Sieve(kind, chunk.hosts & ~self._state.outages.nodes, compiled.fewest_nodes)

    def _valid_timeline(self) -> Timeline | None:
        timeline = self._timeline
        return timeline if timeline and timeline.present.outages is self._state.outages else None

    def _timeline_at(self, now: float) -> Timeline:
        if timeline := self._valid_timeline():
            return timeline
        self.clear()
        self._sort_ends()
        self._timeline = Timeline(self._state, self._ends, now)
        return self._timeline

    def _sort_ends(self) -> None:
        for entry in self._departures:
            del self._ends[bisect_left(self._ends, entry[:2])]
        for entry in self._arrivals.values():
            insort(self._ends, entry)
        self._departures.clear()
        self._arrivals.clear()

    def _outdate(self, nodes: int) -> None:
        for view in self._views.values():
            view.stale |= nodes


def _thinned(openings: Iterator[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    """Yield the first few, then ever fewer, and always the last."""
    due, skipped = 0, None
    for number, opening in enumerate(openings):
        skipped = opening if number < due else None
        if not skipped:
            due = number + 1 if number < _EXACT_TRIES else number + number // 4
            yield opening
    if skipped:
        yield skipped
