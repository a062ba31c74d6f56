"""How much an allocation amounts to, for caps, fair order and usage."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.chunk import Single
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory

ROUNDING = 1e-6  # of sums of fractions of GPUs
_REMEMBERED = 2048


class Size(NamedTuple):
    """The amounts that caps count."""

    jobs: int = 0
    cores: int = 0
    gpus: float = 0  # a slice or a share counts as its fraction of the GPU's memory
    nodes: int = 0


class Sizes:
    """Measures requests and allocations on one instance's cluster."""

    def __init__(self, resources: ReadOnlyResources) -> None:
        self._resources = resources
        self.forget()

    def forget(self) -> None:
        """Start anew, since the cluster has changed."""
        self.least: Callable[[Request], Size] = lru_cache(_REMEMBERED)(self._least)
        self.floor: Callable[[Request], Size] = lru_cache(_REMEMBERED)(self._floor)
        self._total: Size | None = None

    @property
    def total(self) -> Size:
        if self._total is None:
            inventories = [node.inventory for node in self._resources.cluster.nodes]
            cores = sum(len(inventory.cores) for inventory in inventories)
            self._total = Size(0, cores, sum(len(inventory.gpus) for inventory in inventories))
        return self._total

    def of(self, request: Request, allocation: Allocation) -> Size:
        return size_of(allocation, self._resources.cluster, len(request.members) or 1)

    def fraction(self, size: Size) -> float:
        """Return the fraction of the cluster's cores or of its GPUs, whichever is more."""
        total = self._total or self.total
        # Adding 16 rounds off the low bits, so that sums of fractions are exact in any order.
        return max(size.cores / (total.cores or 1), size.gpus / (total.gpus or 1)) + 16 - 16

    def _least(self, request: Request) -> Size:
        """Return the size of what the request would get of the empty cluster."""
        return self.of(request, self._resources.matcher.least(request) or Allocation(()))

    def _floor(self, request: Request) -> Size:
        """Return cores and GPUs that the request cannot do with fewer of, on any nodes."""
        matcher = self._resources.matcher
        compiled = matcher.compile(request)
        if not isinstance(compiled, CompiledRequest) or not isinstance(compiled.least, Single):
            return Size()
        unit, count = compiled.least.chunk.unit, compiled.least.count.min
        cores = unit.cores
        if unit.exclusive:
            cores = max(cores, min(len(n.inventory.cores) for n in self._resources.cluster.nodes))
        return Size(1, count * cores, 0 if matcher.mig_as_gpu else count * unit.gpus)


def at_least(request: Request) -> Request:
    """Return the request with every range fixed at its least."""

    def fixed(resource: Resource) -> Resource:
        least, children = resource.count.min, tuple(map(fixed, resource.children))
        return resource._replace(count=Count(least, least), children=children)

    return request._replace(resources=tuple(map(fixed, request.resources)))


def size_of(allocation: Allocation, cluster: Cluster, jobs: int = 1) -> Size:
    cores = 0
    gpus: float = 0
    for grant in allocation.grants:
        cores += grant.cores.bit_count()
        gpus += grant.gpus.bit_count()
        if grant.slices or grant.gpu_shares:
            gpus += _fractions(grant, cluster.nodes[grant.rank].inventory)
    return Size(jobs, cores, gpus, len(allocation.grants))


def _fractions(grant: Grant, inventory: Inventory) -> float:
    shares = dict(grant.gpu_shares)
    total = sum(shares.get(gpu.id, 0) / gpu.memory for gpu in inventory.gpus if gpu.memory)
    for number, (gpu, mig) in enumerate(inventory.slices):
        if grant.slices >> number & 1:
            known = mig.memory and gpu.memory and mig.memory / gpu.memory
            total += known or 1 / len(gpu.slices)
    return total
