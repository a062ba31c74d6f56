"""Matching over time, on exact resources: the backfill that a queue policy is built from.

    calendar.add(job, allocation, end)     with every state.take
    calendar.remove(job)                   with every state.release

    calendar.clear()                       to start a pass; then, for each job in order:
    calendar.match(request, now, duration) or calendar.reserve(job, request, now, duration)

A duration of 0 or `math.inf` is no limit. The `ReservationTable` is disposable: `clear`, `remove`,
`set_end` and any change in what is out of service drop it. Until then it holds, so jobs that arrive
later can be matched against it. A reservation that waits for a job without a limit has no start,
and is a *claim*.

Every exit drops the table, so three things outlast it, and are mended only on the nodes that
change: each node's timeline (`Running`), when the nodes are ready for the first wide job
(`Readiness`), and what is left to jobs that start now (`Unreserved`). No answer depends on how
fresh they are.

Work that grows with the cluster is counted as `effort`, and given a budget it is done in steps.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import reduce
from math import inf, nextafter
from operator import or_
from typing import TypeVar

from skerry.jobspec.idset import to_mask
from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.node_timeline import NOW, NodeTimeline
from skerry.scheduler.match.open_ended import OpenEnded
from skerry.scheduler.match.reservation_table import Reservation, ReservationTable
from skerry.scheduler.match.reserver import Reserver, Search, single_of
from skerry.scheduler.match.running import BATCH, Running
from skerry.scheduler.match.search import tally
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.match.unreserved import Paused, Unreserved
from skerry.scheduler.model.allocation import Allocation, Grant

_VIEWS = 8  # of the present, each for the jobs that would end between the same two reservations
_CHOICE_OF_NODES = 16  # that the policy gets for a job which runs into a reservation
_NOTHING = Reservation(inf, inf, inf, 0, exactly=Allocation(()))
_Key = TypeVar("_Key")


class Calendar:
    """The running jobs' expected ends, and the reservations that follow from them."""

    def __init__(self, matcher: Matcher, state: State) -> None:
        self._matcher, self._state = matcher, state
        # These three outlast a table. A copy of the calendar over the same state shares them.
        self._running = Running(state)
        self._reserver = Reserver(matcher, self._running)
        self._views: dict[int, Unreserved] = {}  # by how many reservations are met
        self._open_ended = OpenEnded(matcher, state)
        self._table: ReservationTable | None = None
        self._search: tuple[int, Search] | None = None  # the job for which one has paused
        self._paused_end: float | None = None  # of the job for which `match` has paused

    @property
    def effort(self) -> float:
        """The work that reserving has taken so far, in about tens of microseconds."""
        return self._running.effort + self._open_ended.effort + self.upkeep

    @property
    def upkeep(self) -> float:
        """The part of `effort` that outlasts the table."""
        return self._running.upkeep + self._open_ended.upkeep

    @property
    def is_settled(self) -> bool:
        """Whether the reservations are still those that would be made now. A start may end that."""
        return not self._table or self._table.is_settled

    @property
    def has_paused(self) -> bool:
        """Whether `match` has, so that asking what reservations leave would be dear for now."""
        return self._paused_end is not None

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        """Note a running job, and when it is expected to end; math.inf is never."""
        self._running.add(job, allocation, end)
        self._search = None
        if end == inf:
            self._open_ended.add(job, allocation)
        if table := self._valid_table():
            table.note_start(allocation, end)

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
            twin._state, twin._running, twin._views = state, self._running.copy(state), {}
            twin._reserver = self._reserver.copy(twin._running)
        twin._open_ended = self._open_ended.copy(state)
        twin._table = self._table and self._table.copy(twin._running)
        twin._search = twin._paused_end = None
        return twin

    def clear(self) -> None:
        if self._table:
            self._table = self._search = self._paused_end = None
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
        if allocation is None or not (table := self._valid_table()) or not table.starts:
            return allocation
        end = now + (duration or inf)
        if end != inf and end <= table.starts[0]:
            return allocation
        view = self._view_until(table, end, budget)
        try:
            allocation = self._match_in(view, table, request, allocation, among)
            if allocation is None and budget != inf:
                view.refresh(table, view.stale)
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
        if not (table := self._valid_table()) or not table.starts:
            return None
        view = self._view_until(table, end)
        view.refresh(table, view.stale & among)
        return view.state

    def narrowing(
        self, reservations: Mapping[_Key, Reservation], end: float, among: int
    ) -> Iterator[tuple[_Key, ReadOnlyState]]:
        """Yield what stays free on some nodes until the end, as each reservation is added."""
        table, live = self._valid_table(), self._state
        if table is None:
            return
        state, pool = live.copy(), 1 << live.cluster_index.pool_rank
        roomy = live.index.nodes_in(live.index.grid.with_room) | pool  # No job fits on the others.
        turns = {each: turn for turn, each in enumerate(table.reservations)}
        others = {each: nodes for each in turns if (nodes := each.nodes & roomy & among)}
        so_far: dict[NodeTimeline, NodeTimeline] = {}  # each node, with only those added
        for key, reservation in reservations.items():
            if not (nodes := others.pop(reservation, 0)):
                continue
            # Where no other is still to come, it is as all leave it, which is mostly known.
            is_wide = len(turns) == 1 or nodes.bit_count() > BATCH
            later = reduce(or_, others.values(), 0) if is_wide else nodes
            if later.bit_count() < (nodes & ~later).bit_count():
                shown, state, nodes = state, (self.free_until(end) or live).copy(), nodes & later
                for rank in ascending(later):
                    state.index.put(rank, shown.index.free[rank])
            left: dict[NodeTimeline, FreeResources] = {}
            for rank in ascending(nodes):
                if (node := table.node(rank)) not in left:
                    before = so_far.get(node) or self._running.timelines[rank]
                    so_far[node] = before.booked(node.booking_of(turns[reservation]))
                    left[node] = so_far[node].left_until(end)
                state.index.put(rank, left[node])
            yield key, state

    def grants_of(self, reservation: Reservation) -> Iterator[Grant]:
        """Yield its exact ids, which are dear to work out. It may trade them for others as good."""
        assert self._table, "the reservation has been dropped"
        return self._table.grants_of(reservation)

    def allocation_of(self, reservation: Reservation) -> Allocation:
        return reservation.exactly or Allocation(tuple(self.grants_of(reservation)))

    def effort_for_first(self, request: Request) -> float:
        """Return about what effort the request would take as the first to be reserved."""
        return self._reserver.effort_for_first(request, self._open_ended)

    def horizon(
        self, waiting: Iterable[tuple[Request, float]], now: float, end: float, budget: float
    ) -> float:
        """Return a time after `end` before which no such request and duration can get a start.

        If there is none, or the budget does not suffice to find it, return NOW.
        """
        if not (table := self._valid_table()) or not table.starts:
            return NOW
        reserver, horizon, limit = self._reserver, inf, self._running.effort + budget
        for request, duration in waiting:
            search = reserver.not_before(table, request, now, duration or inf, end)
            try:
                while self._running.effort < limit:
                    next(search)
                return NOW
            except StopIteration as stop:
                if (horizon := min(horizon, stop.value)) == NOW:
                    break
        return horizon

    def resume(self, budget: float) -> None:
        """Go on where `match` has paused."""
        end, self._paused_end = self._paused_end, None
        if end is not None and (table := self._valid_table()):
            view = self._view_until(table, end, budget)
            try:
                view.refresh(table, view.stale)
            except Paused:
                self._paused_end = end

    def reserve(
        self, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Book the earliest start that delays no earlier reservation, which may be now.

        None if the request does not fit what is in service: such a job blocks nobody.
        """
        reservation = self.reserve_within(inf, job, request, now, duration)
        return None if reservation is _NOTHING else reservation

    def reserve_within(
        self, budget: float, job: int, request: Request, now: float, duration: float
    ) -> Reservation | None:
        """Do as `reserve`, or return None once the effort is spent; the next call then goes on.

        A request that does not fit what is in service gets a reservation of nothing.
        """
        table, limit = self._current_table(), self.effort + tally.choices + budget
        if self._search is None or self._search[0] != job:
            span = duration or inf
            search = self._reserver.search(table, self._open_ended, job, request, now, span)
            self._search = job, search
        try:
            while self.effort + tally.choices < limit:
                next(self._search[1])
        except StopIteration as end:
            self._search = None
            reservation: Reservation = end.value or _NOTHING
            table.add(reservation)
            return reservation
        return None

    def _match_in(
        self,
        view: Unreserved,
        table: ReservationTable,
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
            view.refresh(table, nodes | 1 << self._state.cluster_index.pool_rank)
            return self._matcher.match(request, view.state, among, mix)
        portion = self._reserver.portion_of(single.chunk)
        most = compiled.fewest_nodes + _CHOICE_OF_NODES
        # The nodes that the mix prefers may be far from the first in line.
        best = to_mask(grant.rank for grant in unhindered.grants)
        if mix.counts and best & table.nodes:
            other = self._matcher.match(request, self._state, nodes & ~table.nodes, mix)
            best |= to_mask(grant.rank for grant in other.grants) if other else 0
        view.refresh(table, best)
        while first := view.first_passing(table, portion, nodes & portion.hosts, most):
            allocation = self._matcher.match(request, view.state, first | best, mix)
            if allocation or first.bit_count() < most:
                return allocation
            most *= 4
        return None

    def _view_until(self, table: ReservationTable, end: float, budget: float = inf) -> Unreserved:
        """Return the view for a job that would end then. The table must have a reservation."""
        met, views = -1, self._views
        # Only a reservation's start takes anything away, so look no further than the last one.
        if end != inf:
            met = bisect_left(table.starts, end)
            end = nextafter(table.starts[met - 1], inf) if met else nextafter(NOW, inf)
        view = views.pop(met) if met in views else None
        if view is None or view.state.outages is not self._state.outages:
            self._running.followers.add(view := Unreserved(self._state))
        views[met] = view
        if len(views) > _VIEWS:  # The one that was used longest ago goes.
            del views[next(iter(views))]
        view.follow(table, end, budget)
        return view

    def _valid_table(self) -> ReservationTable | None:
        table = self._table
        return table if table and table.outages is self._state.outages else None

    def _current_table(self) -> ReservationTable:
        if table := self._valid_table():
            return table
        self.clear()
        self._table = ReservationTable(self._running)
        return self._table
