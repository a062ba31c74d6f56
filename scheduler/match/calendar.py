"""Matching over time, on exact resources: the backfill that a queue policy is built from.

    calendar.add(job, allocation, end)     with every state.take
    calendar.remove(job)                   with every state.release

    calendar.clear()                       to start a pass; then, for each job in order:
    calendar.match(request, now, duration) or calendar.reserve(job, request, now, duration)

A duration of 0 or `math.inf` is no limit. Reservations are disposable: `clear`, `remove`,
`set_end` and any change in what is out of service drop them all. Until then they hold, so jobs
that arrive later can be matched against them.

Work that grows with the cluster is counted as `effort`, and given a budget it is done in steps.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import reduce
from itertools import islice
from math import inf, nextafter
from operator import or_
from typing import TypeVar

from skerry.jobspec.idset import to_mask
from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.node_timeline import NOW, NodeTimeline, Steps
from skerry.scheduler.match.open_ended import OpenEnded
from skerry.scheduler.match.planner import EFFORT_OF_PLACING, Planner, Search, single_of
from skerry.scheduler.match.refusal import Refusal
from skerry.scheduler.match.running import BATCH, Running
from skerry.scheduler.match.search import tally
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.match.timeline import Hold, Timeline
from skerry.scheduler.match.unreserved import Paused, Unreserved
from skerry.scheduler.model.allocation import Allocation

_VIEWS = 8  # of the present, each for the jobs that would end between the same two reservations
_CHOICE_OF_NODES = 16  # that the policy gets for a job which runs into a reservation
_EFFORT_OF_LASTING = 0.8  # of noting a job that has no time limit
_NOTHING = Hold(inf, inf, 0, None, {}, Allocation(()))
_Key = TypeVar("_Key")


class Reservation:
    """The resources that are kept for a waiting job, and for when."""

    __slots__ = ("_timeline", "end", "hold", "nodes", "start", "turn")

    def __init__(self, start: float, hold: Hold, timeline: Timeline, turn: int) -> None:
        self.start = start  # math.inf if it waits for a job that has no time limit
        self.end = hold.end
        self.nodes = hold.nodes  # none if it has no start, and earlier ones leave it nothing
        self.hold, self._timeline, self.turn = hold, timeline, turn

    @property
    def allocation(self) -> Allocation:
        """Its exact ids, which are dear to work out. It may trade them for others as good."""
        _finish(self._timeline.running.catch_up())
        return self._timeline.allocation_of(self.turn)

    def samples(self) -> Iterator[tuple[Allocation, int]]:
        """Yield allocations, each with a number, that add up to its size. That is cheap."""
        portion, tiers = self.hold.portion, self.hold.tiers
        if portion is None:
            yield self.allocation, 1
            return
        for topo, ranks in portion.chunk.context.cluster_index.ranks_of.items():
            for units, nodes in tiers.items():
                both = nodes & ranks
                if both and (grant := portion.place(units, FreeResources.unused(topo))):
                    sample = grant._replace(rank=both.bit_length() - 1)
                    yield Allocation((sample,)), both.bit_count()


class _Caches:
    """What follows from the running jobs, whatever the plan. No answer depends on what is here."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.views: dict[int, Unreserved] = {}  # by how many reservations are met

    def outdate(self, ranks: list[int]) -> None:
        self.planner.outdate(ranks)
        if self.views:
            nodes = to_mask(ranks)
            for view in self.views.values():
                view.stale |= nodes


