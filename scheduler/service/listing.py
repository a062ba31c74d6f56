"""Nodes and their devices as the API lists them. A listing may be open to all, so it has no job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from skerry.jobspec import hostlist, idset
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.fleet.hub.hub import Overview
from skerry.scheduler.graph.source import ClusterSource, find_cluster
from skerry.scheduler.match.resources import GpuOutage, ReadOnlyResources, Resources
from skerry.scheduler.model.parts import unenforced
from skerry.scheduler.model.views import nodes as views


def survey(source: ClusterSource) -> views.ResourceListingView:
    """Return the listing that an idle daemon on this hardware would give."""
    found = find_cluster(source)
    resources = Resources(found.cluster)
    return of_nodes(list(node_views(resources)), resources, rehearsal=found.rehearsal)


def node_views(resources: ReadOnlyResources) -> Iterator[views.NodeView]:
    described: dict[int, views.NodeHardware] = {}  # nodes that are alike share their inventory
    for node in resources.cluster.nodes:
        if node.is_vacant:
            continue
        if resources.cores_out(node.rank) or node.rank in resources.ceded_memory:
            yield of_node(resources, node.rank)
            continue
        if id(node.inventory) not in described:
            described[id(node.inventory)] = describe(node.inventory)
        yield _node(resources, node.rank, described[id(node.inventory)])


def of_nodes(
    nodes: list[views.NodeView], resources: ReadOnlyResources, *, rehearsal: bool
) -> views.ResourceListingView:
    """Return the listing that holds the `node_views` of these resources."""
    warnings = _by_hosts({node["name"]: node["warnings"] for node in nodes})
    return {
        "rehearsal": rehearsal,
        "warnings": [*dict.fromkeys(nodes[0]["warnings"])] if len(nodes) == 1 else warnings,
        "totals": _totals(nodes),
        "pools": _shared_pools(resources),
        "nodes": nodes,
    }


def of_node(resources: ReadOnlyResources, rank: int) -> views.NodeView:
    """Return one node, without what it has lost or left to others since it was discovered."""
    inventory = resources.cluster.nodes[rank].inventory
    hardware = describe(replace(inventory, excluded=tuple(resources.exclusions(rank))))
    if gone := {cpu for each in resources.cores_out(rank) for cpu in each.cpus}:
        hardware["cpus"] = idset.encode(set(idset.decode(hardware["cpus"])) - gone)
    if clause := resources.memory_out(rank):
        hardware["memory"] = sum(inventory.numa_memory) - resources.state.outages.memory[rank]
        hardware["warnings"].append(clause)
    return _node(resources, rank, hardware)


def add_overview(listing: views.ResourceListingView, overview: Overview) -> None:
    """Add to the top instance's listing what each node enforces, and what it warns of."""
    own, agents, nodes = overview.own, overview.agents, listing["nodes"]
    listing["enforcement"] = own.enforcement
    listing["warnings"] += own.warnings
    if agents is not None:
        for node in nodes:
            facts = agents.get(node["rank"], own)
            node["rehearsal"], node["enforcement"] = facts.rehearsal, facts.enforcement
        if working := [node for node in nodes if node["cores"]["total"] and node["enforcement"]]:
            listing["enforcement"] = {kind: _everywhere(kind, working) for kind in own.enforcement}
        elif not nodes[0]["topology"]["groups"]:  # --head
            listing["enforcement"] = own.enforcement | unenforced("no node has joined yet")
        heard = (node for node in nodes if node["rank"] in agents and node["state"] != "down")
        listing["warnings"] += _by_hosts({n["name"]: agents[n["rank"]].warnings for n in heard})
    listing["warnings"] += overview.warnings


def _by_hosts(texts: Mapping[str, Iterable[str]]) -> list[str]:
    """Return each of the nodes' texts once, after the hostlist of those that have it."""
    names = defaultdict(list)
    for name, own in texts.items():
        for text in own:
            names[text].append(name)
    return [f"{hostlist.encode(hosts)}: {text}" for text, hosts in names.items()]


