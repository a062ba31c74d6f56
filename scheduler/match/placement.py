"""Places a request on one node.

First each socket and NUMA node of the request is given a real one. Then the leaves are filled,
those with the least choice first, so that cores never need a second try; devices may.
"""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import chain, combinations
from typing import Any, NamedTuple

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.request import (
    GPU_OR_SLICE,
    MEMORY,
    Needs,
    NodeRequest,
    RequestVertex,
    at_least,
    grow,
)
from skerry.scheduler.match.search import DeadEnd, GaveUp, Trail, explore
from skerry.scheduler.match.selection import beside, link_cost
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.match.topology import Domain, NodeTopology, eligible
from skerry.scheduler.model.allocation import UNIFIED, Slot, added, clients_of

# Choices replayed on one node. On an idle one the answer is final, and worth a tenth of a second.
_ALLOWANCE, _ALLOWANCE_WHEN_BUSY = 20_000, 2_000
NO_ARRANGEMENT = Shortfall("slot", 1, 0)
TOO_INTRICATE = Shortfall("slot", 1, 0, "search")
_new = tuple.__new__


class Placement(NamedTuple):
    """A Grant without its rank."""

    cores: int
    gpus: int
    slices: int
    gpu_shares: tuple[tuple[int, int], ...]
    memory: int
    exclusive: bool
    slots: tuple[Slot, ...]
    pools: tuple[tuple[str, int], ...]


class Fragmented(Placement):
    """A placement that is more scattered, or on slower links, than on the empty node."""

    __slots__ = ()


def place(request: NodeRequest, avail: FreeResources) -> Placement | Shortfall:
    """Return where the request goes among the free resources, or what they lack."""
    if request.plain and (quick := _place_plain(request, request.plain, avail)):
        return quick
    if request.ranges and (quick := _largest_plain(request, avail)):
        return quick
    supply = Supply(avail, request.options)
    if request.exclusive and not avail.idle:
        return Shortfall("node", 1, 0)
    if lacking := supply.shortfall(request.vertex, avail.topo.node):
        return lacking
    placement = _search(request, supply, _ALLOWANCE if avail.idle else _ALLOWANCE_WHEN_BUSY)
    if placement is TOO_INTRICATE and not avail.idle and _is_hard(request, avail.emptied()):
        # Otherwise it would need an idle node, which its reservation does not keep for it.
        placement = _search(request, supply, _ALLOWANCE)
    if request.ranges and isinstance(placement, Placement):
        return _largest(request, avail)
    return placement


def _search(request: NodeRequest, supply: Supply, allowance: int) -> Placement | Shortfall:
    def key() -> Hashable:
        return request.needs, request.exclusive, request.options, supply.avail, allowance

    try:
        placement = explore(lambda trail: _Attempt(request, supply, trail).run(), allowance, key)
    except GaveUp:
        return TOO_INTRICATE
    return placement or NO_ARRANGEMENT


@lru_cache(maxsize=256)
def _is_hard(request: NodeRequest, idle: FreeResources) -> bool:
    """Return whether the request fits the idle node, but only by the long search."""
    supply = Supply(idle, request.options)
    is_long = _search(request, supply, _ALLOWANCE_WHEN_BUSY) is TOO_INTRICATE
    return is_long and isinstance(_search(request, supply, _ALLOWANCE), Placement)


def _place_plain(
    request: NodeRequest, slot: RequestVertex, avail: FreeResources
) -> Placement | None:
    """Place equal slots of cores and GPUs as the general way would, in a third of the time."""
    topo, options, memory = avail.topo, request.options, request.vertex.total.get(MEMORY, 0)
    if options.gpu and topo.unified:
        return None
    cores, gpus, slices = avail.offered()
    usable = gpus & eligible(topo, options.gpu, options.mps).gpus if options.gpu else gpus
    is_short = cores.bit_count() < request.cores or usable.bit_count() < request.gpus
    if is_short or memory > avail.memory:
        return None
    idle = gpus | topo.gpus_under(slices) if slices else gpus
    free, each, slots = cores, request.gpus // slot.count, []
    for _ in range(slot.count):
        own = each and options.selector.gpus(topo, usable & idle, each, free, slot.cores)
        idle ^= own
        taken = options.selector.cores(topo, free, slot.cores, own, idle)
        free ^= taken
        slots.append(_new(Slot, (slot.label, taken, own, 0)))
    return _new(Placement, (cores ^ free, gpus & ~idle, 0, (), memory, False, tuple(slots), ()))


