"""Finds the earliest start of a request, and its place, in steps between which it can pause.

A request of one chunk is found by counting units. Any other is matched at one moment after
another, from the first at which each of its chunks would fit alone.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from functools import lru_cache
from math import inf, nextafter

from skerry.jobspec.idset import to_mask
from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import lowest
from skerry.scheduler.match.chunk import Chunk, Single
from skerry.scheduler.match.compiled import CompiledGroup, CompiledRequest
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.node_timeline import NOW, NodeTimeline, Portion
from skerry.scheduler.match.open_ended import OpenEnded, repack_reservation, swapped
from skerry.scheduler.match.readiness import Readiness
from skerry.scheduler.match.reservation_table import Reservation, ReservationTable
from skerry.scheduler.match.running import Running
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation, Grant

Search = Generator[None, None, Reservation | None]
_EFFORT_OF_PLACING = 3  # on one node
_EFFORT_OF_MATCHING = 12  # the same, for all the matches that one reservation takes
_EFFORT_OF_BOUNDING = 0.6  # one job's start by a precedent
_PORTIONS = 2048
_EXACT_TRIES = 48  # of a request with several chunks, each of which may take milliseconds
# A job is wide if it takes this many nodes and this part of all. Looking at every node once then
# costs about as much as placing it a few times.
_WIDE_NODES, _WIDE_PART = 4, 256


class Reserver:
    """The searches for a reservation. Its caches change no answer."""

    def __init__(self, matcher: Matcher, running: Running) -> None:
        self._matcher, self._running, self._live = matcher, running, running.state
        self.portion_of = lru_cache(_PORTIONS)(Portion)
        self._readiness: Readiness | None = None  # for the wide job that was last first in line
        self._outages = self._live.outages

    def copy(self, running: Running) -> "Reserver":
        twin = Reserver(self._matcher, running)
        twin.portion_of = self.portion_of
        return twin

    def effort_for_first(self, request: Request, open_ended: OpenEnded) -> float:
        """Return about what effort the request would take as the first to be reserved."""
        compiled, (changed, effort) = self._matcher.compile(request), self._running.behind
        if not isinstance(compiled, CompiledRequest):
            return 0
        by_matching = compiled.fewest_nodes * _EFFORT_OF_MATCHING
        if not self._is_wide(compiled) or not (single := single_of(compiled)):
            return effort + open_ended.behind + by_matching
        portion, readiness = self.portion_of(single.chunk), self._kept_for(single)
        stale = len(readiness.stale) + changed if readiness else inf
        effort += min(stale, portion.hosts.bit_count()) * Readiness.effort_on_node(portion)
        # Where counts do not tell, a claim is found by matching.
        return effort + (0 if portion.is_counted_everywhere else by_matching)

    def search(
        self,
        table: ReservationTable,
        open_ended: OpenEnded,
        job: int,
        request: Request,
        now: float,
        duration: float,
    ) -> Search:
        """Search for the next reservation. There is none if too little is in service."""
        compiled = self._matcher.compile(request)
        yield from self._running.catch_up()
        if not isinstance(compiled, CompiledRequest):
            return None
        single = single_of(compiled)
        if single and (found := (yield from self._by_units(table, compiled, now, duration))):
            return found
        yield from open_ended.catch_up()
        if not open_ended.in_service(request, compiled):
            return None
        yield
        for allocation in table.take_endless():
            open_ended.promise(allocation)
            yield
        may_have_a_start = not single and open_ended.may_have_a_start(request, duration)
        if may_have_a_start and (
            found := (yield from self._by_matching(table, request, compiled, now, duration))
        ):
            return found
        claim = yield from open_ended.claim(job, request, compiled)
        return Reservation.of_allocation(claim, inf, now, inf, self._live.cluster_index)

    def not_before(
        self, table: ReservationTable, request: Request, now: float, duration: float, end: float
    ) -> Generator[None, None, float]:
        """Return a time before which the request cannot start, whatever more is reserved.

        Any that is after `end` will do.
        """
        compiled = self._matcher.compile(request)
        self._running.effort += _EFFORT_OF_BOUNDING
        for chunk, count in compiled.demands if isinstance(compiled, CompiledRequest) else ():
            portion = self.portion_of(chunk)
            for each in table.precedents.of(portion, duration):
                if each.start > end and each.delays(portion, count):
                    return each.start
            openings = yield from table.openings(portion, now, duration)
            start = yield from openings.first(count, count, until=end)
            if start is None or start > end:
                return inf if start is None else start
        return NOW

    def _by_units(
        self, table: ReservationTable, compiled: CompiledRequest, now: float, duration: float
    ) -> Search:
        """Search for a request of one chunk. A wide one that has no start may get a claim."""
        single, running, is_wide = single_of(compiled), self._running, self._is_wide(compiled)
        assert single, "only equal units can be counted"
        portion, count = self.portion_of(single.chunk), single.count
        if is_wide and not table.reservations:
            kept = self._kept_for(single)
            readiness = kept or Readiness(running, portion, count, has_starts=True)
            self._readiness, self._outages = readiness, self._live.outages
            yield from readiness.refresh(table.node)
            found, table.is_first_wide = readiness.choose(), True
        else:
            openings = yield from table.openings(portion, now, duration)
            found = yield from openings.earliest(count)
            if not found and is_wide and portion.is_counted_everywhere:
                readiness = Readiness(running, portion, count, has_starts=False)
                yield from readiness.refresh(table.node)
                found = readiness.choose()
        if found is None:
            return None
        since, tiers = found
        since = since if since == NOW else max(since, nextafter(now, inf))
        end = _end(since, now, duration)
        return Reservation(max(since, now), since, end, sum(tiers.values()), portion, tiers)

    def _by_matching(
        self,
        table: ReservationTable,
        request: Request,
        compiled: CompiledRequest,
        now: float,
        duration: float,
    ) -> Search:
        """Search for any request."""
        counts: Counter[Chunk] = Counter()
        for chunk, count in compiled.demands:  # The members of a group may share their nodes.
            counts[chunk] += max(count - counts[chunk], 0) if chunk.one_per_node else count
        floor, portions = NOW, []
        for chunk, count in counts.most_common():
            portions.append(portion := self.portion_of(chunk))
            openings = yield from table.openings(portion, now, duration)
            if (alone := (yield from openings.first(count, count, floor))) is None:
                return None
            floor = alone
        weakest = Portion.weakest(portions, compiled.allowed, is_any=_takes_regions(compiled))
        view, pool_rank = self._live.copy(), self._live.cluster_index.pool_rank
        moments = [time for time, *_ in table.node(pool_rank).counts]
        openings = yield from table.openings(weakest, now, duration)
        for since in _thinned(openings.starts(0, 0, floor, moments=moments)):
            if since is not None:
                end, ranks = _end(since, now, duration), openings.changed & openings.units.keys()
                openings.changed.clear()
                yield from _show(view, table, [*ranks, pool_rank], since, end)
                table.running.effort += (1 + compiled.fewest_nodes) * _EFFORT_OF_PLACING
                if allocation := self._matcher.match(
                    request, view, nodes := to_mask(openings.units)
                ):
                    if since != NOW:
                        yield
                        allocation = self._sparing(request, compiled, allocation, view, nodes)
                    return Reservation.of_allocation(
                        allocation, since, now, end, view.cluster_index
                    )
            yield
        return None

    def _is_wide(self, compiled: CompiledRequest) -> bool:
        """Return whether the request takes much of the cluster."""
        least = max(_WIDE_NODES, len(self._live.cluster.nodes) // _WIDE_PART)
        return compiled.fewest_nodes >= least

    def _kept_for(self, single: Single) -> Readiness | None:
        kept = self._readiness if self._outages is self._live.outages else None
        is_same = kept and (kept.portion.chunk, kept.count) == (single.chunk, single.count)
        return kept if is_same else None

    def _sparing(
        self,
        request: Request,
        compiled: CompiledRequest,
        allocation: Allocation,
        view: State,
        nodes: int,
    ) -> Allocation:
        """Move a reservation onto what is busy, so that what is free stays open to longer jobs."""
        live = self._live.index
        if self._matcher.policy == "pack" and (idle := nodes & live.nodes_in(live.grid.idle)):
            busy = nodes ^ idle
            fewer = busy | lowest(idle, max(compiled.fewest_nodes - busy.bit_count(), 0))
            allocation = self._matcher.match(request, view, fewer) or allocation

        def busy_first(grant: Grant, cores: int, gpus: int) -> tuple[int, int]:
            free = live.free[grant.rank]
            return swapped(grant.cores, cores, ~free.cores), swapped(grant.gpus, gpus, ~free.gpus)

        return repack_reservation(self._matcher, request, allocation, view, busy_first)


def single_of(compiled: CompiledRequest) -> Single | None:
    """Return the solver of a request whose units are all alike, and take something."""
    if isinstance(compiled, CompiledGroup) or not isinstance(solver := compiled.solver, Single):
        return None
    return solver if solver.chunk.unit.cores and not solver.chunk.unit.ranges else None


def _takes_regions(compiled: CompiledRequest) -> bool:
    """Return whether the request takes whole racks or the like, with nodes that it cannot use."""
    needs = (need for top in compiled.needs for need in top.walk())
    return any(need.exclusive and need.wide and need.type != "node" for need in needs)


def _show(
    view: State, table: ReservationTable, ranks: list[int], since: float, end: float
) -> Iterator[None]:
    """Set those nodes of the view to what stays free from one time until the other."""
    known: dict[NodeTimeline, FreeResources] = {}
    for rank in ranks:
        if (node := table.node(rank)) not in known:
            known[node] = node.exact.throughout(since, end)
            table.running.effort += 1 + len(node.bookings)
            yield
        if known[node] is not view.index.free[rank]:
            view.index.put(rank, known[node])


def _end(since: float, now: float, duration: float) -> float:
    start = max(since, now)
    return max(start + duration, nextafter(start, inf))


def _thinned(starts: Iterator[float | None]) -> Iterator[float | None]:
    """Yield the first few, then ever fewer, and always the last. None is a pause."""
    number, due, skipped = 0, 0, None
    for start in starts:
        if start is None:
            yield None
            continue
        skipped = start if number < due else None
        if skipped is None:
            due = number + 1 if number < _EXACT_TRIES else number + number // 4
            yield start
        number += 1
    yield skipped
