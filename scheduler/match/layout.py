"""A shape's graph, compiled to masks."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import permutations, takewhile
from typing import NamedTuple

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.model.allocation import UNIFIED, clients_of
from skerry.scheduler.model.inventory import MPS_CLIENTS, Gpu, MigSlice
from skerry.scheduler.model.shape import NODE, Shape, Vertex

DOMAIN_TYPES = ("socket", "numanode")


class Domain(NamedTuple):
    """A part of a node, and all that is below it."""

    type: str
    cores: int
    gpus: int  # those in MIG mode too
    slices: int
    memory: int

    def contains(self, other: "Domain") -> bool:
        return not other.cores & ~self.cores


class Layout:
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
        return {pair: self._bandwidth(*pair) for pair in permutations(self.gpu, 2)}

    @cached_property
    def distance(self) -> dict[tuple[int, int], int]:
        return {pair: self._distance(*pair) for pair in permutations(self.gpu, 2)}

    def slices_on(self, gpus: int) -> int:
        return sum(self.slices_of.get(gpu, 0) for gpu in mask_ids(gpus)) if self.slices else 0

    def gpus_under(self, slices: int) -> int:
        return to_mask(gpu for gpu, own in self.slices_of.items() if own & slices)

    def visible_beside(self, gpus: int, slices: int) -> int:
        """The slices that CUDA would still show to a process that has these devices."""
        if self.one_slice_per_process and gpus | slices:
            return 0
        return self.slices ^ sum(instance for instance in self._split if instance & slices)

    def instances_in(self, slices: int) -> int:
        """How many GPU instances they belong to."""
        unsplit = slices & ~sum(self._split)
        return unsplit.bit_count() + sum(bool(slices & instance) for instance in self._split)

    def alike(self, slices: int) -> list[int]:
        """Divides slices of one profile on one GPU. The emptiest GPU instance comes first."""
        groups = [slices & ~sum(self._split), *(slices & instance for instance in self._split)]
        return sorted(filter(None, groups), key=int.bit_count, reverse=True)

    def _bandwidth(self, gpu: int, peer: int) -> int:
        link = self._graph.get_edge_data(("gpu", gpu), ("gpu", peer), {})
        return int(link.get("bandwidth", 0))

    def _distance(self, gpu: int, peer: int) -> int:
        """Grows with the PCIe hops between two GPUs, and much more with each domain crossed."""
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
            memory = sum(self._memory_share(cores, numa_memory))
            domains.append(Domain(kind, cores, gpus, self.slices_on(gpus), memory))
        return domains

    def _memory_share(self, cores: int, numa_memory: Sequence[int]) -> Iterable[int]:
        """Sockets that share a NUMA node divide its memory by their cores."""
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
    """The slices of each GPU instance that has several compute instances."""
    instances: dict[tuple[int, int], int] = {}
    for number, (gpu, piece) in enumerate(slices):
        if piece.gpu_instance is not None:
            key = gpu.id, piece.gpu_instance
            instances[key] = instances.get(key, 0) | 1 << number
    return [mask for mask in instances.values() if mask.bit_count() > 1]