def _largest_plain(request: NodeRequest, avail: FreeResources) -> Placement | None:
    """Place plain slots with ranges at the most that the node's counts allow, if that works."""
    if (least := _at_least(request)).plain is None or least.options.mig_as_gpu:
        return None
    cores, gpus, _ = avail.offered()
    memory = avail.memory if MEMORY in least.vertex.total else 0
    most = _grown(request, cores.bit_count(), gpus.bit_count() if least.gpus else 0, memory)
    return _place_plain(most, most.plain, avail) if most.plain else None


@lru_cache(maxsize=4096)
def _at_least(request: NodeRequest) -> NodeRequest:
    return NodeRequest(at_least(request.needs), request.exclusive, request.options)


@lru_cache(maxsize=4096)
def _grown(request: NodeRequest, cores: int, gpus: int, memory: int) -> NodeRequest:
    def fits(needs: Needs) -> bool:
        trial = NodeRequest(needs, request.exclusive, request.options)
        is_enough = trial.cores <= cores and trial.gpus <= gpus
        return is_enough and trial.vertex.total.get(MEMORY, 0) <= memory

    needs = request.needs
    for path in request.ranges:
        needs = grow(needs, path, fits)
    return NodeRequest(at_least(needs), request.exclusive, request.options)


def _largest(request: NodeRequest, avail: FreeResources) -> Placement | Shortfall:
    def attempt(needs: Needs) -> Placement | Shortfall:
        return place(NodeRequest(needs, request.exclusive, request.options), avail)

    needs = request.needs
    for path in request.ranges:
        needs = grow(needs, path, lambda trial: isinstance(attempt(trial), Placement))
    return attempt(at_least(needs))


# The leaves of one vertex: the vertex, where they must lie, the slots that they are in (each as
# [label, cores, GPUs, slices]), and the exclusive domains that they are in.
_SlotMasks = list[Any]
_Slots = tuple[_SlotMasks, ...]
_Leaves = tuple[RequestVertex, Domain, _Slots, tuple[Domain, ...]]


