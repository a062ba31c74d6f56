"""How much an allocation amounts to, for caps, fair order and usage."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory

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
        self._totals: tuple[int, int] | None = None  # cores and GPUs

    def of(self, request: Request, allocation: Allocation) -> Size:
        return size_of(allocation, self._resources.cluster, len(request.members) or 1)

    def fraction(self, size: Size) -> float:
        """Return the fraction of the cluster's cores or of its GPUs, whichever is more."""
        if self._totals is None:
            inventories = [node.inventory for node in self._resources.cluster.nodes]
            cores = sum(len(inventory.cores) for inventory in inventories)
            self._totals = cores or 1, sum(len(inventory.gpus) for inventory in inventories) or 1
        # Adding 16 rounds off the low bits, so that sums of fractions are exact in any order.
        return max(size.cores / self._totals[0], size.gpus / self._totals[1]) + 16 - 16

    def _least(self, request: Request) -> Size:
        """Return the size of what the request would get of the empty cluster."""
        return self.of(request, self._resources.matcher.least(request) or Allocation(()))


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
