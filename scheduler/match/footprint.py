"""A request as a few amounts, and the least amounts for which a state has no room.

A request's *footprint* says that it needs so many units, on so many nodes, each with at least so
much of everything. Room for that is necessary for a match, and is quickly counted. If there is
none, a *lack* is the smallest footprint below it that has none either. No request whose footprint
covers the lack can fit.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import GpuFilter, Request, Resource
from skerry.jobspec.size import unit_bytes
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.index import ClusterIndex, Measure
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.policy import BY_NAME, floors
from skerry.scheduler.match.request import (
    MEMORY,
    ONE,
    SIZED,
    Amounts,
    MatchOptions,
    Needs,
    NodeRequest,
    UnknownType,
    normalize,
)
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.match.topology import eligible

_FORMS = 8192  # remembered, of about 3 KB each
_FILTERS = 256
_READING, _FORMING = 12, 100  # microseconds, roughly
_MB = 20  # as the gauges round
_MEMORY, _SHARE = (gauge for gauge, _ in floors({MEMORY: 1, ("gpu-memory", 1): 1}))


class SharedPool(NamedTuple):
    """As a dimension: the whole request's amount of a pool above the nodes."""

    type: str


class Hosts(NamedTuple):
    """The nodes that a request may use, whatever is free."""

    constraint: Constraint | None = None
    ranks: int = -1  # those whose GPUs pass its filter


ANYWHERE = Hosts()
# `nodes` and `units` are counts. `cores`, `gpus`, `idle` and the gauges are asked of each unit.
Dimension = str | Measure | SharedPool


class Footprint(NamedTuple):
    """The least that a request needs. Of one with several chunks, it describes the largest."""

    amounts: Mapping[Dimension, int]
    hosts: Hosts

    def covers(self, other: "Footprint") -> bool:
        amounts = self.amounts
        is_more = all(amounts.get(name, 0) >= least for name, least in other.amounts.items())
        return is_more and other.hosts in (ANYWHERE, self.hosts)


class Units(NamedTuple):
    """One chunk of a request."""

    each: Amounts
    is_exclusive: bool
    number: int


class Form:
    """What requests have in common that differ only in their amounts of memory and GPU memory."""

    def __init__(self, bare: Request, number: int, matcher: Matcher) -> None:
        self.bare = bare  # with one byte for each of those amounts
        self.number = number
        self.amounts: dict[Dimension, int] = {}
        self.units: list[Units] = []  # of every chunk
        self.is_bounded = True  # It gets no more than its units name, or else whole nodes.
        self.memory_leaves = 0  # in one of the units that `amounts` describes
        self.filter: GpuFilter | None = None  # if those units have devices
        self.constraint: Constraint | None = None  # a group member's
        largest = (-1, 0)
        for member in bare.members or (bare,):
            for unit, units, nodes in self._chunks(member, matcher):
                self.units.append(Units(unit.vertex.total, unit.exclusive, units))
                if (size := (unit.vertex.needs_devices, units * unit.cores)) > largest:
                    largest, described = size, (member, unit, units, nodes)
        if self.units:
            self._describe(*described)

    def _chunks(self, request: Request, matcher: Matcher) -> Iterator[tuple[NodeRequest, int, int]]:
        cluster_index, policy = ClusterIndex.of(matcher.cluster), BY_NAME[matcher.policy]
        options = MatchOptions(
            policy.selector, request.gpu, matcher.mig_as_gpu, matcher.mps, policy.whole_nodes
        )

        def walk(needs: Needs, times: int) -> Iterator[tuple[NodeRequest, int, int]]:
            for need in needs:
                number = times * need.amount
                if need.type == "node":
                    yield NodeRequest(need.children, need.exclusive, options), number, number
                elif not need.wide:
                    yield NodeRequest((need.times(1),), need.exclusive, options), number, 1
                elif need.type in cluster_index.shared_pools:
                    pool = SharedPool(need.type)
                    self.amounts[pool] = self.amounts.get(pool, 0) + number
                else:
                    yield from walk(need.children, number)

        try:
            needs = normalize(request, cluster_index)
        except UnknownType:  # as after a rescan. It asks for nothing that can be counted.
            return
        inside = (each for need in needs for each in need.walk())
        self.is_bounded &= not any(each.exclusive and each.type != "node" for each in inside)
        yield from walk(needs, 1)

    def _describe(self, member: Request, unit: NodeRequest, units: int, nodes: int) -> None:
        named = {"nodes": nodes, "units": units, "idle": int(unit.exclusive)}
        named |= {"cores": unit.cores, "gpus": unit.gpus}
        self.amounts.update(item for item in named.items() if item[1])
        self.amounts.update(floors(unit.vertex.total))
        self.memory_leaves = unit.vertex.total.get(MEMORY, 0)
        self.filter = member.gpu if unit.vertex.needs_devices else None
        self.constraint = member.constraint