def _everywhere(kind: str, nodes: Sequence[views.NodeView]) -> views.Enforced:
    """Return how one kind of resource is enforced, which it is only if that holds on every node."""
    states = {node["name"]: each for node in nodes if (each := node["enforcement"].get(kind))}
    is_enforced = all(state["enforced"] for state in states.values())
    hows = {name: (s["how"],) for name, s in states.items() if s["enforced"] == is_enforced}
    is_alike = len(hows) == len(nodes) and len(set(hows.values())) == 1
    how = "; ".join(next(iter(hows.values())) if is_alike else _by_hosts(hows))
    return {"enforced": is_enforced, "how": how}


def _node(resources: ReadOnlyResources, rank: int, hardware: views.NodeHardware) -> views.NodeView:
    node, free = resources.cluster.nodes[rank], resources.state.free(rank)
    idle: views.DeviceState = "free"  # the state of a device that no job has
    why = None if node.inventory.cores else "it runs no jobs (--head)"
    node_state: views.NodeState = "up"
    if rank in resources.down:
        node_state, idle, why = "down", "down", resources.down[rank]
    elif rank in resources.drained:
        node_state, idle, why = "drained", "drained", resources.drained[rank]
    outages, shares = resources.gpu_outages(rank), dict(free.shares)
    gpus: list[views.GpuView] = []
    for gpu in hardware["gpus"]:
        outage = outages.get(gpu["id"])
        state, reason = _state(free.gpus >> gpu["id"] & 1, idle, outage)
        status: views.GpuStatus = {"state": state, "reason": reason}
        if gpu["mig_mode"] and not outage:
            status["state"] = "mig"
        elif gpu["id"] in shares:
            status = {"state": "shared", "reason": None, "memory_free": shares[gpu["id"]]}
        status["reason"] = status["reason"] or resources.why_gpu_busy(rank, gpu["uuid"] or "")
        gpus.append({**gpu, **status})
    slices: list[views.MigSliceView] = []
    for number, piece in enumerate(hardware["mig"]):
        state, reason = _state(free.slices >> number & 1, idle, outages.get(piece["gpu"]))
        slices.append({**piece, "state": state, "reason": reason})
    failed_cores, _ = resources.state.withdrawn(rank)
    return {
        "name": node.name,
        "rank": rank,
        "state": node_state,
        "reason": why,
        "properties": sorted(node.properties),
        "cores": {
            "total": len(node.inventory.cores) - failed_cores.bit_count(),
            "free": free.cores.bit_count() if idle == "free" else 0,
            "excluded": _count(hardware["excluded"], "core"),
        },
        "cpus": hardware["cpus"],
        "memory": hardware["memory"],
        "gpus": gpus,
        "mig": slices,
        "excluded": hardware["excluded"],
        "warnings": hardware["warnings"],
        "topology": hardware["topology"],
        "memory_free": free.memory if hardware["memory"] else None,
        "pools": [
            {"type": pool.type, "total": pool.amount, "free": left, "unit": pool.unit}
            for pool in node.pools
            for name, left in free.pools
            if name == pool.type
        ],
    }


def _state(
    is_free: int, idle: views.DeviceState, outage: GpuOutage | None
) -> tuple[views.DeviceState, str | None]:
    """Return a device's state, and the reason for it."""
    return (outage.state, outage.why) if outage else (idle if is_free else "allocated", None)


def _shared_pools(resources: ReadOnlyResources) -> list[views.SharedPoolView]:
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


def _totals(nodes: list[views.NodeView]) -> views.TotalsView:
    gpus = Counter(gpu["state"] for node in nodes for gpu in node["gpus"] if not gpu["mig_mode"])
    slices = Counter(piece["state"] for node in nodes for piece in node["mig"])
    return {
        "nodes": len(nodes),
        "cores": {
            "total": sum(node["cores"]["total"] for node in nodes),
            "free": sum(node["cores"]["free"] for node in nodes),
            "excluded": sum(node["cores"]["excluded"] for node in nodes),
        },
        "gpus": {
            "total": gpus.total(),
            "free": gpus["free"],
            "excluded": sum(_count(node["excluded"], "gpu") for node in nodes),
        },
        "mig": {"total": slices.total(), "free": slices["free"]},
    }


def _count(exclusions: list[views.ExclusionView], resource: str) -> int:
    return sum(each["count"] for each in exclusions if each["resource"] == resource)
