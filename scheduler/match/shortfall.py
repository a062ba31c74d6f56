"""Counts whether a node has enough of everything for a request and, if not, what it lacks."""

import sys
from typing import NamedTuple

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.request import (
    CORE,
    DEVICE,
    GPU,
    GPU_OR_SLICE,
    MEMORY,
    MIG,
    Amounts,
    MatchOptions,
    RequestVertex,
)
from skerry.scheduler.match.topology import Domain, NodeTopology, eligible
from skerry.scheduler.model.allocation import MPS_CLIENT, clients_of

_SLICES_PER_PROCESS = 64  # since driver R570


class Shortfall(NamedTuple):
    """Too little of one resource. Memory and GPU memory are in bytes.

    Where there is enough of everything but no arrangement works, the resource is "slot".
    """

    resource: str
    wanted: int
    available: int
    # Or socket, numanode, neighbourhood (the cores near a GPU), or process (as CUDA limits it).
    per: str = "node"


class Supply:
    """What a node's free resources offer to one request."""

    __slots__ = ("avail", "cores", "eligible", "gpus", "options", "slices", "topo")

    def __init__(self, avail: FreeResources, options: MatchOptions) -> None:
        self.avail, self.topo, self.options = avail, avail.topo, options
        self.eligible = eligible(avail.topo, options.gpu, options.mps)
        self.cores, self.gpus, self.slices = avail.offered()

    def of(self, key: tuple[str, int], domain: Domain) -> int:
        kind, size = key
        if kind == "core":
            return (self.cores & domain.cores).bit_count()
        if kind == "gpu":
            return (self.gpus & domain.gpus & self.eligible.gpus).bit_count()
        if kind == "memory":
            return max(min(self.avail.memory, domain.memory), 0)
        if kind == "gpu-memory":
            rooms = self.rooms(domain).items()
            return sum(min(room // size, self.clients_left(gpu)) for gpu, room in rooms)
        if kind == GPU_OR_SLICE:
            return self.of(GPU, domain) + self.of(MIG, domain)
        if kind == "mig" or kind.startswith("mig-"):
            return self._slices(kind, domain).bit_count()
        return max(self.avail.pool(kind), 0)

    def rooms(self, domain: Domain) -> dict[int, int]:
        """Return the bytes that shares can have on each GPU."""
        usable = self.eligible.shareable & domain.gpus
        rooms = {gpu: self.topo.gpu[gpu].memory or 0 for gpu in mask_ids(self.gpus & usable)}
        return rooms | {g: n for g, n in self.avail.room_in_shared().items() if usable >> g & 1}

    def shares_by_memory(self, size: int, domain: Domain) -> int:
        """Return how many shares would fit, if MPS took any number of clients."""
        shares = sum(room // size for room in self.rooms(domain).values())
        return min(shares, max(self.avail.memory, 0) // size) if self._is_unified() else shares

    def clients_left(self, gpu: int) -> int:
        if not self.eligible.through_mps >> gpu & 1:
            return sys.maxsize
        return max(self.avail.pool(clients_of(gpu)), 0)

    def charge(self, gpu: int) -> int:
        """Return what a whole GPU with unified memory takes of the node's memory."""
        asked = self.options.gpu.min_memory if self.options.gpu else 0
        return min(asked, self.topo.gpu[gpu].memory or 0)

    def copies(self, amounts: Amounts, domain: Domain) -> int:
        return min([self.of(key, domain) // amount for key, amount in amounts.items()], default=1)

    def is_idle(self, domain: Domain) -> bool:
        avail = self.avail
        held_gpus = domain.gpus & self.topo.gpus & ~avail.gpus
        held = domain.cores & ~avail.cores or held_gpus or domain.slices & ~avail.slices
        return not held and avail.memory >= avail.memory_of(domain)

    def shortfall(self, vertex: RequestVertex, domain: Domain) -> Shortfall | None:
        """Return what one such vertex lacks in the domain. None is no proof that it fits."""
        lacks, lacking = self._lacking(vertex.total, domain), None
        for key in lacks:
            if lacking is None or lacking.resource == "core":  # A missing GPU says more.
                lacking = lacks[key]
        if self.topo.unified and (not lacking or self._is_part_of_more(lacking)):
            lacking = self._lacking_unified(vertex.total) or lacking
        for bundle in vertex.bundles:
            lacking = lacking or self._hidden(bundle, domain)
        for inner, count in vertex.confined:
            lacking = lacking or self._too_few_places(inner, count, domain)
        return lacking

    def lacks(self, amounts: Amounts) -> dict[tuple[str, int], Shortfall]:
        """Return everything of which the node as a whole has too little."""
        found = self._lacking(amounts, self.topo.node)
        if self.topo.unified and (memory := self._lacking_unified(amounts)):
            found[MEMORY] = memory
        return found

    def places(self, vertex: RequestVertex, scope: Domain) -> list[tuple[Domain, int]]:
        """Return where a confined vertex can go, and how many of it."""
        domains = domains_for(vertex, self.topo, scope)
        if vertex.local:
            return [(domain, self.copies(vertex.total, domain)) for domain in domains]
        usable = [domain for domain in domains if not vertex.exclusive or self.is_idle(domain)]
        return [(domain, 1) for domain in usable if not self.shortfall(vertex, domain)]

    def _slices(self, kind: str, domain: Domain) -> int:
        fitting = self.eligible.slices if kind == "mig" else self.eligible.profiles.get(kind, 0)
        return self.slices & domain.slices & fitting

    def _hidden(self, bundle: Amounts, domain: Domain) -> Shortfall | None:
        """Return what the driver would hide from a process that had all of these devices."""
        if self.topo.one_slice_per_process:
            if bundle[MIG] > 1:
                return Shortfall("mig", bundle[MIG], 1, "process")
            return Shortfall("gpu", bundle.get(GPU, 1), 0, "process")
        for (kind, _), wanted in bundle.items():
            if kind.startswith("mig"):
                shown = self.topo.instances_in(self._slices(kind, domain))
                if wanted > (shown := min(shown, _SLICES_PER_PROCESS)):
                    return Shortfall(kind, wanted, shown, "process")
        return None

    def _lacking(self, amounts: Amounts, domain: Domain) -> dict[tuple[str, int], Shortfall]:
        lacks = {}
        for key, wanted in wanted_of(amounts).items():
            if (available := self.of(key, domain)) < wanted:
                lacks[key] = self._describe(key, wanted, available, domain)
        return lacks

    def _is_unified(self) -> bool:
        """Return whether every GPU that the request could have uses the node's memory."""
        return not self.eligible.gpus & ~self.topo.unified

    def _is_part_of_more(self, lacking: Shortfall) -> bool:
        """Return whether the lack is better told of the node's and the GPUs' memory as one."""
        if lacking.resource == "gpu-memory":
            return lacking.available > self.avail.memory
        return lacking.resource == "memory" and lacking.per == "node"

    def _lacking_unified(self, amounts: Amounts) -> Shortfall | None:
        if not self._is_unified():
            return None
        each = min(map(self.charge, mask_ids(self.eligible.gpus)), default=0)
        wanted = amounts.get(MEMORY, 0) + amounts.get(GPU, 0) * each
        wanted += sum(size * count for (_, size), count in amounts.items())
        available = max(self.avail.memory, 0)
        return Shortfall("memory", wanted, available) if wanted > available else None

    def _describe(self, key: tuple[str, int], wanted: int, found: int, domain: Domain) -> Shortfall:
        kind, size = key
        if kind == "gpu-memory":
            if (shares := self.shares_by_memory(size, domain)) >= wanted:
                return Shortfall(MPS_CLIENT, wanted, found, domain.type)
            found = shares * size or max(self.rooms(domain).values(), default=0)
            wanted *= size
        return Shortfall("gpu" if key == DEVICE else kind, wanted, found, domain.type)

    def _too_few_places(self, vertex: RequestVertex, count: int, scope: Domain) -> Shortfall | None:
        room = sum(capacity for _, capacity in self.places(vertex, scope))
        if room >= count:
            return None
        domains = domains_for(vertex, self.topo, scope)
        if not room:
            reasons = [self.shortfall(vertex, domain) for domain in domains]
            if reasons and all(reasons):
                return max(filter(None, reasons), key=lambda each: each.available / each.wanted)
        return Shortfall(vertex.type, count, room, scope.type)


def domains_for(vertex: RequestVertex, topo: NodeTopology, scope: Domain) -> list[Domain]:
    """Return the places in the scope, one of which a confined vertex must lie in."""
    if not vertex.local:
        return [each for each in topo.domains[vertex.type] if scope.contains(each)]
    domains = _local_domains(topo, vertex)
    if scope is topo.node:
        return domains
    masks = scope.cores, scope.gpus, scope.slices
    return [each.within(*masks) for each in domains if each.cores & scope.cores]


def wanted_of(amounts: Amounts) -> Amounts:
    """Return the amounts, with whole GPUs and slices also counted among the devices."""
    if DEVICE not in amounts:
        return amounts
    return amounts | {DEVICE: amounts[DEVICE] + amounts.get(GPU, 0) + amounts.get(MIG, 0)}


def _local_domains(topo: NodeTopology, slot: RequestVertex) -> list[Domain]:
    """Return where a slot with required locality may lie.

    With GPUs that is near them, or else in one NUMA node if the slot is too large. Without, it is
    in one NUMA node, or else in one socket.
    """
    if slot.needs_devices:
        cores, gpus = slot.total[CORE], slot.total.get(GPU, 0)
        numa = [each._replace(memory=topo.memory) for each in topo.domains["numanode"]]
        for domains in topo.neighbourhoods, numa:
            if any(d.cores.bit_count() >= cores and d.gpus.bit_count() >= gpus for d in domains):
                return domains
        return topo.neighbourhoods
    level: list[Domain] = []
    for level in topo.levels:
        if any(domain.cores.bit_count() >= slot.total[CORE] for domain in level):
            break
    return [domain._replace(memory=topo.memory) for domain in level]