class Reading(NamedTuple):
    """A request, taken apart."""

    form: Form
    sizes: dict[tuple[str, int], int]  # bytes, by the type of a leaf and its number
    footprint: Footprint

    @property
    def bare(self) -> Request:
        """The same request with next to no memory."""
        constraint = None if self.form.bare.members else self.footprint.hosts.constraint
        return self.form.bare._replace(constraint=constraint)


class Footprints:
    """Reads requests for one matcher, some twenty times as fast as that compiles them."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher, self._cluster_index = matcher, ClusterIndex.of(matcher.cluster)
        self._forms: dict[Hashable, Form] = {}
        self._passing = lru_cache(_FILTERS)(self._nodes_passing)
        self._forms_made = 0
        self.effort = 0  # all that it has done, in microseconds

    def read(self, request: Request) -> Reading:
        key: list[Hashable] = []
        sizes: dict[tuple[str, int], int] = {}
        for member in request.members or (request,):
            key += member.gpu, member.locality_required, request.members and member.constraint
            _flatten(member.resources, key, sizes)
        form = self._forms.get(whole := (request.same_node, *key)) or self._add_form(whole, request)
        amounts = form.amounts
        self.effort += _READING * (len(request.members) or 1)
        if sizes:
            amounts = amounts.copy()
            for (kind, _), size in sorted(sizes.items(), key=itemgetter(1), reverse=True):
                gauge, leaves = (_MEMORY, form.memory_leaves) if kind == "memory" else (_SHARE, 1)
                if gauge in amounts:  # The smallest leaf, which is last, stands for its type.
                    amounts[gauge] = size * leaves >> _MB
        constraint, hosts = request.constraint or form.constraint, ANYWHERE
        if constraint or form.filter:
            hosts = Hosts(constraint, self._passing(form.filter) if form.filter else -1)
        return Reading(form, sizes, Footprint(amounts, hosts))

    def ranks(self, hosts: Hosts) -> int:
        return self._matcher.allowed(hosts.constraint) & hosts.ranks

    def _add_form(self, key: Hashable, request: Request) -> Form:
        if len(self._forms) == _FORMS:
            self._forms.clear()
        self._forms_made += 1
        self.effort += _FORMING * (len(request.members) or 1)
        bare = _bare(request)._replace(constraint=None)
        return self._forms.setdefault(key, Form(bare, self._forms_made, self._matcher))

    def _nodes_passing(self, wanted: GpuFilter) -> int:
        shapes = self._cluster_index.ranks_of.items()
        usable = ((eligible(topo, wanted, self._matcher.mps), ranks) for topo, ranks in shapes)
        return sum(ranks for devices, ranks in usable if devices.gpus or devices.slices)


def _flatten(
    resources: tuple[Resource, ...], key: list[Hashable], sizes: dict[tuple[str, int], int]
) -> None:
    """Add all but the leaves' sizes to the key. Whether a range fits turns on its least."""
    for kind, number, children, _, exclusive, unit in resources:
        if kind in SIZED and not children:
            sizes[kind, len(sizes)] = number.min * unit_bytes(unit)
            key.append(kind)
        else:
            key += kind, number.min, exclusive, unit
            if children:
                _flatten(children, key, sizes)
    key.append(...)


def _bare(request: Request) -> Request:
    def bare(resource: Resource) -> Resource:
        if resource.type in SIZED and not resource.children:
            return resource._replace(count=ONE, unit="B")
        least = ONE._replace(min=resource.count.min, max=resource.count.min)
        return resource._replace(count=least, children=tuple(map(bare, resource.children)))

    resources, members = map(bare, request.resources), map(_bare, request.members)
    return request._replace(resources=tuple(resources), members=tuple(members))