class _Attempt:
    def __init__(self, request: NodeRequest, supply: Supply, trail: Trail) -> None:
        self.request, self.supply, self.trail = request, supply, trail
        self.topo, self.selector = supply.topo, request.options.selector
        self.cores, self.gpus, self.slices = supply.cores, supply.gpus, supply.slices
        self.shares: dict[int, int] = {}  # bytes, by GPU
        self.clients: dict[int, int] = {}  # how many shares those are
        self.memory = 0
        self.leaves: list[_Leaves] = []
        self.slots: list[_SlotMasks] = []
        self.counted: list[Domain] = []  # no socket or NUMA node counts twice
        self.claimed: list[Domain] = []

    def run(self) -> Placement:
        self._lay(self.request.vertex, self.topo.node, (), ())
        if self.memory > max(self.supply.avail.memory, 0):
            raise DeadEnd
        if self.request.vertex.confined:
            self._confine()
        if len(self.leaves) > 1:
            self.leaves.sort(key=lambda leaf: (leaf[1].cores.bit_count(), not leaf[0].devices))
        for vertex, scope, slots, _ in self.leaves:
            self._fill(vertex, scope, slots)
        return self._result()

    def _lay(
        self, vertex: RequestVertex, scope: Domain, slots: _Slots, claims: tuple[Domain, ...]
    ) -> None:
        if vertex.label is not None:
            self.slots.append([vertex.label, 0, 0, 0])
            slots += (self.slots[-1],)
        if vertex.cores or vertex.devices:
            self.leaves.append((vertex, scope, slots, claims))
        if not claims:
            self.memory += vertex.memory
        for inner in vertex.children:
            if inner.type == "slot" and not inner.local:
                for _ in range(inner.count):
                    self._lay(inner, scope, slots, claims)
                continue
            for domain in self._choose(inner, scope):
                inside = self._claim(domain, claims) if inner.exclusive else claims
                self._lay(inner, domain, slots, inside)

    def _choose(self, vertex: RequestVertex, scope: Domain) -> list[Domain]:
        places = self.supply.places(vertex, scope)
        if not vertex.local:
            places = [place for place in places if place[0] not in self.counted]
        self.selector.domains(places, self.cores, self._idle())
        chosen = [d for d, count in self.trail.deal(vertex.count, places) for _ in range(count)]
        if not vertex.local:
            self.counted += chosen
        return chosen

    def _claim(self, domain: Domain, claims: tuple[Domain, ...]) -> tuple[Domain, ...]:
        if any(other.cores & domain.cores for other in self.claimed if other not in claims):
            raise DeadEnd
        if not claims:
            self.memory += self.supply.avail.memory_of(domain)
        self.claimed.append(domain)
        return (*claims, domain)

    def _confine(self) -> None:
        """Keep leaves out of others' exclusive domains, and check that cores suffice."""
        wanted: dict[int, int] = {}
        for position, (vertex, scope, slots, claims) in enumerate(self.leaves):
            for other in self.claimed:
                if other not in claims:
                    scope = scope.within(~other.cores, ~other.gpus, ~other.slices)
            self.leaves[position] = vertex, scope, slots, claims
            wanted[scope.cores] = wanted.get(scope.cores, 0) + vertex.cores
        for cores in wanted:
            within = sum(count for other, count in wanted.items() if not other & ~cores)
            if within > (cores & self.cores).bit_count():
                raise DeadEnd

    def _idle(self) -> int:
        return self.gpus | self.topo.gpus_under(self.slices) if self.slices else self.gpus

    def _fill(self, vertex: RequestVertex, scope: Domain, slots: _Slots) -> None:
        free = self.cores & scope.cores
        if free.bit_count() < vertex.cores:
            raise DeadEnd
        if vertex.whole:
            gpus, slices, cores = self.gpus & scope.gpus, self.slices & scope.slices, free
        else:
            gpus, slices = self._devices(vertex, scope) if vertex.devices else (0, 0)
            own = gpus | self.topo.gpus_under(slices) if slices else gpus
            cores = vertex.cores and self.selector.cores(
                self.topo, free, vertex.cores, own, self._idle()
            )
        self.cores ^= cores
        for slot in slots:
            slot[1] |= cores
            slot[2] |= gpus
            slot[3] |= slices

    def _devices(self, vertex: RequestVertex, scope: Domain) -> tuple[int, int]:
        gpus = slices = 0
        pick = self.trail.pick
        for (kind, size), count in vertex.devices:
            if kind == "gpu":
                whole = pick(self._gpu_sets(count, vertex, scope))
                self.gpus ^= whole
                gpus |= whole
                continue
            for _ in range(count):
                if kind == "gpu-memory":
                    gpu = pick(self._share_hosts(size, vertex, scope))
                    self.shares[gpu] = self.shares.get(gpu, 0) + size
                    self.clients[gpu] = self.clients.get(gpu, 0) + 1
                    whole, mig = 1 << gpu, 0
                else:
                    visible = self.topo.visible_beside(gpus, slices)
                    whole, mig = pick(self._single_devices(kind, vertex, scope, visible))
                self.gpus &= ~whole
                self.slices ^= mig
                gpus |= whole
                slices |= mig
        return gpus, slices

    def _gpu_sets(
        self, count: int, vertex: RequestVertex, scope: Domain, usable: int = -1
    ) -> Iterator[int]:
        free = self.gpus & scope.gpus & self.supply.eligible.gpus & usable
        if free.bit_count() >= count:
            cores = self.cores & scope.cores
            best = self.selector.gpus(self.topo, free, count, cores, vertex.cores)
            yield best
            others = map(to_mask, combinations(mask_ids(free), count))
            yield from (gpus for gpus in others if gpus != best)

    def _share_hosts(self, size: int, vertex: RequestVertex, scope: Domain) -> Iterator[int]:
        """Yield the GPUs that have room for a share: shared ones first, the fullest first."""
        rooms = {
            gpu: room - self.shares.get(gpu, 0)
            for gpu, room in self.supply.rooms(scope).items()
            if self.clients.get(gpu, 0) < self.supply.clients_left(gpu)
        }
        fitting = sorted((gpu for gpu in rooms if rooms[gpu] >= size), key=rooms.__getitem__)
        shared = (gpu for gpu in fitting if gpu in self.shares or not self.supply.gpus >> gpu & 1)
        whole = (
            mask.bit_length() - 1 for mask in self._gpu_sets(1, vertex, scope, to_mask(fitting))
        )
        seen = set()  # If one GPU has led to a dead end, so would another in the same condition.
        for gpu in chain(shared, whole):
            clients = self.supply.clients_left(gpu) - self.clients.get(gpu, 0)
            condition = rooms[gpu], clients, self.gpus >> gpu & 1, self.topo.situation[gpu]
            if condition not in seen:
                seen.add(condition)
                yield gpu

    def _single_devices(
        self, kind: str, vertex: RequestVertex, scope: Domain, visible: int
    ) -> Iterator[tuple[int, int]]:
        """Yield (GPU, slice) masks of one device. Of slices that are alike, one is offered."""
        if kind == GPU_OR_SLICE:
            yield from ((gpu, 0) for gpu in self._gpu_sets(1, vertex, scope))
        allowed, topo = self.supply.eligible, self.topo
        named = kind.startswith("mig-")
        for profile in [allowed.profiles.get(kind, 0)] if named else allowed.smallest_first:
            free = self.slices & scope.slices & profile & visible
            if parents := topo.gpus_under(free):
                best = self.selector.gpus(topo, parents, 1, self.cores & scope.cores, vertex.cores)
                for parent in (*mask_ids(best), *mask_ids(parents ^ best)):
                    for migs in topo.alike(free & topo.slices_of[parent]):
                        yield 0, migs & -migs

    def _unified_memory(self) -> int:
        """Return what the GPUs take of the node's memory, beyond that of exclusive domains."""
        supply = self.supply
        taken = mask_ids((supply.gpus ^ self.gpus | to_mask(self.shares)) & self.topo.unified)
        wanted = self.request.vertex.total.get(MEMORY, 0)
        wanted += sum(self.shares.get(gpu) or supply.charge(gpu) for gpu in taken)
        if wanted > max(supply.avail.memory, 0):
            raise DeadEnd
        return max(wanted - self.memory, 0)

    def _result(self) -> Placement:
        supply, topo = self.supply, self.topo
        unified = topo.unified and self._unified_memory()
        slots = tuple([Slot._make(slot) for slot in self.slots])
        if self.request.exclusive:
            pools = tuple(sorted(item for item in topo.pools.items() if item[1]))
            devices = supply.cores, supply.gpus, supply.slices
            return Placement(*devices, (), supply.avail.memory, True, slots, pools)
        cores, slices = supply.cores ^ self.cores, supply.slices ^ self.slices
        gpus = supply.gpus ^ self.gpus
        shares: tuple[tuple[int, int], ...] = ()
        if self.shares:
            gpus &= ~to_mask(self.shares)
        for domain in self.claimed:
            cores |= supply.cores & domain.cores
            gpus |= supply.gpus & domain.gpus
            slices |= supply.slices & domain.slices
        if self.shares:
            shares = tuple(sorted(item for item in self.shares.items() if not gpus >> item[0] & 1))
        pools = self.request.pools
        if shares or unified:
            served = mask_ids(supply.eligible.through_mps & to_mask(self.shares) & ~gpus)
            clients = ((clients_of(gpu), self.clients[gpu]) for gpu in served)
            pools = added(pools, [(UNIFIED, unified), *clients])
        return Placement(cores, gpus, slices, shares, self.memory, False, slots, pools)


