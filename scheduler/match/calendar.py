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
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from functools import lru_cache
from math import inf, nextafter
from typing import TypeVar

from skerry.jobspec.count import Count
from skerry.jobspec.idset import to_mask
from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import ascending, lowest
from skerry.scheduler.match.chunk import Chunk, Single
from skerry.scheduler.match.compiled import CompiledGroup, CompiledRequest
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.node_timeline import NOW, Demand, NodeTimeline, Steps
from skerry.scheduler.match.open_ended import OpenEnded, repack_reservation, swapped
from skerry.scheduler.match.readiness import Readiness, Shares
from skerry.scheduler.match.running import Running
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.match.timeline import Hold, Timeline
from skerry.scheduler.match.unreserved import Unreserved
from skerry.scheduler.model.allocation import Allocation, Grant

_VIEWS = 8  # of the present, each for the jobs that would end between the same two reservations
_DEMANDS = 2048
_EXACT_TRIES = 48  # of a request with several chunks, each of which may take milliseconds
_CHOICE_OF_NODES = 16  # that the policy gets for a job which runs into a reservation
# A job is wide if it takes this many nodes and this part of all, so that looking at each node
# once costs about as much as placing it a few times.
_WIDE_NODES, _WIDE_PART = 4, 256
_EFFORT_OF_READINESS, _EFFORT_OF_PLACING = 0.6, 3  # on one node
_NOTHING = Allocation(())
_Key = TypeVar("_Key")


class Reservation:
    """The resources that are kept for a waiting job, and for when."""

    __slots__ = ("_hold", "_timeline", "end", "nodes", "start", "turn")

    def __init__(self, start: float, hold: Hold, timeline: Timeline, turn: int) -> None:
        self.start = start  # math.inf if it waits for a job that has no time limit
        self.end = hold.end
        self.nodes = hold.nodes  # none if it has no start, and earlier ones leave it nothing
        self._hold, self._timeline, self.turn = hold, timeline, turn

    @property
    def allocation(self) -> Allocation:
        """Its exact ids, which are dear to work out. It may trade them for others as good."""
        return self._timeline.allocation_of(self.turn)

    def samples(self) -> Iterator[tuple[Allocation, int]]:
        """Yield allocations, each with a number, that add up to its size. That is cheap."""
        _, _, _, demand, shares, allocation = self._hold
        if demand is None:
            yield allocation or _NOTHING, 1
            return
        for topo, ranks in demand.chunk.context.cluster_index.ranks_of.items():
            for units, nodes in shares.items():
                if (both := nodes & ranks) and (
                    grant := demand.place(units, FreeResources.unused(topo))
                ):
                    yield (
                        Allocation((grant._replace(rank=both.bit_length() - 1),)),
                        both.bit_count(),
                    )


class _Caches:
    """What follows from the running jobs, whatever the plan. No answer depends on what is here."""

    def __init__(self, live: ReadOnlyState) -> None:
        self.outages = live.outages
        self.readiness: Readiness | None = None  # for the wide job that was last first in line
        self.views: dict[float, Unreserved] = {}

    def outdate(self, ranks: set[int]) -> None:
        if self.readiness:
            self.readiness.outdate(ranks)
        if self.views:
            nodes = to_mask(ranks)
            for view in self.views.values():
                view.stale |= nodes