class Room:
    """Counts what a state has room for. The state must not change while this is in use."""

    def __init__(self, state: ReadOnlyState) -> None:
        self.state = state
        index, grid = state.index, state.index.grid
        # The nodes with at least so many free.
        cores, gpus = [0] * grid.row, [0] * (grid.block // grid.row)
        idle = 0
        for bucket in ascending(index.filled & grid.all):
            counts, nodes = grid.counts[bucket], index.nodes[bucket]
            cores[counts.cores] |= nodes
            gpus[counts.gpus] |= nodes
            if counts.idle:
                idle |= nodes
        for sets in cores, gpus:
            for number in range(len(sets) - 1, 0, -1):
                sets[number - 1] |= sets[number]
        self._with: dict[Dimension, list[int]] = {"cores": cores, "gpus": gpus}
        self._available, self._idle = cores[0], idle
        self._gauged: dict[tuple[Measure, int], int] = {}
        self.steps = 0  # each about a microsecond

    def has(self, amounts: Mapping[Dimension, int], ranks: int) -> bool:
        """Return whether those nodes have room. False is certain, and True is not."""
        nodes, scaled = ranks & self._available, []
        self.steps += 2 + len(amounts)
        for dimension, amount in amounts.items():
            if not amount or dimension in ("nodes", "units"):
                continue
            if isinstance(dimension, SharedPool):
                if self._in_pool(dimension) < amount:
                    return False
            elif dimension == "idle":
                nodes &= self._idle
            else:
                nodes &= self._at_least(dimension, amount)
                if dimension != _SHARE:  # which tells only of the emptiest GPU
                    scaled.append((dimension, amount))
        found, units, copies = nodes.bit_count(), amounts.get("units", 1), 1
        if found < max(amounts.get("nodes", 1), 1):
            return False
        while found < units and nodes:
            if not scaled or (copies := copies + 1) > self.state.index.grid.row:
                return True  # What would run out, such as cores, is not being counted.
            self.steps += len(scaled)
            for dimension, amount in scaled:
                nodes &= self._at_least(dimension, amount * copies)
            found += nodes.bit_count()
        return found >= units

    def lack(self, footprint: Footprint, ranks: int) -> Footprint | None:
        """Return the footprint's lack, or None if there is room. `ranks` are its hosts."""
        amounts, hosts = {k: n for k, n in footprint.amounts.items() if n}, footprint.hosts
        if self.has(amounts, ranks):
            return None
        if hosts != ANYWHERE and not self.has(amounts, -1):
            hosts, ranks = ANYWHERE, -1
        # Amounts of memory go first: they differ most, so a lack without them covers most.
        for dimension in sorted(amounts, key=_turn):
            amount = amounts.pop(dimension)
            if self.has(amounts, ranks):
                amounts[dimension] = amount
        for dimension, amount in list(amounts.items()):

            def is_lacking(less: int, dimension: Dimension = dimension) -> bool:
                return not self.has(amounts | {dimension: less}, ranks)

            amounts[dimension] = bisect_left(range(amount), True, 1, key=is_lacking)
        return Footprint(amounts, hosts)

    def _at_least(self, dimension: Dimension, amount: int) -> int:
        if sets := self._with.get(dimension):
            return sets[amount] if amount < len(sets) else 0
        assert not isinstance(dimension, str | SharedPool), f"{dimension} is not asked of a unit"
        if (nodes := self._gauged.get((dimension, amount))) is None:
            self.steps += 4
            nodes = self.state.index.gauge(dimension).at_least(amount, self._available)
            self._gauged[dimension, amount] = nodes
        return nodes

    def _in_pool(self, pool: SharedPool) -> int:
        cluster_index = self.state.cluster_index
        free = self.state.index.free[cluster_index.pool_rank]
        return sum(max(free.pool(vertex), 0) for vertex in cluster_index.pool_homes[pool.type])


def _turn(dimension: Dimension) -> int:
    counts = "units", "nodes", "idle", "cores", "gpus"
    return counts.index(dimension) if dimension in counts else -1
