"""An allocation as users see it: a job's `placement`, and its R."""

from collections.abc import Sequence
from functools import lru_cache

from skerry.jobspec import idset, rset
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.views.jobs import GrantedGpuView, GrantedSliceView, PlacementView
from skerry.scheduler.node.launch.layout import task_counts


def describe(jobspec: Jobspec, allocation: Allocation, cluster: Cluster) -> list[PlacementView]:
    """Return what the job has on each of its nodes."""
    nodes = [cluster.nodes[grant.rank] for grant in allocation.grants]
    tasks = task_counts(jobspec, allocation, nodes)
    entries, likeness = list[PlacementView](), None
    for grant, node, count in zip(allocation.grants, nodes, tasks, strict=True):
        # A wide job has the same of many nodes that are alike.
        before, likeness = likeness, (id(node.inventory), node.properties, grant[1:], count)
        if likeness == before:
            entries.append({**entries[-1], "node": node.name, "rank": grant.rank})
        else:
            entries.append(_describe_grant(grant, node, count))
    return entries


def to_r(
    placement: Sequence[PlacementView], nslots: int, start: float, expiration: float | None
) -> rset.ResourceSet:
    """Return a placement as Flux's R, which has no word for a MIG slice."""
    nodes = []
    for entry in placement:
        cores = idset.decode_mask(entry["cores"])
        gpus = idset.to_mask(gpu["id"] for gpu in entry["gpus"])
        properties = frozenset(entry.get("properties", ()))
        nodes.append(rset.RNode(entry["rank"], entry["node"], cores, gpus, properties))
    return rset.encode(nodes, nslots=nslots, starttime=start, expiration=expiration or 0)


def _describe_grant(grant: Grant, node: Node, tasks: int) -> PlacementView:
    cores = node.inventory.cores
    entry: PlacementView = {
        "node": node.name,
        "rank": grant.rank,
        "tasks": tasks,
        "cores": idset.encode_mask(grant.cores),
        "cpus": _cpu_list(tuple([cores[core].cpus for core in idset.mask_ids(grant.cores)])),
        "gpus": _gpus(grant, node) if grant.gpus or grant.gpu_shares else [],
        "mig": _slices(grant, node) if grant.slices else [],
    }
    if grant.memory:
        entry["memory"] = grant.memory
    if grant.exclusive:
        entry["exclusive"] = True
    # A name that starts with "+" is local to the instance (RFC 20).
    if node.properties and (shown := [name for name in node.properties if name[:1] != "+"]):
        entry["properties"] = sorted(shown)
    return entry


@lru_cache(maxsize=4096)
def _cpu_list(threads_by_core: Sequence[Sequence[int]]) -> str:
    return idset.encode(cpu for threads in threads_by_core for cpu in threads)


def _gpus(grant: Grant, node: Node) -> list[GrantedGpuView]:
    shares, views = dict(grant.gpu_shares), list[GrantedGpuView]()
    for gpu in node.inventory.gpus:
        if grant.gpus >> gpu.id & 1 or gpu.id in shares:
            views.append({"id": gpu.id, "uuid": gpu.uuid, "pci_bus_id": gpu.pci_bus_id})
            if gpu.id in shares:
                views[-1]["share"] = shares[gpu.id]
    return views


def _slices(grant: Grant, node: Node) -> list[GrantedSliceView]:
    return [
        {"uuid": mig.uuid, "profile": mig.profile, "gpu": gpu.id}
        for number, (gpu, mig) in enumerate(node.inventory.slices)
        if grant.slices >> number & 1
    ]
