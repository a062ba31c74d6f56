"""A grant as a cluster of its own. Ranks and cores count from 0; GPUs and CPUs keep their names."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from skerry.scheduler.model.inventory import Gpu, Inventory


def subcluster(allocation: Allocation, cluster: Cluster) -> Cluster:
    amounts = dict(allocation.pools)
    inventories: dict[tuple[int, Grant], Inventory] = {}  # so that like nodes share one
    nodes = []
    for rank, grant in enumerate(allocation.grants):
        node = cluster.nodes[grant.rank]
        key = id(node.inventory), grant._replace(rank=0, slots=())
        if key not in inventories:
            inventories[key] = _inventory(grant, node.inventory)
        pools = _pools(node.pools, dict(grant.pools), "")
        groups = _groups(node, f"/{cluster.name}", amounts)
        nodes.append(Node(node.name, rank, inventories[key], node.properties, pools, groups))
    pools = _pools(cluster.pools, amounts, f"/{cluster.name}:")
    return Cluster(nodes, name=cluster.name, pools=pools)


def _groups(node: Node, path: str, amounts: Mapping[str, int]) -> tuple[Group, ...]:
    groups = []
    for group in node.ancestors:
        path = f"{path}/{group.name}"
        groups.append(group._replace(pools=_pools(group.pools, amounts, f"{path}:")))
    return tuple(groups)


def _pools(pools: tuple[Pool, ...], amounts: Mapping[str, int], prefix: str) -> tuple[Pool, ...]:
    by_name = {prefix + pool.type: pool for pool in pools}
    return tuple(pool._replace(amount=amounts[n]) for n, pool in by_name.items() if n in amounts)


def _inventory(grant: Grant, whole: Inventory) -> Inventory:
    held = [whole.cores[core] for core in mask_ids(grant.cores)]
    ids = {core.id: number for number, core in enumerate(held)}
    sockets = {old: new for new, old in enumerate(sorted({core.socket for core in held}))}
    numas = {old: new for new, old in enumerate(sorted({core.numa for core in held}))}
    memory = grant.node_memory  # Its jobs book their GPUs' unified memory again.
    domains = len(numas) if memory else 0
    return Inventory(
        tuple(replace(c, id=ids[c.id], socket=sockets[c.socket], numa=numas[c.numa]) for c in held),
        _gpus(grant, whole, ids),
        tuple((memory + numa) // domains for numa in range(domains)),
        nvidia_driver=whole.nvidia_driver,
    )


def _gpus(grant: Grant, whole: Inventory, core_ids: Mapping[int, int]) -> tuple[Gpu, ...]:
    shares, numbers, gpus = dict(grant.gpu_shares), count(), []
    for gpu in whole.gpus:
        slices = tuple(piece for piece in gpu.slices if grant.slices >> next(numbers) & 1)
        if slices or gpu.id in shares or grant.gpus >> gpu.id & 1:
            near = tuple(core_ids[core] for core in gpu.near_cores if core in core_ids)
            memory = shares.get(gpu.id, gpu.memory)
            gpus.append(replace(gpu, near_cores=near, memory=memory, slices=slices))
    kept = {gpu.id for gpu in gpus}
    return tuple(
        replace(gpu, links=tuple(link for link in gpu.links if link[0] in kept)) for gpu in gpus
    )
