"""A node's graph compiled to masks, and which of its GPUs and slices a request may have."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import permutations, takewhile
from typing import NamedTuple

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.jobspec.model import GpuFilter
from skerry.scheduler.model.allocation import UNIFIED, clients_of
from skerry.scheduler.model.cluster import NODE, Shape, Vertex
from skerry.scheduler.model.inventory import MPS_CLIENTS, Gpu, MigSlice

DOMAIN_TYPES = ("socket", "numanode")
_GB = 2**30
_NAMED_SIZE = re.compile(r"([0-9]{1,4}) ?gb", re.IGNORECASE)
_LARGEST_GDDR = 48 * _GB  # larger cards have HBM, whose error correction costs no capacity


class Domain(NamedTuple):
    """A socket, NUMA node or node, with all that is below it."""

    type: str
    cores: int
    gpus: int  # those in MIG mode too
    slices: int
    memory: int

    def contains(self, other: "Domain") -> bool:
        return not other.cores & ~self.cores

    def within(self, cores: int, gpus: int, slices: int) -> "Domain":
        masks = self.cores & cores, self.gpus & gpus, self.slices & slices
        return Domain(self.type, *masks, self.memory)


class NodeTopology:
    """The masks and distances that all nodes of one shape share."""

    def __init__(self, shape: Shape) -> None:
        self._graph = shape.graph
        inventory = shape.inventory
        self.gpu: dict[int, Gpu] = {gpu.id: gpu for gpu in inventory.gpus}
        self.slice = inventory.slices
        self.cores = (1 << len(inventory.cores)) - 1
        self.gpus = to_mask(gpu.id for gpu in inventory.gpus if not gpu.mig_mode)
        self.slices = (1 << len(self.slice)) - 1
        self.one_slice_per_process = inventory.one_slice_per_process
        self._split = _split_instances(self.slice)
        self.memory = sum(inventory.numa_memory)
        self.pools: dict[str, int] = {}
        for pool in shape.pools:
            self.pools[pool.type] = self.pools.get(pool.type, 0) + pool.amount
        self.unified = to_mask(gpu.id for gpu in inventory.gpus if gpu.unified_memory)
        # The pools, with those that come with GPUs.
        self.sizes = self.pools | {clients_of(gpu): MPS_CLIENTS for gpu in self.gpu}
        if self.unified:
            self.sizes[UNIFIED] = self.memory
        self.node = Domain("node", self.cores, to_mask(self.gpu), self.slices, self.memory)
        self.slices_of = {gpu: self._below(("gpu", gpu), "mig") for gpu in self.gpu}
        self.near = {gpu: self._below(("gpu", gpu), "core") or self.cores for gpu in self.gpu}
        self.domains = {kind: self._domains(kind, inventory.numa_memory) for kind in DOMAIN_TYPES}
        # Smallest first. Where sockets and NUMA nodes coincide, one level does for both.
        levels = {tuple(each.cores for each in level): level for level in self.domains.values()}
        self.levels = sorted(levels.values(), key=len, reverse=True)
        self.smallest_domains = {domain.cores for domain in self.levels[0]}
        self.neighbourhoods = [self._around(cores) for cores in dict.fromkeys(self.near.values())]
        self._paths = {gpu: self._pcie_path(("gpu", gpu)) for gpu in self.gpu}

    @cached_property
    def bandwidth(self) -> dict[tuple[int, int], int]:
        edge, pairs = self._graph.get_edge_data, permutations(self.gpu, 2)
        return {(a, b): int(edge(("gpu", a), ("gpu", b), {}).get("bandwidth", 0)) for a, b in pairs}

    @cached_property
    def distance(self) -> dict[tuple[int, int], int]:
        return {pair: self._distance(*pair) for pair in permutations(self.gpu, 2)}

    @cached_property
    def situation(self) -> dict[int, tuple[int, ...]]:
        """For each GPU, all that decides which slots of a request can have it."""
        domains = [domain for level in self.domains.values() for domain in level]
        return {
            gpu: (self.near[gpu], self.unified >> gpu & 1, *(d.gpus >> gpu & 1 for d in domains))
            for gpu in self.gpu
        }

    def slices_on(self, gpus: int) -> int:
        return sum(self.slices_of.get(gpu, 0) for gpu in mask_ids(gpus)) if self.slices else 0

    def gpus_under(self, slices: int) -> int:
        return to_mask(gpu for gpu, own in self.slices_of.items() if own & slices)

    def visible_beside(self, gpus: int, slices: int) -> int:
        """Return the slices that CUDA would still show to a process that has these devices."""
        if self.one_slice_per_process and gpus | slices:
            return 0
        return self.slices ^ sum(instance for instance in self._split if instance & slices)

    def instances_in(self, slices: int) -> int:
        """Return how many GPU instances the slices belong to."""
        unsplit = slices & ~sum(self._split)
        return unsplit.bit_count() + sum(bool(slices & instance) for instance in self._split)

    def alike(self, slices: int) -> list[int]:
        """Group slices of one profile on one GPU by GPU instance, the emptiest first."""
        groups = [slices & ~sum(self._split), *(slices & instance for instance in self._split)]
        return sorted(filter(None, groups), key=int.bit_count, reverse=True)

    def _distance(self, gpu: int, peer: int) -> int:
        """Score two GPUs by the PCIe hops, and much more by the domains, between them."""
        ours, theirs = self._paths[gpu], self._paths[peer]
        pairs = zip(ours, theirs, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        both = self.near[gpu] | self.near[peer]
        crossed = sum(all(both & ~each.cores for each in level) for level in self.levels)
        return 100 * crossed + len(ours) + len(theirs) - 2 * shared

    def _below(self, vertex: Vertex, kind: str) -> int:
        return to_mask(int(number) for found, number in self._graph[vertex] if found == kind)

    def _domains(self, kind: str, numa_memory: Sequence[int]) -> list[Domain]:
        domains = []
        for vertex in sorted(vertex for vertex in self._graph if vertex[0] == kind):
            cores, gpus = self._below(vertex, "core"), self._below(vertex, "gpu")
            memory = sum(self._memory_of(cores, numa_memory))
            domains.append(Domain(kind, cores, gpus, self.slices_on(gpus), memory))
        return domains

    def _memory_of(self, cores: int, numa_memory: Sequence[int]) -> Iterable[int]:
        """Yield the cores' fraction of each NUMA node's memory, which sockets may share."""
        for number, size in enumerate(numa_memory):
            if ("numanode", number) in self._graph:
                own = self._below(("numanode", number), "core")
                yield size * (own & cores).bit_count() // own.bit_count()

    def _around(self, cores: int) -> Domain:
        gpus = to_mask(gpu for gpu, near in self.near.items() if not cores & ~near)
        return Domain("neighbourhood", cores, gpus, self.slices_on(gpus), self.memory)

    def _pcie_path(self, vertex: Vertex) -> list[Vertex]:
        path: list[Vertex] = []
        while vertex != NODE and vertex not in path:
            path.append(vertex)
            parents = self._graph.pred[vertex].items()
            vertex = next((parent for parent, edge in parents if edge["kind"] == "pcie"), NODE)
        return path[::-1]


def _split_instances(slices: Sequence[tuple[Gpu, MigSlice]]) -> list[int]:
    """Return the slices of each GPU instance that has several compute instances."""
    instances: dict[tuple[int, int], int] = {}
    for number, (gpu, mig) in enumerate(slices):
        if mig.gpu_instance is not None:
            key = gpu.id, mig.gpu_instance
            instances[key] = instances.get(key, 0) | 1 << number
    return [mask for mask in instances.values() if mask.bit_count() > 1]


class Eligible(NamedTuple):
    """The GPUs and slices of a node that pass a request's filter."""

    gpus: int
    shareable: int
    through_mps: int  # those of `shareable` whose shares are an MPS server's clients
    slices: int
    profiles: dict[str, int]  # such as "mig-1g.10gb" -> those of `slices` that have it
    smallest_first: tuple[int, ...]  # the masks in `profiles`


