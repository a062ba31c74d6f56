"""The body of GET /v1/resources. It may be open to anyone, so it says nothing about jobs."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from skerry.jobspec import hostlist, idset
from skerry.scheduler.discovery.listing import describe
from skerry.scheduler.match.resources import GpuOutage, Resources
from skerry.scheduler.match.state import Free
from skerry.scheduler.queue.backfill import BackfillScheduler

Json = dict[str, Any]


def of_planner(planner: BackfillScheduler, *, rehearsal: bool) -> Json:
    policies = {"match": planner.resources.matcher.policy, "queue": planner.view.policy}
    return of_resources(planner.resources, rehearsal=rehearsal) | {"policies": policies}


def of_resources(resources: Resources, *, rehearsal: bool) -> Json:
    described: dict[int, Json] = {}  # nodes that are alike share their inventory
    nodes = []
    for node in resources.cluster.nodes:
        if node.is_vacant:
            continue
        if resources.cores_out(node.rank) or node.rank in resources.ceded_memory:
            nodes.append(node_entry(resources, node.rank))
            continue
        if id(node.inventory) not in described:
            described[id(node.inventory)] = describe(node.inventory)
        nodes.append(_node_entry(resources, node.rank, described[id(node.inventory)]))
    return {
        "rehearsal": rehearsal,
        "warnings": _warnings(nodes),
        "totals": _totals(nodes),
        "pools": _shared_pools(resources),
        "nodes": nodes,
    }


def node_entry(resources: Resources, rank: int) -> Json:
    inventory = resources.cluster.nodes[rank].inventory
    described = describe(replace(inventory, excluded=tuple(resources.exclusions(rank))))
    if gone := {cpu for each in resources.cores_out(rank) for cpu in each.cpus}:
        described["cpus"] = idset.encode(set(idset.decode(described["cpus"])) - gone)
    if clause := resources.memory_out(rank):
        described["memory"] -= resources.state.outages.memory[rank]
        described["warnings"].append(clause)
    return _node_entry(resources, rank, described)


def _node_entry(resources: Resources, rank: int, described: Json) -> Json:
    node, free = resources.cluster.nodes[rank], resources.state.free(rank)
    state, why = "up", None
    if rank in resources.down:
        state, why = "down", resources.down[rank]
    elif rank in resources.drained:
        state, why = "drained", resources.drained[rank]
    elif not node.inventory.cores:
        why = "it runs no jobs (--head)"
    idle = "free" if state == "up" else state
    failed_cores, _ = resources.state.withdrawn(rank)
    outages = resources.gpu_outages(rank)
    gpus = [gpu | _gpu_use(gpu, free, idle, outages.get(gpu["id"])) for gpu in described["gpus"]]
    for gpu in gpus:
        gpu["reason"] = gpu["reason"] or resources.why_gpu_busy(rank, gpu["uuid"])
    return {
        "name": node.name,
        "rank": rank,
        "state": state,
        "reason": why,
        "properties": sorted(node.properties),
        "cores": {
            "total": len(node.inventory.cores) - failed_cores.bit_count(),
            "free": free.cores.bit_count() if state == "up" else 0,
            "excluded": _excluded(described, "core"),
        },
        **described,
        "memory_free": free.memory if described["memory"] else None,
        "gpus": gpus,
        "mig": [
            piece | _use(free.slices >> number & 1, idle, outages.get(piece["gpu"]))
            for number, piece in enumerate(described["mig"])
        ],
        "pools": [
            {"type": pool.type, "total": pool.amount, "free": left, "unit": pool.unit}
            for pool in node.pools
            for name, left in free.pools
            if name == pool.type
        ],
    }


def _gpu_use(gpu: Json, free: Free, idle: str, outage: GpuOutage | None) -> Json:
    if gpu["mig_mode"] and not outage:
        return {"state": "mig", "reason": None}
    for shared, room in free.shares:
        if shared == gpu["id"]:
            return {"state": "shared", "reason": None, "memory_free": room}
    return _use(free.gpus >> gpu["id"] & 1, idle, outage)


def _use(is_free: int, idle: str, outage: GpuOutage | None) -> Json:
    if outage:
        return {"state": outage.state, "reason": outage.why}
    return {"state": idle if is_free else "allocated", "reason": None}


def _shared_pools(resources: Resources) -> list[Json]:
    left = resources.state.free_pools()
    return [
        {
            "type": pool.type,
            "in": region.group.name,
            "total": pool.amount,
            "free": left[f"{region.path}:{pool.type}"],
            "unit": pool.unit,
        }
        for region in resources.cluster.regions
        for pool in region.group.pools
    ]


def _totals(nodes: list[Json]) -> Json:
    gpus = Counter(gpu["state"] for node in nodes for gpu in node["gpus"] if not gpu["mig_mode"])
    slices = Counter(piece["state"] for node in nodes for piece in node["mig"])
    return {
        "nodes": len(nodes),
        "cores": {
            key: sum(node["cores"][key] for node in nodes) for key in ("total", "free", "excluded")
        },
        "gpus": {
            "total": gpus.total(),
            "free": gpus["free"],
            "excluded": sum(_excluded(node, "gpu") for node in nodes),
        },
        "mig": {"total": slices.total(), "free": slices["free"]},
    }


def _excluded(node: Json, resource: str) -> int:
    return sum(each["count"] for each in node["excluded"] if each["resource"] == resource)


def _warnings(nodes: list[Json]) -> list[str]:
    names = defaultdict(list)
    for node in nodes:
        for warning in node["warnings"]:
            names[warning].append(node["name"])
    if len(nodes) == 1:
        return list(names)
    return [f"{hostlist.encode(hosts)}: {warning}" for warning, hosts in names.items()]
