"""How much an allocation amounts to, for caps, fair order and usage."""

from collections.abc import Callable
from copy import copy
from functools import cache, lru_cache, partial
from math import ceil
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.footprint import Form, Reading
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.request import CORE, DEVICE, GPU, MIG
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory

ROUNDING = 1e-6  # of sums of fractions of GPUs
GRAIN = 2**20  # Bounds are in whole parts of a job, core or GPU, which has so many.
_REMEMBERED = 2048
_UNBOUNDED = 2**60
Bounds = tuple[tuple[int, int, int], tuple[int, int, int]]  # the least and the most


class Size(NamedTuple):
    """The amounts that caps count."""

    jobs: int = 0
    cores: int = 0
    gpus: float = 0  # a slice or a share counts as its fraction of the GPU's memory
    nodes: int = 0


_shared_size = lru_cache(_REMEMBERED, typed=True)(Size)  # Each running job keeps its size.


class _Extremes(NamedTuple):
    """The least and the most that a cluster's nodes and GPUs have."""

    cores: tuple[int, int]
    gpus: tuple[int, int]
    gpu_memory: tuple[int, int]


class Sizes:
    """Measures requests and allocations on one instance's cluster."""

    def __init__(self, resources: ReadOnlyResources) -> None:
        self._resources = resources
        self.forget()

    def forget(self) -> None:
        """Start anew, since the cluster has changed."""
        # These caches are of that one cluster, so copies may go on sharing them.
        matcher = self._resources.matcher
        self.least = lru_cache(_REMEMBERED)(partial(_least, matcher))
        extremes = cache(partial(_extremes_of, matcher.cluster))
        self._bounds_of = lru_cache(_REMEMBERED)(partial(_bounds, extremes))
        self._total: Size | None = None

    def copy(self, resources: ReadOnlyResources) -> "Sizes":
        """Return the same measures, for a copy of the resources that keeps the present cluster."""
        twin = copy(self)
        twin._resources = resources
        return twin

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

    def bounds(self, reading: Reading) -> Bounds:
        """Return jobs, cores and GPUs between which `least` lies, in grains, with no match made."""
        shares = [size for (kind, _), size in reading.sizes.items() if kind == "gpu-memory"] or [0]
        return self._bounds_of(reading.form, min(shares), max(shares))


def _bounds(
    extremes_of: Callable[[], _Extremes], form: Form, smallest_share: int, largest_share: int
) -> Bounds:
    extremes = extremes_of()
    least_share = max(smallest_share * GRAIN // extremes.gpu_memory[1], 1)
    most_share = ceil(largest_share * GRAIN / extremes.gpu_memory[0])
    cores = most_cores = gpus = most_gpus = 0
    for each, is_exclusive, number in form.units:
        own, whole = each.get(CORE, 0) * GRAIN, each.get(GPU, 0) * GRAIN
        parts, shared = each.get(MIG, 0) + each.get(DEVICE, 0), each.get(("gpu-memory", 1), 0)
        cores += number * own
        gpus += number * (whole + parts + shared * (0 if is_exclusive else least_share))
        if is_exclusive:
            most_cores += number * extremes.cores[1] * GRAIN
            most_gpus += number * extremes.gpus[1] * GRAIN
        else:
            most_cores += number * own
            most_gpus += number * (whole + parts * GRAIN + shared * most_share)
    if form.amounts.get("idle"):
        nodes = form.amounts["nodes"] * GRAIN
        cores, gpus = max(cores, nodes * extremes.cores[0]), max(gpus, nodes * extremes.gpus[0])
    if not form.is_bounded:
        most_cores = most_gpus = _UNBOUNDED
    jobs = (len(form.bare.members) or 1) * GRAIN
    return (jobs, cores, gpus), (jobs, most_cores, most_gpus)


def _least(matcher: Matcher, request: Request) -> Size:
    """Return the size of what the request would get of the empty cluster."""
    allocation = matcher.least(request) or Allocation(())
    return size_of(allocation, matcher.cluster, len(request.members) or 1)


def _extremes_of(cluster: Cluster) -> _Extremes:
    inventories = [shape.inventory for shape in set(cluster.shapes) if shape.inventory.cores]
    cores = [len(each.cores) for each in inventories] or [0]
    whole = min((sum(not gpu.mig_mode for gpu in each.gpus) for each in inventories), default=0)
    gpus = max((len(each.gpus) for each in inventories), default=0)
    memory = [gpu.memory for each in inventories for gpu in each.gpus if gpu.memory] or [1]
    return _Extremes((min(cores), max(cores)), (whole, gpus), (min(memory), max(memory)))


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
    return _shared_size(jobs, cores, gpus, len(allocation.grants))


def _fractions(grant: Grant, inventory: Inventory) -> float:
    shares = dict(grant.gpu_shares)
    total = sum(shares.get(gpu.id, 0) / gpu.memory for gpu in inventory.gpus if gpu.memory)
    for number, (gpu, mig) in enumerate(inventory.slices):
        if grant.slices >> number & 1:
            known = mig.memory and gpu.memory and mig.memory / gpu.memory
            total += known or 1 / len(gpu.slices)
    return total