@lru_cache(maxsize=1024)
def eligible(topo: NodeTopology, wanted: GpuFilter | None, mps: bool) -> Eligible:
    model, least = wanted or GpuFilter()
    named = (gpu for gpu in topo.gpu.values() if not gpu.mig_mode and _is_model(gpu, model))
    gpus = [gpu for gpu in named if _advertised(gpu.model, gpu.memory) >= least]
    profiles: dict[str, int] = {}
    by_size = sorted(enumerate(topo.slice), key=lambda item: slice_size(item[1][1]))
    for number, (gpu, mig) in by_size:
        if _is_model(gpu, model) and _advertised(mig.profile, mig.memory) >= least:
            name = f"mig-{mig.profile}"
            profiles[name] = profiles.get(name, 0) | 1 << number
    shareable = [gpu for gpu in gpus if gpu.memory and (mps or not gpu.exclusive_process)]
    return Eligible(
        to_mask(gpu.id for gpu in gpus),
        to_mask(gpu.id for gpu in shareable),
        to_mask(gpu.id for gpu in shareable if mps and gpu.vendor == "nvidia"),
        sum(profiles.values()),
        profiles,
        tuple(profiles.values()),
    )


@lru_cache(maxsize=256)
def slice_size(mig: MigSlice) -> int:
    """Return a key that orders slices by memory, and then by compute units."""
    compute = re.match(r"[0-9]", mig.profile)
    return _advertised(mig.profile, mig.memory) // _GB * 10 + int(compute[0] if compute else 0)


def _advertised(name: str | None, reported: int | None) -> int:
    """Return the size on the box. Drivers report less: an "80GB" H100 has 81,559 MiB."""
    size = _round_up(reported or 0, _GB)
    named = _NAMED_SIZE.search(name or "")
    # The 480GB in a GH200's name is its CPU's memory.
    if named and (not reported or int(named[1]) * _GB < 1.25 * size):
        return max(size, int(named[1]) * _GB)
    # Error correction takes a sixteenth of GDDR memory: a "24GB" A10 has 23,028 MiB.
    raw = (reported or 0) * 16 // 15
    nominal = _round_up(raw, 8 * _GB)
    return nominal if nominal <= _LARGEST_GDDR and raw >= 0.98 * nominal else size


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _is_model(gpu: Gpu, model: str | None) -> bool:
    """Return whether the model is part of the name. "A10" is not an A100, nor "H200" a GH200."""
    if model is None:
        return True
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(_plain(model))}(?![0-9])", _plain(gpu.model)))


def _plain(name: str | None) -> str:
    return re.sub(r"[\s_-]+", " ", (name or "").lower()).strip()
