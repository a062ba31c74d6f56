"""A request, compiled for one cluster and policy."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import and_, or_

from skerry.jobspec.count import Count
from skerry.scheduler.match.chunk import Bench, Part
from skerry.scheduler.match.composite import Composite
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.joint import Joint
from skerry.scheduler.match.load import Terms
from skerry.scheduler.match.need import ONE, Need
from skerry.scheduler.match.ranges import Needs, at, at_least, grow, ranges_in, with_count
from skerry.scheduler.match.search import GaveUp
from skerry.scheduler.match.single import Single
from skerry.scheduler.match.site import Site
from skerry.scheduler.model.allocation import Allocation

_VARIANTS = 32  # of one request with ranges: about what resolving two of them tries


class Plan:
    """Ranges of nodes and of slots that name none grow first, and then the ranges inside them."""

    def __init__(self, needs: Needs, terms: Terms, allowed: int, bench: Bench) -> None:
        self.needs = needs = _simplified(needs)
        self.allowed = allowed
        self._grid = bench.site.grid
        paths = list(ranges_in(needs))
        self._compile: Callable[[Needs], Single | Composite] = partial(
            _compile, terms=terms, allowed=allowed, bench=bench
        )
        if paths:
            self._compile = lru_cache(_VARIANTS)(self._compile)
        self.solver = self._compile(needs)
        self.least: Single | Composite | Joint = (
            self._compile(at_least(needs)) if paths else self.solver
        )
        self._outer = [path for path in paths if len(path) == 1 or _is_outer(at(needs, path[:-1]))]
        # Fluxion takes what the next node has; `pack` looks for the nodes that have most.
        self._inner = [path for path in paths if path not in self._outer and bench.policy.packs]
        self.match: Callable[[Index, int | None], Allocation | None] = self._match_ranges
        if isinstance(self.solver, Single) and not self._inner:
            self.match = self.solver.match

    @property
    def demands(self) -> list[tuple[Part, int]]:
        """Each part, and the least number of its units."""
        if isinstance(self.least, Single):
            return [(self.least.part, self.least.count.min)]
        assert isinstance(self.least, Composite), "a group has its members' demands"
        parts = self.least.parts
        return [(parts[need], count) for need, count in self.least.demands if need in parts]

    @cached_property
    def fewest_nodes(self) -> int:
        """A lower bound."""
        cores = max(self._grid.row - 1, 1)
        return max(
            (
                count if part.one_per_node else max(-(-count * part.unit.cores // cores), 1)
                for part, count in self.demands
            ),
            default=0,
        )

    def _match_ranges(self, index: Index, among: int | None) -> Allocation | None:
        def attempt(needs: Needs) -> Allocation | None:
            solver = self.solver if needs is self.needs else self._compile(needs)
            try:
                return solver.match(index, among)
            except GaveUp:
                return None

        needs = self.needs
        if not self._outer and not self._inner:
            return attempt(needs)
        least = attempt(at_least(needs))
        if least is None:
            return None
        paths = self._outer + self._inner
        if self._outer and isinstance(self.solver, Single):
            units = self.solver.counted(index, among)[1]
            needs, paths = with_count(needs, (0,), Count(units, units)), self._inner
        for path in paths:
            needs = grow(needs, path, lambda trial: attempt(trial) is not None)
        return attempt(needs) or least


class GroupPlan(Plan):
    """Requests that start together. Their ranges stay at the least."""

    def __init__(self, members: Sequence[Plan], site: Site, *, same_node: bool) -> None:
        self._members = members
        self._grid = site.grid
        self.allowed = reduce(and_ if same_node else or_, (plan.allowed for plan in members))
        solvers = [plan.least for plan in members]
        self.least = Joint(solvers, site, self.allowed if same_node else None)
        self.match = self.least.match

    @property
    def demands(self) -> list[tuple[Part, int]]:
        return [demand for plan in self._members for demand in plan.demands]


def _is_outer(parent: Need) -> bool:
    return parent.wide and parent.type != "node"


def _compile(needs: Needs, terms: Terms, allowed: int, bench: Bench) -> Single | Composite:
    if len(needs) == 1 and not _is_outer(needs[0]):
        return Single(Part(needs[0], terms, allowed, bench))
    return Composite(needs, terms, allowed, bench)


def _simplified(needs: Needs) -> Needs:
    """A slot of one node is a node with one slot, which needs no search."""
    if len(needs) == 1 and needs[0].type == "slot" and len(needs[0].children) == 1:
        slot, node = needs[0], needs[0].children[0]
        if node.type == "node" and node.count == ONE:
            contents = (Need("slot", children=node.children, label=slot.label),)
            return (node._replace(count=slot.count, children=contents),)
    return needs
