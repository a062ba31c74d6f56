"""Placing a load on one node's stock.

First each socket and NUMA node of the request is given a real one. Then the leaves are filled,
those with the least choice first, so that cores never need a second try; devices may.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.gpus import eligible
from skerry.scheduler.match.layout import Domain
from skerry.scheduler.match.load import GPU_OR_SLICE, MEMORY, Box, Load
from skerry.scheduler.match.ranges import Needs, at_least, grow
from skerry.scheduler.match.search import DeadEnd, GaveUp, Trail, explore
from skerry.scheduler.match.shortfall import Shortfall, Supply
from skerry.scheduler.model.allocation import UNIFIED, Slot, added, clients_of

_ALLOWANCE = 20_000  # choices replayed on one node: about a tenth of a second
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


def place(load: Load, stock: FreeResources) -> Placement | Shortfall:
    if load.plain and (quick := _place_plain(load, load.plain, stock)):
        return quick
    supply = Supply(stock, load.terms)
    if load.exclusive and not stock.idle:
        return Shortfall("node", 1, 0)
    if lacking := supply.shortfall(load.box, stock.layout.node):
        return lacking
    try:
        placement = explore(lambda trail: _Attempt(load, supply, trail).run(), _ALLOWANCE)
    except GaveUp:
        return TOO_INTRICATE
    if placement and load.ranges:
        return _largest(load, stock)
    return placement or NO_ARRANGEMENT


def _place_plain(load: Load, slot: Box, stock: FreeResources) -> Placement | None:
    """What the general way would choose, in a third of the time."""
    layout, terms, memory = stock.layout, load.terms, load.box.total.get(MEMORY, 0)
    if terms.gpu and layout.unified:
        return None
    cores, gpus, slices = stock.offered()
    usable = gpus & eligible(layout, terms.gpu, terms.mps).gpus if terms.gpu else gpus
    if cores.bit_count() < load.cores or usable.bit_count() < load.gpus or memory > stock.memory:
        return None
    idle = gpus | layout.gpus_under(slices) if slices else gpus
    free, each, slots = cores, load.gpus // slot.count, []
    for _ in range(slot.count):
        own = each and terms.picks.gpus(layout, usable & idle, each, free, slot.cores)
        idle ^= own
        taken = terms.picks.cores(layout, free, slot.cores, own, idle)
        free ^= taken
        slots.append(_new(Slot, (slot.label, taken, own, 0)))
    return _new(Placement, (cores ^ free, gpus & ~idle, 0, (), memory, False, tuple(slots), ()))


def _largest(load: Load, stock: FreeResources) -> Placement | Shortfall:
    def attempt(needs: Needs) -> Placement | Shortfall:
        return place(Load(needs, load.exclusive, load.terms), stock)

    needs = load.needs
    for path in load.ranges:
        needs = grow(needs, path, lambda trial: isinstance(attempt(trial), Placement))
    return attempt(at_least(needs))


# One instance of a box: the box, where it must lie, the slots that it is part of (each as
# [label, cores, GPUs, slices]), and the exclusive domains that it is in.
_Tally = list[Any]
_Order = tuple[Box, Domain, tuple[_Tally, ...], tuple[Domain, ...]]


class _Attempt:
    def __init__(self, load: Load, supply: Supply, trail: Trail) -> None:
        self.load, self.supply, self.trail = load, supply, trail
        self.layout, self.picks = supply.layout, load.terms.picks
        self.cores, self.gpus, self.slices = supply.cores, supply.gpus, supply.slices
        self.shares: dict[int, int] = {}  # bytes, by GPU
        self.clients: dict[int, int] = {}  # how many shares those are
        self.memory = 0
        self.orders: list[_Order] = []
        self.slots: list[_Tally] = []
        self.counted: list[Domain] = []  # no socket or NUMA node counts twice
        self.claimed: list[Domain] = []

    def run(self) -> Placement:
        self._lay(self.load.box, self.layout.node, (), ())
        if self.memory > max(self.supply.stock.memory, 0):
            raise DeadEnd
        if self.load.box.confined:
            self._confine()
        if len(self.orders) > 1:
            self.orders.sort(key=lambda order: (order[1].cores.bit_count(), not order[0].devices))
        for box, scope, slots, _ in self.orders:
            self._fill(box, scope, slots)
        return self._result()

    def _lay(
        self, box: Box, scope: Domain, slots: tuple[_Tally, ...], claims: tuple[Domain, ...]
    ) -> None:
        if box.label is not None:
            self.slots.append([box.label, 0, 0, 0])
            slots += (self.slots[-1],)
        if box.cores or box.devices:
            self.orders.append((box, scope, slots, claims))
        if not claims:
            self.memory += box.memory
        for inner in box.boxes:
            if inner.type == "slot" and not inner.local:
                for _ in range(inner.count):
                    self._lay(inner, scope, slots, claims)
                continue
            for domain in self._choose(inner, scope):
                inside = self._claim(domain, claims) if inner.exclusive else claims
                self._lay(inner, domain, slots, inside)

    def _choose(self, box: Box, scope: Domain) -> list[Domain]:
        places = self.supply.places(box, scope)
        if not box.local:
            places = [place for place in places if place[0] not in self.counted]
        self.picks.domains(places, self.cores, self._idle())
        chosen = [d for d, count in self.trail.deal(box.count, places) for _ in range(count)]
        if not box.local:
            self.counted += chosen
        return chosen

    def _claim(self, domain: Domain, claims: tuple[Domain, ...]) -> tuple[Domain, ...]:
        if any(other.cores & domain.cores for other in self.claimed if other not in claims):
            raise DeadEnd
        if not claims:
            self.memory += self.supply.stock.memory_of(domain)
        self.claimed.append(domain)
        return (*claims, domain)

    def _confine(self) -> None:
        """Keeps each order out of others' exclusive domains, and checks that cores suffice."""
        wanted: dict[int, int] = {}
        for position, (box, scope, slots, claims) in enumerate(self.orders):
            for other in self.claimed:
                if other not in claims:
                    scope = scope._replace(
                        cores=scope.cores & ~other.cores,
                        gpus=scope.gpus & ~other.gpus,
                        slices=scope.slices & ~other.slices,
                    )
            self.orders[position] = box, scope, slots, claims
            wanted[scope.cores] = wanted.get(scope.cores, 0) + box.cores
        for cores in wanted:
            within = sum(count for other, count in wanted.items() if not other & ~cores)
            if within > (cores & self.cores).bit_count():
                raise DeadEnd

    def _idle(self) -> int:
        return self.gpus | self.layout.gpus_under(self.slices) if self.slices else self.gpus

    def _fill(self, box: Box, scope: Domain, slots: tuple[_Tally, ...]) -> None:
        free = self.cores & scope.cores
        if free.bit_count() < box.cores:
            raise DeadEnd
        if box.whole:
            gpus, slices, cores = self.gpus & scope.gpus, self.slices & scope.slices, free
        else:
            gpus, slices = self._devices(box, scope) if box.devices else (0, 0)
            own = gpus | self.layout.gpus_under(slices) if slices else gpus
            cores = box.cores and self.picks.cores(self.layout, free, box.cores, own, self._idle())
        self.cores ^= cores
        for slot in slots:
            slot[1] |= cores
            slot[2] |= gpus
            slot[3] |= slices

    def _devices(self, box: Box, scope: Domain) -> tuple[int, int]:
        gpus = slices = 0
        pick = self.trail.pick
        for (kind, size), count in box.devices:
            if kind == "gpu":
                whole = pick(self._gpu_sets(count, box, scope))
                self.gpus ^= whole
                gpus |= whole
                continue
            for _ in range(count):
                if kind == "gpu-memory":
                    gpu = pick(self._share_hosts(size, box, scope))
                    self.shares[gpu] = self.shares.get(gpu, 0) + size
                    self.clients[gpu] = self.clients.get(gpu, 0) + 1
                    whole, piece = 1 << gpu, 0
                else:
                    visible = self.layout.visible_beside(gpus, slices)
                    whole, piece = pick(self._single_devices(kind, box, scope, visible))
                self.gpus &= ~whole
                self.slices ^= piece
                gpus |= whole
                slices |= piece
        return gpus, slices

    def _gpu_sets(self, count: int, box: Box, scope: Domain, usable: int = -1) -> Iterator[int]:
        free = self.gpus & scope.gpus & self.supply.eligible.gpus & usable
        if free.bit_count() >= count:
            best = self.picks.gpus(self.layout, free, count, self.cores & scope.cores, box.cores)
            yield best
            others = map(to_mask, combinations(mask_ids(free), count))
            yield from (gpus for gpus in others if gpus != best)

    def _share_hosts(self, size: int, box: Box, scope: Domain) -> Iterator[int]:
        """The fullest shared GPU that has room, before any whole one."""
        rooms = self.supply.rooms(scope)
        rooms = {
            gpu: room - self.shares.get(gpu, 0)
            for gpu, room in rooms.items()
            if self.clients.get(gpu, 0) < self.supply.clients_left(gpu)
        }
        fitting = sorted((gpu for gpu in rooms if rooms[gpu] >= size), key=rooms.__getitem__)
        yield from (gpu for gpu in fitting if gpu in self.shares or not self.supply.gpus >> gpu & 1)
        yield from (gpu.bit_length() - 1 for gpu in self._gpu_sets(1, box, scope, to_mask(fitting)))

    def _single_devices(
        self, kind: str, box: Box, scope: Domain, visible: int
    ) -> Iterator[tuple[int, int]]:
        """As (GPU, slice) masks. Of slices that are alike, one is offered."""
        if kind == GPU_OR_SLICE:
            yield from ((gpu, 0) for gpu in self._gpu_sets(1, box, scope))
        allowed, layout = self.supply.eligible, self.layout
        named = kind.startswith("mig-")
        for profile in [allowed.profiles.get(kind, 0)] if named else allowed.smallest_first:
            free = self.slices & scope.slices & profile & visible
            if parents := layout.gpus_under(free):
                best = self.picks.gpus(layout, parents, 1, self.cores & scope.cores, box.cores)
                for parent in (*mask_ids(best), *mask_ids(parents ^ best)):
                    for pieces in layout.alike(free & layout.slices_of[parent]):
                        yield 0, pieces & -pieces

    def _unified_memory(self) -> int:
        """What its GPUs take of the node's memory, beyond what it has in exclusive domains."""
        supply = self.supply
        taken = mask_ids((supply.gpus ^ self.gpus | to_mask(self.shares)) & self.layout.unified)
        wanted = self.load.box.total.get(MEMORY, 0)
        wanted += sum(self.shares.get(gpu) or supply.charge(gpu) for gpu in taken)
        if wanted > max(supply.stock.memory, 0):
            raise DeadEnd
        return max(wanted - self.memory, 0)

    def _result(self) -> Placement:
        supply, layout = self.supply, self.layout
        unified = layout.unified and self._unified_memory()
        slots = tuple([Slot._make(slot) for slot in self.slots])
        if self.load.exclusive:
            pools = tuple(sorted(item for item in layout.pools.items() if item[1]))
            devices = supply.cores, supply.gpus, supply.slices
            return Placement(*devices, (), supply.stock.memory, True, slots, pools)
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
        pools = self.load.pools
        if shares or unified:
            served = mask_ids(supply.eligible.through_mps & to_mask(self.shares) & ~gpus)
            clients = ((clients_of(gpu), self.clients[gpu]) for gpu in served)
            pools = added(pools, [(UNIFIED, unified), *clients])
        return Placement(cores, gpus, slices, shares, self.memory, False, slots, pools)
