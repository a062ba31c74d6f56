"""The running jobs of each node, by their ends. It outlasts the reservations that follow from it.

Starts and exits are applied only when a reservation needs them, so a job that comes and goes in
between costs nothing.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from copy import copy
from math import inf

from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.node_timeline import Held, NodeTimeline
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.model.allocation import Allocation

_SHARED_TIMELINES = 1024


class Running:
    """`on_change` is told the ranks whose timelines are no longer the same."""

    def __init__(self, state: ReadOnlyState, on_change: Callable[[set[int]], None]) -> None:
        self.state, self.on_change = state, on_change
        self.jobs: dict[int, tuple[float, Allocation]] = {}
        # For each node on which some job ends, the first such time and the rank; in order.
        self.first_ends: list[tuple[float, int]] = []
        self.timelines: list[NodeTimeline | None] = [None] * len(state.index.free)  # made so far
        self._held: list[tuple[Held, ...]] = [()] * len(state.index.free)
        self._arrivals: dict[int, None] = {}
        self._departures: list[tuple[int, Allocation]] = []
        self._outages = state.outages
        self.effort = 0.0  # of all who have worked on these timelines
        self._shared: dict[tuple[FreeResources, float], NodeTimeline] = {}

    def copy(self, state: ReadOnlyState, on_change: Callable[[set[int]], None]) -> "Running":
        twin = copy(self)
        twin.state, twin.on_change, twin.jobs = state, on_change, self.jobs.copy()
        twin.first_ends, twin.timelines = self.first_ends.copy(), self.timelines.copy()
        twin._held, twin._shared = self._held.copy(), {}
        twin._arrivals, twin._departures = self._arrivals.copy(), self._departures.copy()
        return twin

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        self.jobs[job] = end, allocation
        self._arrivals[job] = None

    def remove(self, job: int) -> tuple[float, Allocation]:
        entry = self.jobs.pop(job)
        if job in self._arrivals:
            del self._arrivals[job]
        else:
            self._departures.append((job, entry[1]))
        return entry

    def timeline_of(self, rank: int) -> NodeTimeline:
        """Return the node without any booking. `catch_up` must have been called."""
        timeline = self.timelines[rank]
        if timeline is None:
            avail, held = self.state.index.free[rank], self._held[rank]
            if len(held) > 1:
                timeline = NodeTimeline(avail, held)
            # What is free tells what a lone job holds.
            elif not (timeline := self._shared.get(key := (avail, held[0][0] if held else 0.0))):
                if len(self._shared) == _SHARED_TIMELINES:
                    self._shared.clear()
                timeline = self._shared[key] = NodeTimeline(avail, held)
            self.timelines[rank] = timeline
        return timeline

    def catch_up(self) -> None:
        """Apply the starts, exits and outages since the last call."""
        outages, before = self.state.outages, self._outages
        if not (self._arrivals or self._departures or outages is not before):
            return
        changed: dict[int, list[Held]] = {}
        bookings, held = self.state.cluster_index.bookings, self._held
        gone = {job for job, _ in self._departures}
        for _, allocation in self._departures:
            for grant in bookings(allocation):
                if grant.rank not in changed:
                    changed[grant.rank] = [each for each in held[grant.rank] if each[1] not in gone]
        for job in self._arrivals:
            end, allocation = self.jobs[job]
            for grant in bookings(allocation):
                if (rank := grant[0]) in changed:
                    changed[rank].append((end, job, grant))
                else:
                    changed[rank] = [*held[rank], (end, job, grant)]
        for rank, jobs in changed.items():
            jobs.sort()
            self._set(rank, tuple(jobs))
        ranks = set(changed)
        if outages is not before:
            for rank in {*outages.devices, *outages.memory, *before.devices, *before.memory}:
                self.timelines[rank] = None
                ranks.add(rank)
        self._arrivals.clear()
        self._departures.clear()
        self._outages = outages
        self.on_change(ranks)

    def _set(self, rank: int, held: tuple[Held, ...]) -> None:
        before = self._held[rank]
        was, first = before[0][0] if before else inf, held[0][0] if held else inf
        if was != first:
            if was != inf:
                del self.first_ends[bisect_left(self.first_ends, (was, rank))]
            if first != inf:
                insort(self.first_ends, (first, rank))
        self._held[rank], self.timelines[rank] = held, None
