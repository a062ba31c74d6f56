"""The running jobs of each node, by their ends. It outlasts the reservations that follow from it.

Starts and exits are applied only when a reservation needs them, so a job that comes and goes in
between costs nothing.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from copy import copy
from math import inf
from typing import Protocol
from weakref import WeakSet

from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.node_timeline import Held, NodeTimeline
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.model.allocation import Allocation

BATCH = 256  # of nodes or grants, after which long work may pause
_SHARED_TIMELINES = 1024
_EFFORT_OF_GRANT, _EFFORT_OF_NODE = 0.25, 0.5


class Follower(Protocol):
    def outdate(self, ranks: list[int]) -> None:
        """Note that those nodes' timelines are no longer the same."""


class Running:
    """The timeline of each node without reservations."""

    def __init__(self, state: ReadOnlyState) -> None:
        self.state, self.followers = state, WeakSet[Follower]()
        self.jobs: dict[int, tuple[float, Allocation]] = {}
        # Work on these timelines, in about tens of microseconds: for one table, and for all.
        self.effort = self.upkeep = 0.0
        # These two hold once `catch_up` has ended.
        self.timelines: dict[int, NodeTimeline] = {}  # by rank, with no booking
        self.first_ends: list[tuple[float, int]] = []  # of the nodes that have one, with the rank
        self._held: list[tuple[Held, ...]] = [()] * len(state.index.free)
        self._arrivals: dict[int, None] = {}
        self._departures: list[tuple[int, Allocation]] = []
        self._grants = 0  # of those two
        self._changed = set(range(len(self._held)))
        self._outages = state.outages
        self._shared: dict[tuple[FreeResources, float], NodeTimeline] = {}

    def copy(self, state: ReadOnlyState) -> "Running":
        twin = copy(self)
        twin.state, twin.followers, twin.jobs = state, WeakSet(), self.jobs.copy()
        twin.first_ends, twin.timelines = self.first_ends.copy(), self.timelines.copy()
        twin._held, twin._changed, twin._shared = self._held.copy(), self._changed.copy(), {}
        twin._arrivals, twin._departures = self._arrivals.copy(), self._departures.copy()
        return twin

    @property
    def behind(self) -> tuple[int, float]:
        """At most how many nodes `catch_up` will change, and about what effort that is."""
        nodes = min(len(self._changed) + self._grants, len(self._held))
        return nodes, self._grants * _EFFORT_OF_GRANT + nodes * _EFFORT_OF_NODE

    def add(self, job: int, allocation: Allocation, end: float) -> None:
        self.jobs[job] = end, allocation
        self._arrivals[job] = None
        self._grants += len(allocation.grants)

    def remove(self, job: int) -> tuple[float, Allocation]:
        _, allocation = entry = self.jobs.pop(job)
        if job in self._arrivals:
            del self._arrivals[job]
            self._grants -= len(allocation.grants)
        else:
            self._departures.append((job, allocation))
            self._grants += len(allocation.grants)
        return entry

    def catch_up(self) -> Iterator[None]:
        """Apply the starts, exits and outages so far. Anything may happen in a pause."""
        while True:
            outages, before = self.state.outages, self._outages
            if outages is not before:
                self._changed.update(outages.devices, outages.memory, before.devices, before.memory)
                self._outages = outages
            if self._departures:
                self._apply_departures()
            elif self._arrivals:
                self._apply_arrivals()
            elif self._changed:
                self._make_timelines()
            else:
                return
            yield

    def _apply_departures(self) -> None:
        held, bookings, enough = self._held, self.state.cluster_index.bookings, self._grants - BATCH
        while self._departures and self._grants > enough:
            job, allocation = self._departures.pop()
            for grant in bookings(allocation):
                held[grant.rank] = tuple([each for each in held[grant.rank] if each[1] != job])
                self._changed.add(grant.rank)
            self._grants -= len(allocation.grants)
        self.upkeep += (enough + BATCH - self._grants) * _EFFORT_OF_GRANT

    def _apply_arrivals(self) -> None:
        held, bookings, enough = self._held, self.state.cluster_index.bookings, self._grants - BATCH
        while self._arrivals and self._grants > enough:
            job, _ = self._arrivals.popitem()
            end, allocation = self.jobs[job]
            for grant in bookings(allocation):
                held[grant[0]] += ((end, job, grant),)
                self._changed.add(grant[0])
            self._grants -= len(allocation.grants)
        self.upkeep += (enough + BATCH - self._grants) * _EFFORT_OF_GRANT

    def _make_timelines(self) -> None:
        ranks = [self._changed.pop() for _ in range(min(len(self._changed), BATCH))]
        avails, timelines, first_ends = self.state.index.free, self.timelines, self.first_ends
        pool_rank = self.state.cluster_index.pool_rank
        for rank in ranks:
            before, held = timelines.get(rank), sorted(self._held[rank])
            timelines[rank] = self._timeline(avails[rank], held)
            was = before.held[0][0] if before and before.held else inf
            if was != (first := held[0][0] if held else inf) and rank != pool_rank:
                if was != inf:
                    del first_ends[bisect_left(first_ends, (was, rank))]
                if first != inf:
                    insort(first_ends, (first, rank))
        self.upkeep += len(ranks) * _EFFORT_OF_NODE
        for follower in self.followers:
            follower.outdate(ranks)

    def _timeline(self, avail: FreeResources, held: list[Held]) -> NodeTimeline:
        if len(held) > 1:
            return NodeTimeline(avail, held)
        key = avail, held[0][0] if held else 0.0  # What is free tells what a lone job holds.
        if (timeline := self._shared.get(key)) is None:
            if len(self._shared) == _SHARED_TIMELINES:
                self._shared.clear()
            timeline = self._shared[key] = NodeTimeline(avail, held)
        return timeline
