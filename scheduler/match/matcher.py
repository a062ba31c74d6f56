"""The way in: where a request fits now, whether it ever could, and why not."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Request
from skerry.scheduler.match.chunk import Bench
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.load import Terms
from skerry.scheduler.match.need import Misplaced, Reader
from skerry.scheduler.match.plan import GroupPlan, Plan
from skerry.scheduler.match.policy import BY_NAME
from skerry.scheduler.match.refusal import Refusal, explain
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.match.site import Site
from skerry.scheduler.match.state import Outages, ReadOnlyState
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster

POLICIES = tuple(BY_NAME)
_PLANS = 2_048
_CONSTRAINTS = 256


class PolicyError(SkerryError, ValueError):
    pass


class Matcher:
    """Holds only caches. No method changes the state that it is given."""

    def __init__(
        self, cluster: Cluster, policy: str = "pack", *, mig_as_gpu: bool = False, mps: bool = False
    ) -> None:
        if policy not in BY_NAME:
            raise PolicyError(f"unknown match policy {policy!r}: expected {', '.join(POLICIES)}")
        self.cluster = cluster
        self.policy = policy
        self.mig_as_gpu = mig_as_gpu
        self.mps = mps
        self._site = Site.of(cluster)
        self._bench = Bench(self._site, BY_NAME[policy])
        self.plan: Callable[[Request], Plan | Refusal] = lru_cache(_PLANS)(self._compile)
        self._allowed = lru_cache(_CONSTRAINTS)(self._nodes_matching)
        self._ever = lru_cache(_PLANS)(lambda request: self.least(request) is not None)

    def match(
        self, request: Request, state: ReadOnlyState, among: int | None = None
    ) -> Allocation | None:
        """`among` is a mask of the only ranks to consider."""
        plan = self.plan(request)
        return plan.match(state.index, among) if isinstance(plan, Plan) else None

    def can_ever_fit(self, request: Request) -> bool:
        """On the empty cluster, with every node, core and GPU in service."""
        return self._ever(request)

    def fits(self, request: Request, state: ReadOnlyState) -> bool:
        """As `match`, but quicker where there are ranges: it stops at their least."""
        return self._least(request, state.index) is not None

    def least(self, request: Request, state: ReadOnlyState | None = None) -> Allocation | None:
        """With ranges at their least; on the empty cluster unless a state is given."""
        return self._least(request, state.index if state else self._site.unused)

    def diagnose(
        self, request: Request, state: ReadOnlyState, unreserved: ReadOnlyState | None = None
    ) -> Refusal | None:
        """None if the request fits. Not for a group, whose members are diagnosed one by one.

        If `state` is what reservations leave, `unreserved` is what is free.
        """
        plan = self.plan(request)
        if isinstance(plan, Refusal):
            return plan
        if not self.can_ever_fit(request):
            return explain(plan, self._site.unused, never=True)
        if self.fits(request, state):
            return None
        free = unreserved.index if unreserved else None
        refusal = explain(plan, state.index, never=False, unreserved=free)
        outage = self.outage_in_the_way(request, state)
        return replace(refusal, cause=outage) if outage else refusal

    def outage_in_the_way(
        self, request: Request, state: ReadOnlyState
    ) -> Literal["drained", "withdrawn"] | None:
        """For a request that can ever fit: what would keep it waiting if every job ended."""
        if not any(state.outages) or self.fits(request, empty := state.emptied()):
            return None
        empty.adopt(Outages(state.outages.nodes, {}, {}))
        return "withdrawn" if self.fits(request, empty) else "drained"

    def _least(self, request: Request, index: Index) -> Allocation | None:
        plan = self.plan(request)
        try:
            return plan.least.match(index, None) if isinstance(plan, Plan) else None
        except GaveUp:
            return None

    def _compile(self, request: Request) -> Plan | Refusal:
        if request.members:
            members = [self.plan(member) for member in request.members]
            plans = [plan for plan in members if isinstance(plan, Plan)]
            refusal = next((plan for plan in members if isinstance(plan, Refusal)), None)
            return refusal or GroupPlan(plans, self._site, same_node=request.same_node)
        try:
            needs = Reader(self._site, request.locality_required).read(request.resources)
        except Misplaced as unknown:
            return Refusal(True, "unknown_type", unknown.kind, 1, 0, unknown.parent)
        policy = self._bench.policy
        terms = Terms(policy.picks, request.gpu, self.mig_as_gpu, self.mps, policy.whole_nodes)
        return Plan(needs, terms, self._allowed(request.constraint), self._bench)

    def _nodes_matching(self, constraint: Constraint | None) -> int:
        if constraint is None:
            return self._site.everyone
        return sum(
            1 << node.rank
            for node in self.cluster.nodes
            if constraint.matches(node.rank, node.name, node.properties)
        )