def place_and_rate(request: NodeRequest, avail: FreeResources) -> Placement | Shortfall:
    """Do as `place`, and mark a placement as `Fragmented` so that `pack` can look further."""
    placement = place(request, avail)
    if isinstance(placement, Shortfall) or request.ranges or avail.idle:
        return placement
    scatter, speed = _quality(avail.topo, placement)
    least_scatter, best_speed = _at_best(request, avail.topo)
    is_worse = scatter > least_scatter or speed < best_speed
    return Fragmented._make(placement) if is_worse else placement


def has_distant_cores(topo: NodeTopology, placement: Placement) -> bool:
    """Return whether a slot has a core that is near none of its GPUs."""
    return any(gpus and cores & ~beside(topo, gpus) for _, cores, gpus, _ in placement.slots)


@lru_cache(maxsize=4096)
def _at_best(request: NodeRequest, topo: NodeTopology) -> tuple[int, int]:
    placement = place(request, FreeResources.unused(topo))
    return _quality(topo, placement) if isinstance(placement, Placement) else (0, 0)


def _quality(topo: NodeTopology, placement: Placement) -> tuple[int, int]:
    """Return the domains that slots touch, plus one for distant cores; and their link speeds."""
    scatter = speed = 0
    for _, cores, gpus, slices in placement.slots:
        if gpus or slices:
            near, slowest = _reach(topo, gpus | topo.gpus_under(slices) if slices else gpus)
            scatter += bool(cores & ~near)
            speed += slowest
            cores |= near
        for level in topo.levels:
            for domain in level:
                if cores & domain.cores:
                    scatter += 1
    return scatter, speed


@lru_cache(maxsize=4096)
def _reach(topo: NodeTopology, gpus: int) -> tuple[int, int]:
    """Return the cores near these GPUs, and the slowest link between them."""
    return beside(topo, gpus), -link_cost(topo, mask_ids(gpus))[0]