class Calendar:
    """The running jobs' expected ends, and the reservations that follow from them."""

    def __init__(self, matcher: Matcher, state: State) -> None:
        self._matcher, self._state = matcher, state
        self._caches = _Caches(state)
        self._running = Running(state, self._caches.outdate)
        self._open_ended = OpenEnded(matcher, state)
        self._demand = lru_cache(_DEMANDS)(Demand)
        self._timeline: Timeline | None = None
        self._starts: list[float] = []  # of the reservations, in order
        self._endless: list[int] = []  # the turns of those that `_open_ended` has yet to hear of
        self._is_by_counts = True  # No reservation's place depends on what else is free.
        # Whether the reservations are still those that would be made now. A start may end that.
        self.is_settled = True

    @property
    def effort(self) -> float:
        """The work that reserving has taken so far, in about tens of microseconds."""
        return self._running.effort

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        """Note a running job, and when it is expected to end; math.inf is never."""
        timeline = self._valid_timeline()
        booked = timeline.booked_on(allocation) if timeline else []
        self._running.add(job, allocation, end)
        if end == inf:
            self._open_ended.add(job, allocation)
        if timeline and timeline.holds:
            self._running.catch_up()
            timeline.rebook(booked)
            self.is_settled = self.is_settled and not self._moves_any(timeline, allocation, end)

    def remove(self, job: int) -> None:
        end, allocation = self._running.remove(job)
        if end == inf:
            self._open_ended.remove(job, allocation)
        self.clear()

    def end_of(self, job: int) -> float:
        return self._running.jobs[job][0]

    def set_end(self, job: int, end: float) -> None:
        before, allocation = self._running.jobs[job]
        if end != before:
            self.remove(job)
            self.add(job, allocation, end)

    def copy(self, state: State) -> "Calendar":
        """Return the same jobs and reservations over that state, which must equal this one's.

        Over the very same state it costs little, and holds only until a job starts or ends.
        """
        twin = copy(self)
        if state is not self._state:
            twin._state, twin._caches = state, _Caches(state)
            twin._running = self._running.copy(state, twin._caches.outdate)
        twin._open_ended = self._open_ended.copy(state)
        twin._timeline = self._timeline and self._timeline.copy(twin._running)
        twin._starts, twin._endless = self._starts.copy(), self._endless.copy()
        return twin

    def clear(self) -> None:
        if self._timeline:
            self._timeline, self._starts, self._endless = None, [], []
            self._is_by_counts = self.is_settled = True
            self._open_ended.clear()

    def match(
        self, request: Request, now: float, duration: float, among: int | None = None
    ) -> Allocation | None:
        """Return where the job can start now without delaying a reservation. Books nothing."""
        mix = self._state.mix
        allocation = self._matcher.match(request, self._state, among, mix)
        if allocation is None or not self._starts or not (timeline := self._valid_timeline()):
            return allocation
        end = now + (duration or inf)
        if end != inf and end <= self._starts[0]:
            return allocation
        view, compiled = self._view_until(timeline, end), self._compiled(request)
        nodes = compiled.allowed & (-1 if among is None else among)
        single = _single(compiled)
        if single is None or single.count.min != single.count.max:
            view.refresh(timeline, nodes | 1 << self._state.cluster_index.pool_rank)
            return self._matcher.match(request, view.state, among, mix)
        demand, most = self._demand(single.chunk), compiled.fewest_nodes + _CHOICE_OF_NODES
        # Where the job would go but for the reservations may be far from the first in line.
        view.refresh(timeline, best := to_mask(grant.rank for grant in allocation.grants))
        while True:
            first = view.first_passing(timeline, demand, nodes & demand.hosts, most)
            allocation = (
                self._matcher.match(request, view.state, first | best, mix) if first else None
            )
            if allocation or first.bit_count() < most:
                return allocation
            most *= 4

    def free_until(self, end: float) -> ReadOnlyState | None:
        """Return what `match` has for a job that crosses a reservation. None if none holds."""
        if not self._starts or not (timeline := self._valid_timeline()):
            return None
        view = self._view_until(timeline, end)
        view.refresh(timeline, view.stale)
        return view.state

    def narrowing(
        self, reservations: Mapping[_Key, Reservation], end: float
    ) -> Iterator[tuple[_Key, ReadOnlyState]]:
        """Yield what stays free from now until the end, as each of the reservations is added."""
        timeline, live = self._valid_timeline(), self._state
        if timeline is None:
            return
        if len(timeline.holds) == 1:
            yield from ((each, self.free_until(end) or live) for each in reservations)
            return
        self._running.catch_up()
        state, pool = live.copy(), 1 << live.cluster_index.pool_rank
        roomy = live.index.nodes_in(live.index.grid.with_room) | pool  # No job fits on the others.
        steps: dict[NodeTimeline, Steps] = {}
        for key, reservation in reservations.items():
            left: dict[NodeTimeline, FreeResources] = {}
            for rank in ascending(reservation.nodes & roomy):
                if (node := timeline.node(rank)) not in left:
                    own = steps.get(node) or steps.setdefault(node, node.running.copy())
                    own.take(node.booking_of(reservation.turn), node.grants[reservation.turn])
                    left[node] = own.throughout(NOW, end)
                state.index.put(rank, left[node])
            if left:
                yield key, state

    def reserve(
        self, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Book the earliest start that delays no earlier reservation, which may be now.

        None if the request does not fit what is in service: such a job blocks nobody.
        """
        compiled, duration = self._matcher.compile(request), duration or inf
        if not isinstance(compiled, CompiledRequest):
            return None
        timeline = self._current_timeline()
        if single := _single(compiled):
            demand = self._demand(single.chunk)
            if found := self._by_units(timeline, compiled, demand, single.count, now, duration):
                since, shares = found
                end = _span(since, now, duration)[1]
                return self._hold(Hold(since, end, sum(shares.values()), demand, shares), now)
        if not self._open_ended.in_service(request):
            return None
        for turn in self._endless:
            self._open_ended.promise(timeline.allocation_of(turn))
        self._endless.clear()
        self._is_by_counts = False
        may_start = not single and self._open_ended.may_have_a_start(
            request, endless=duration == inf
        )
        if may_start and (placed := self._by_matching(timeline, request, compiled, now, duration)):
            since, allocation = placed
            end = _span(since, now, duration)[1]
            return self._hold(self._exactly(allocation, since, end), now)
        claim = self._open_ended.claim(job, request, compiled)
        self._running.effort += (4 + len(claim.grants)) * 2 * _EFFORT_OF_PLACING
        return self._hold(self._exactly(claim, inf, inf), now)

    def reserve_nothing(self, now: float) -> Reservation:
        """Return a reservation that has no start and keeps nothing."""
        return self._hold(self._exactly(_NOTHING, inf, inf), now)

    def _by_units(
        self,
        timeline: Timeline,
        compiled: CompiledRequest,
        demand: Demand,
        count: Count,
        now: float,
        duration: float,
    ) -> tuple[float, Shares] | None:
        """Return the start of a request of one chunk, and its place. A wide one may get a claim."""
        hosts, caches = demand.hosts & ~self._state.outages.nodes, self._caches
        is_wide = compiled.fewest_nodes >= max(
            _WIDE_NODES, len(self._state.cluster.nodes) // _WIDE_PART
        )
        if is_wide and not timeline.holds:
            readiness = caches.readiness
            if not readiness or (readiness.demand, readiness.count) != (demand, count):
                readiness = caches.readiness = Readiness(demand, count, hosts, has_starts=True)
        else:
            found = timeline.earliest(demand, count, now, duration)
            if found or not is_wide or not demand.is_counted_everywhere:
                return found
            readiness = Readiness(demand, count, hosts, has_starts=False)
        self._running.effort += len(readiness.stale) * _EFFORT_OF_READINESS
        readiness.refresh(timeline.node, list(readiness.stale))
        found = readiness.choose()
        if found and found[0] != NOW:
            return max(found[0], nextafter(now, inf)), found[1]
        return found

    def _by_matching(
        self,
        timeline: Timeline,
        request: Request,
        compiled: CompiledRequest,
        now: float,
        duration: float,
    ) -> tuple[float, Allocation] | None:
        """Return the start and the place of any request, by trying one moment after another."""
        counts: Counter[Chunk] = Counter()
        for chunk, count in compiled.demands:  # The members of a group may share their nodes.
            counts[chunk] = (
                max(counts[chunk], count) if chunk.one_per_node else counts[chunk] + count
            )
        demands, floor = [self._demand(chunk) for chunk in counts], NOW
        for demand, count in zip(demands, counts.values(), strict=True):
            alone = next(timeline.sweep(demand, now, duration, floor).starts(count, count), None)
            if alone is None:
                return None
            floor = alone
        weakest = Demand.weakest(demands, compiled.allowed, is_any=_takes_regions(compiled))
        view, pool_rank = self._state.copy(), self._state.cluster_index.pool_rank
        moments = [time for time, *_ in timeline.node(pool_rank).counts]
        sweep = timeline.sweep(weakest, now, duration, floor)
        for since in _thinned(sweep.starts(0, moments=moments)):
            end, known = _span(since, now, duration)[1], dict[NodeTimeline, FreeResources]()
            for rank in (*(sweep.changed & sweep.units.keys()), pool_rank):
                if (node := timeline.node(rank)) not in known:
                    known[node] = node.exact.throughout(since, end)
                if known[node] is not view.index.free[rank]:
                    view.index.put(rank, known[node])
            self._running.effort += (1 + len(known) + compiled.fewest_nodes) * _EFFORT_OF_PLACING
            sweep.changed.clear()
            if allocation := self._matcher.match(request, view, nodes := to_mask(sweep.units)):
                if since != NOW:
                    allocation = self._sparing(request, compiled, allocation, view, nodes)
                return since, allocation
        return None

    def _sparing(
        self,
        request: Request,
        compiled: CompiledRequest,
        allocation: Allocation,
        view: State,
        nodes: int,
    ) -> Allocation:
        """Move a reservation onto what is busy, so that what is free stays open to longer jobs."""
        live = self._state.index
        if self._matcher.policy == "pack" and (idle := nodes & live.nodes_in(live.grid.idle)):
            busy = nodes ^ idle
            fewer = busy | lowest(idle, max(compiled.fewest_nodes - busy.bit_count(), 0))
            allocation = self._matcher.match(request, view, fewer) or allocation

        def busy_first(grant: Grant, cores: int, gpus: int) -> tuple[int, int]:
            free = live.free[grant.rank]
            return swapped(grant.cores, cores, ~free.cores), swapped(grant.gpus, gpus, ~free.gpus)

        return repack_reservation(self._matcher, request, allocation, view, busy_first)

    def _exactly(self, allocation: Allocation, since: float, end: float) -> Hold:
        nodes = to_mask(grant.rank for grant in self._state.cluster_index.bookings(allocation))
        return Hold(since, end, nodes, None, {}, allocation)

    def _hold(self, hold: Hold, now: float) -> Reservation:
        timeline, start = self._current_timeline(), max(hold.since, now)
        turn = timeline.hold(hold)
        insort(self._starts, start)
        # `_open_ended` knows the claims that it has made itself.
        if hold.end == inf and (hold.demand or start != inf):
            self._endless.append(turn)
        if start == inf or not (hold.demand and hold.demand.is_counted_everywhere):
            self._is_by_counts = False
        return Reservation(start, hold, timeline, turn)

    def _moves_any(self, timeline: Timeline, allocation: Allocation, end: float) -> bool:
        """Return whether a job that has started in a gap might give a reservation another place.

        As a rule it takes only what they have passed over. But they prefer the nodes on which
        something ends just as they start.
        """
        position, first = bisect_left(self._starts, end), timeline.holds[0].since
        if not self._is_by_counts or self._starts[position : position + 1] == [end]:
            return True
        if end < first or not self._caches.readiness:
            return False
        nodes = (self._running.timeline_of(grant.rank) for grant in allocation.grants)
        return any(node.changes_at(first, NOW) for node in nodes)

    def _view_until(self, timeline: Timeline, end: float) -> Unreserved:
        self._catch_up()
        # Only a reservation's start takes anything away, so look no further than the last one.
        if end != inf:
            end = nextafter(self._starts[bisect_left(self._starts, end) - 1], inf)
        views = self._caches.views
        # The one that was used longest ago goes.
        view = views[end] = views.pop(end) if end in views else Unreserved(self._state, end)
        if len(views) > _VIEWS:
            del views[next(iter(views))]
        view.follow(timeline)
        return view

    def _compiled(self, request: Request) -> CompiledRequest:
        compiled = self._matcher.compile(request)
        assert isinstance(compiled, CompiledRequest), "only a request that can fit gets this far"
        return compiled

    def _valid_timeline(self) -> Timeline | None:
        timeline = self._timeline
        return timeline if timeline and timeline.outages is self._state.outages else None

    def _current_timeline(self) -> Timeline:
        self._catch_up()
        if timeline := self._valid_timeline():
            return timeline
        self.clear()
        self._timeline = Timeline(self._running)
        return self._timeline

    def _catch_up(self) -> None:
        caches = self._caches
        if caches.outages is not self._state.outages:
            caches.outages, caches.readiness = self._state.outages, None
            caches.views.clear()
        self._running.catch_up()


def _single(compiled: CompiledRequest) -> Single | None:
    """Return the solver of a request whose units are all alike, and take something."""
    solver = None if isinstance(compiled, CompiledGroup) else compiled.solver
    is_single = isinstance(solver, Single) and solver.chunk.unit.cores
    return (
        solver
        if isinstance(solver, Single) and is_single and not solver.chunk.unit.ranges
        else None
    )


def _takes_regions(compiled: CompiledRequest) -> bool:
    """Return whether the request takes whole racks or the like, with nodes that it cannot use."""
    needs = (need for top in compiled.needs for need in top.walk())
    return any(need.exclusive and need.wide and need.type != "node" for need in needs)


def _span(since: float, now: float, duration: float) -> tuple[float, float]:
    start = max(since, now)
    return start, max(start + duration, nextafter(start, inf))


def _thinned(starts: Iterator[float]) -> Iterator[float]:
    """Yield the first few, then ever fewer, and always the last."""
    due, skipped = 0, None
    for number, start in enumerate(starts):
        skipped = start if number < due else None
        if skipped is None:
            due = number + 1 if number < _EXACT_TRIES else number + number // 4
            yield start
    if skipped is not None:
        yield skipped
