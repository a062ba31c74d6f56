"""The matcher: where a request fits now, whether it ever could, and why not."""

from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import Literal

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Request
from skerry.scheduler.match.census import Censuses
from skerry.scheduler.match.chunk import Chunk, MatchContext, Single
from skerry.scheduler.match.compiled import CompiledGroup, CompiledRequest
from skerry.scheduler.match.index import ClusterIndex, Index
from skerry.scheduler.match.mix import Mix
from skerry.scheduler.match.policy import BY_NAME
from skerry.scheduler.match.refusal import Refusal, explain
from skerry.scheduler.match.request import MatchOptions, UnknownType, normalize, rounded_up
from skerry.scheduler.match.search import GaveUp, tally
from skerry.scheduler.match.state import Outages, ReadOnlyState, State
from skerry.scheduler.match.survey import Survey
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster

POLICIES = tuple(BY_NAME)
_COMPILED_REQUESTS = 2_048
_CONSTRAINTS = 256
_COMPILING, _PLACING, _CHOOSING = 150, 30, 10  # microseconds, roughly
_COARSE_BITS = 3, 9  # Amounts go up by a quarter at most, and failing that by 0.4%.


class PolicyError(SkerryError, ValueError):
    """No match policy has that name."""


class Matcher:
    """Matches requests on one cluster. It holds only caches, and changes no state."""

    def __init__(
        self, cluster: Cluster, policy: str = "pack", *, mig_as_gpu: bool = False, mps: bool = False
    ) -> None:
        if policy not in BY_NAME:
            raise PolicyError(f"unknown match policy {policy!r}: expected {', '.join(POLICIES)}")
        self.cluster = cluster
        self.policy = policy
        self.mig_as_gpu = mig_as_gpu
        self.mps = mps
        self._cluster_index = ClusterIndex.of(cluster)
        self._context = MatchContext(self._cluster_index, BY_NAME[policy])
        self._censuses = Censuses(self._cluster_index)
        # With no job: what is in service, and the same with every node's parts back.
        self._emptied: tuple[State, State] | None = None
        self.compile = lru_cache(_COMPILED_REQUESTS)(self._compile)
        self.allowed = lru_cache(_CONSTRAINTS)(self._nodes_matching)
        self._ever = lru_cache(_COMPILED_REQUESTS)(self._can_ever_fit)
        self._effort = self._remembered = 0
        # The choices that one match may replay, and the placements that it may work out, before it
        # raises `Interrupted`.
        self.patience = self.most_placements = inf

    @property
    def effort(self) -> int:
        """The work done so far, in about microseconds. It is less where memos have helped."""
        return self._effort + self._context.placed * _PLACING + tally.choices * _CHOOSING

    def match(
        self,
        request: Request,
        state: ReadOnlyState,
        among: int | None = None,
        mix: Mix | None = None,
    ) -> Allocation | None:
        """Return where the request fits now, or None. `among` masks the ranks to consider.

        For a job that is to start, `mix` is that of the live state. It decides where, not whether.
        """
        compiled = self.compile(request)
        if isinstance(compiled, Refusal):
            return None
        context, outer = self._context, tally.limit
        if self.patience != inf:
            tally.limit = tally.choices + self.patience
            context.limit = context.placed + self.most_placements
        try:
            allocation = compiled.match(state.index, among, mix)
        finally:
            tally.limit, context.limit = outer, inf
        if allocation is None:  # Only a failure looks at many more nodes than it would take.
            before, self._remembered = self._remembered, self._context.place.cache_info().hits
            self._effort += min(self._remembered - before, len(self.cluster.nodes))
        return allocation

    def can_ever_fit(self, request: Request) -> bool:
        """Return whether the request fits the empty cluster, with everything in service."""
        return self._ever(request)

    def fits(self, request: Request, state: ReadOnlyState) -> bool:
        """Return whether the request fits now. It is quicker than `match` for ranges."""
        return self._least(request, state.index) is not None

    def least(self, request: Request, state: ReadOnlyState | None = None) -> Allocation | None:
        """Return the smallest allocation for the request, by default on the empty cluster."""
        return self._least(request, state.index if state else self._cluster_index.unused)

    def has_room(self, request: Request, state: ReadOnlyState, among: int = -1) -> bool:
        """Answer as `fits` does, for a reader: by a census, so at one cost for any size of job.

        `among` may narrow the nodes to what `with_room` gave for a state that has no less free.
        """
        compiled = self.compile(request)
        if isinstance(compiled, Refusal) or not isinstance(compiled.least, Single):
            return self.fits(request, state)
        chunk, count = compiled.least.chunk, compiled.least.count.min
        if not chunk.buckets & state.index.filled:
            return False
        return self._survey(chunk, state.index, among).room(count) >= count

    def with_room(self, request: Request, state: ReadOnlyState) -> int:
        """Return the nodes that could take a part of the request; -1 if it has several chunks."""
        compiled = self.compile(request)
        if isinstance(compiled, Refusal) or not isinstance(compiled.least, Single):
            return -1
        return self._survey(compiled.least.chunk, state.index, -1).fitting

    def units_of(self, request: Request) -> int:
        """Return how many nodes or slots a match of the request must place."""
        compiled = self.compile(request)
        return 0 if isinstance(compiled, Refusal) else sum(count for _, count in compiled.demands)

    def diagnose(
        self, request: Request, state: ReadOnlyState, unreserved: ReadOnlyState | None = None
    ) -> Refusal | None:
        """Return why the request, which is no group's, does not fit; or None if it fits.

        If `state` is what reservations leave, `unreserved` is what is free.
        """
        compiled = self.compile(request)
        if isinstance(compiled, Refusal):
            return compiled
        if not self.can_ever_fit(request):
            return explain(compiled, self._cluster_index.unused, self._censuses, never=True)
        free = unreserved.index if unreserved else None
        refusal = explain(compiled, state.index, self._censuses, never=False, unreserved=free)
        if refusal is None:
            return None
        outage = self.outage_in_the_way(request, state)
        return replace(refusal, cause=outage) if outage else refusal

    def outage_in_the_way(
        self, request: Request, state: ReadOnlyState
    ) -> Literal["drained", "withdrawn"] | None:
        """Return the outage that would block a satisfiable request if every job ended."""
        if not any(outages := state.outages):
            return None
        if self._emptied is None or self._emptied[0].outages is not outages:
            self._emptied = state.emptied(), State(self.cluster)
            self._emptied[1].adopt(Outages(outages.nodes, {}, {}))
        in_service, mended = self._emptied
        if self.has_room(request, in_service):
            return None
        return "withdrawn" if self.has_room(request, mended) else "drained"

    def _can_ever_fit(self, request: Request) -> bool:
        # What fits with more memory fits, so one match answers for many different amounts.
        for bits in _COARSE_BITS:
            if (resources := rounded_up(request.resources, bits)) is request.resources:
                break
            coarse = Request(resources, *request[1:])
            # A search may find the one and give up on the other, which would then never start.
            if self._may_search(coarse):
                break
            if self._ever(coarse):
                return True
        return self.least(request) is not None

    def _may_search(self, request: Request) -> bool:
        """Return whether parts of the request compete for nodes, or shares for GPUs."""
        compiled = self.compile(request)
        if isinstance(compiled, Refusal) or not isinstance(compiled.least, Single):
            return True
        return sum(bool(size) for _, size in compiled.least.chunk.unit.vertex.total) > 1

    def _survey(self, chunk: Chunk, index: Index, among: int) -> Survey:
        nodes = chunk.hosts & ~index.unavailable & among
        return Survey(chunk, chunk.unit, nodes, self._censuses.of(index))

    def _least(self, request: Request, index: Index) -> Allocation | None:
        compiled = self.compile(request)
        try:
            return None if isinstance(compiled, Refusal) else compiled.least.match(index, None)
        except GaveUp:
            return None

    def _compile(self, request: Request) -> CompiledRequest | Refusal:
        self._effort += _COMPILING
        if request.members:
            members = []
            for member in request.members:
                if isinstance(compiled := self.compile(member), Refusal):
                    return compiled
                members.append(compiled)
            return CompiledGroup(members, self._cluster_index, same_node=request.same_node)
        try:
            needs = normalize(request, self._cluster_index)
        except UnknownType as unknown:
            return Refusal(True, "unknown_type", unknown.kind, 1, 0, unknown.parent)
        selector, whole_nodes = self._context.policy.selector, self._context.policy.whole_nodes
        options = MatchOptions(selector, request.gpu, self.mig_as_gpu, self.mps, whole_nodes)
        return CompiledRequest(needs, options, self.allowed(request.constraint), self._context)

    def _nodes_matching(self, constraint: Constraint | None) -> int:
        if constraint is None:
            return self._cluster_index.working_ranks
        nodes = self.cluster.nodes
        self._effort += len(nodes)
        return sum(1 << n.rank for n in nodes if constraint.matches(n.rank, n.name, n.properties))