class Calendar:
    """The running jobs' expected ends, and the reservations that follow from them."""

    def __init__(self, matcher: Matcher, state: State) -> None:
        self._matcher, self._state = matcher, state
        self._caches = _Caches(Planner(matcher, state))
        self._running = Running(state, self._caches.outdate)
        self._open_ended = OpenEnded(matcher, state)
        self._timeline: Timeline | None = None
        self._starts: list[float] = []  # of the reservations, in order
        # Those without an end, by turn: the nodes that `_open_ended` has yet to hear of.
        self._endless: dict[int, int] = {}
        self._search: tuple[int, Search] | None = None  # the job for which one has paused
        self._is_first_wide = False
        self._paused_end: float | None = None  # of the job for which `match` has paused
        self._is_by_counts = True  # No reservation's place depends on what else is free.
        # Whether the reservations are still those that would be made now. A start may end that.
        self.is_settled = True
        self.upkeep = 0.0  # the part of `effort` that outlasts the reservations

    @property
    def effort(self) -> float:
        """The work that reserving has taken so far, in about tens of microseconds."""
        return self._running.effort

    @property
    def has_paused(self) -> bool:
        """Whether `match` has, so that asking what reservations leave would be dear for now."""
        return self._paused_end is not None

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        """Note a running job, and when it is expected to end; math.inf is never."""
        timeline = self._valid_timeline()
        booked = timeline.booked_on(allocation) if timeline else []
        self._running.add(job, allocation, end)
        self._search = None
        if end == inf:
            self._open_ended.add(job, allocation)
        if timeline and timeline.holds:
            _finish(self._running.catch_up())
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
            twin._state, twin._caches = state, _Caches(self._caches.planner.copy(state))
            twin._running = self._running.copy(state, twin._caches.outdate)
        twin._open_ended = self._open_ended.copy(state)
        twin._timeline = self._timeline and self._timeline.copy(twin._running)
        twin._starts, twin._endless = self._starts.copy(), self._endless.copy()
        twin._search = twin._paused_end = None
        return twin

    def clear(self) -> None:
        if self._timeline:
            self._timeline, self._search, self._starts, self._endless = None, None, [], {}
            self._is_by_counts, self.is_settled, self._paused_end = True, True, None
            self._open_ended.clear()

    def match(
        self,
        request: Request,
        now: float,
        duration: float,
        among: int | None = None,
        budget: float = inf,
    ) -> Allocation | None:
        """Return where the job can start now without delaying a reservation. Books nothing.

        Given a budget it may raise `Paused`; and after None, `free_until` that end is cheap.
        """
        mix = self._state.mix
        allocation = self._matcher.match(request, self._state, among, mix)
        if allocation is None or not self._starts or not (timeline := self._valid_timeline()):
            return allocation
        end = now + (duration or inf)
        if end != inf and end <= self._starts[0]:
            return allocation
        view = self._view_until(timeline, end, budget)
        try:
            allocation = self._match_in(view, timeline, request, allocation, among)
            if allocation is None and budget != inf:
                view.refresh(timeline, view.stale)
        except Paused:
            self._paused_end = end
            raise
        if budget != inf:
            self._paused_end = None
        return allocation

    def free_until(self, end: float, among: int = -1) -> ReadOnlyState | None:
        """Return what `match` has on some nodes for a job that crosses a reservation.

        None if none holds.
        """
        if not self._starts or not (timeline := self._valid_timeline()):
            return None
        view = self._view_until(timeline, end)
        view.refresh(timeline, view.stale & among)
        return view.state

    def narrowing(
        self, reservations: Mapping[_Key, Reservation], end: float, among: int
    ) -> Iterator[tuple[_Key, ReadOnlyState]]:
        """Yield what stays free on some nodes until the end, as each reservation is added."""
        timeline, live = self._valid_timeline(), self._state
        if timeline is None:
            return
        state, pool = live.copy(), 1 << live.cluster_index.pool_rank
        roomy = live.index.nodes_in(live.index.grid.with_room) | pool  # No job fits on the others.
        holds = enumerate(timeline.holds)
        others = {turn: nodes for turn, hold in holds if (nodes := hold.nodes & roomy & among)}
        steps: dict[NodeTimeline, Steps] = {}
        so_far: dict[NodeTimeline, NodeTimeline] = {}  # where counts do, with no ids worked out
        for key, reservation in reservations.items():
            if not (nodes := others.pop(reservation.turn, 0)):
                continue
            # Where no other is still to come, it is as all leave it, which is mostly known.
            is_wide = len(timeline.holds) == 1 or nodes.bit_count() > BATCH
            later = reduce(or_, others.values(), 0) if is_wide else nodes
            if later.bit_count() < (nodes & ~later).bit_count():
                shown, state, nodes = state, (self.free_until(end) or live).copy(), nodes & later
                for rank in ascending(later):
                    state.index.put(rank, shown.index.free[rank])
            left: dict[NodeTimeline, FreeResources] = {}
            for rank in ascending(nodes):
                if (node := timeline.node(rank)) in left:
                    pass
                elif node.is_particular:
                    own = steps.get(node) or steps.setdefault(node, node.running.copy())
                    own.take(node.booking_of(reservation.turn), node.grants[reservation.turn])
                    left[node] = own.throughout(NOW, end)
                else:
                    before = so_far.get(node) or self._running.timelines[rank]
                    so_far[node] = before.booked(node.booking_of(reservation.turn))
                    left[node] = so_far[node].left_until(end)
                state.index.put(rank, left[node])
            yield key, state

    def backlog(self, request: Request) -> float:
        """Return about what effort `warm` would take."""
        changed, effort = self._running.behind
        compiled, planner = self._matcher.compile(request), self._caches.planner
        if isinstance(compiled, CompiledRequest) and planner.is_wide(compiled):
            return effort + planner.backlog(compiled, changed)
        return effort + self._open_ended.behind * _EFFORT_OF_LASTING

    def warm(self, request: Request, budget: float) -> None:
        """Go on where `match` has paused, or else prepare for the request to be reserved first."""
        if self._paused_end is not None and (timeline := self._valid_timeline()):
            with suppress(Paused):
                view = self._view_until(timeline, self._paused_end, budget)
                view.refresh(timeline, view.stale)
                self._paused_end = None
            return
        limit = self.effort + budget
        for _ in self._warming(self._matcher.compile(request)):
            if self.effort >= limit:
                break

    def reserve(
        self, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Book the earliest start that delays no earlier reservation, which may be now.

        None if the request does not fit what is in service: such a job blocks nobody.
        """
        reservation = self.reserve_within(inf, job, request, now, duration)
        return reservation if reservation and reservation.hold is not _NOTHING else None

    def reserve_within(
        self, budget: float, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Do as `reserve`, or return None once the effort is spent; the next call then goes on.

        A request that does not fit what is in service gets a reservation of nothing.
        """
        timeline, limit = self._current_timeline(), self.effort + tally.choices + budget
        if self._search is None or self._search[0] != job:
            self._search = job, self._searching(timeline, job, request, now, duration or inf)
        try:
            while self.effort + tally.choices < limit:
                next(self._search[1])
        except StopIteration as end:
            self._search = None
            return self._hold(end.value or _NOTHING, now)
        return None

    def _match_in(
        self,
        view: Unreserved,
        timeline: Timeline,
        request: Request,
        unhindered: Allocation,
        among: int | None,
    ) -> Allocation | None:
        """Match a job that runs into a reservation, given where it would go if there were none."""
        compiled, mix = self._matcher.compile(request), self._state.mix
        assert isinstance(compiled, CompiledRequest), "only a request that can fit gets this far"
        nodes = compiled.allowed & (-1 if among is None else among)
        single = single_of(compiled)
        if single is None or single.count.min != single.count.max:
            view.refresh(timeline, nodes | 1 << self._state.cluster_index.pool_rank)
            return self._matcher.match(request, view.state, among, mix)
        portion = self._caches.planner.portion_of(single.chunk)
        most = compiled.fewest_nodes + _CHOICE_OF_NODES
        # The nodes that the mix prefers may be far from the first in line.
        best = to_mask(grant.rank for grant in unhindered.grants)
        if mix.counts and best & timeline.held:
            other = self._matcher.match(request, self._state, nodes & ~timeline.held, mix)
            best |= to_mask(grant.rank for grant in other.grants) if other else 0
        view.refresh(timeline, best)
        while first := view.first_passing(timeline, portion, nodes & portion.hosts, most):
            allocation = self._matcher.match(request, view.state, first | best, mix)
            if allocation or first.bit_count() < most:
                return allocation
            most *= 4
        return None

    def _as_upkeep(self, steps: Iterator[None]) -> Iterator[None]:
        before = self.effort
        for _ in steps:
            self.upkeep += self.effort - before
            yield
            before = self.effort

    def _warming(self, compiled: CompiledRequest | Refusal) -> Iterator[None]:
        yield from self._running.catch_up()
        if isinstance(compiled, CompiledRequest) and self._caches.planner.is_wide(compiled):
            yield from self._caches.planner.warm(self._running, compiled)
        else:
            yield from self._warming_open_ended()

    def _warming_open_ended(self) -> Iterator[None]:
        for _ in self._open_ended.catch_up():
            self._running.effort += _EFFORT_OF_LASTING
            yield

    def _searching(
        self, timeline: Timeline, job: int, request: Request, now: float, duration: float
    ) -> Search:
        compiled, planner = self._matcher.compile(request), self._caches.planner
        open_ended, is_endless = self._open_ended, duration == inf
        if not isinstance(compiled, CompiledRequest):
            return None
        yield from self._as_upkeep(self._running.catch_up())
        if not timeline.holds:
            self._is_first_wide = planner.is_wide(compiled)
            yield from self._as_upkeep(planner.warm(self._running, compiled))
        single = single_of(compiled)
        if single and (hold := (yield from planner.by_units(timeline, compiled, now, duration))):
            return hold
        yield from self._as_upkeep(self._warming_open_ended())
        if not open_ended.in_service(request):
            return None
        yield from self._promising(timeline)
        if not single and open_ended.may_have_a_start(request, endless=is_endless):
            hold = yield from planner.by_matching(timeline, request, compiled, now, duration)
            if hold:
                return hold
        claim = open_ended.claim(job, request, compiled)
        self._running.effort += (4 + len(claim.grants)) * 2 * EFFORT_OF_PLACING
        return Hold.exactly(claim, inf, inf, self._state.cluster_index)

    def _promising(self, timeline: Timeline) -> Iterator[None]:
        while self._endless:
            turn, nodes = self._endless.popitem()
            ranks = list(islice(ascending(nodes), BATCH))
            self._open_ended.promise(timeline.outline(turn, ranks))
            if rest := nodes ^ to_mask(ranks):
                self._endless[turn] = rest
            yield

    def _hold(self, hold: Hold, now: float) -> Reservation:
        timeline = self._current_timeline()
        start = now if hold.since == NOW else hold.since
        turn = timeline.hold(hold)
        insort(self._starts, start)
        # `_open_ended` knows the claims that it has made itself.
        if hold.end == inf and (hold.portion or start != inf):
            self._endless[turn] = hold.nodes
        if start == inf or not (hold.portion and hold.portion.is_counted_everywhere):
            self._is_by_counts = False
        return Reservation(start, hold, timeline, turn)

    def _moves_any(self, timeline: Timeline, allocation: Allocation, end: float) -> bool:
        """Return whether a job that has started in a gap might give a reservation another place.

        As a rule it takes only what they have passed over. But they prefer the nodes on which
        something ends just as they start.
        """
        if not self._is_by_counts or timeline.pinned or end in self._starts:
            return True
        first = timeline.holds[0].since
        if end < first or not self._is_first_wide:
            return False
        nodes = (self._running.timelines[grant.rank] for grant in allocation.grants)
        return any(node.changes_at(first, NOW) for node in nodes)

    def _view_until(self, timeline: Timeline, end: float, budget: float = inf) -> Unreserved:
        _finish(self._running.catch_up())
        met, views = -1, self._caches.views
        # Only a reservation's start takes anything away, so look no further than the last one.
        if end != inf:
            met = bisect_left(self._starts, end)
            end = nextafter(self._starts[met - 1], inf) if met else nextafter(NOW, inf)
        view = views.pop(met) if met in views else None
        if view is None or view.state.outages is not self._state.outages:
            view = Unreserved(self._state)
        views[met] = view
        if len(views) > _VIEWS:  # The one that was used longest ago goes.
            del views[next(iter(views))]
        view.follow(timeline, end, budget)
        return view

    def _valid_timeline(self) -> Timeline | None:
        timeline = self._timeline
        return timeline if timeline and timeline.outages is self._state.outages else None

    def _current_timeline(self) -> Timeline:
        if timeline := self._valid_timeline():
            return timeline
        self.clear()
        self._timeline = Timeline(self._running)
        return self._timeline


def _finish(steps: Iterable[None]) -> None:
    for _ in steps:
        pass
