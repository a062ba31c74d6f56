"""What GET /v1/resources says of a cluster with agents, beyond what the core knows."""

from collections import defaultdict
from typing import Any

from skerry.jobspec import hostlist
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.parts import unenforced

Json = dict[str, Any]


def complete(body: Json, roll: NodeRegistry, cluster: Cluster, own_rehearsal: bool) -> None:
    """The body's `enforcement` is that of the daemon's own machine, and becomes that of all."""
    own = {"rehearsal": own_rehearsal, "enforcement": body["enforcement"]}
    warned: dict[str, list[str]] = defaultdict(list)
    for entry in body["nodes"]:
        member = roll.by_rank.get(entry["rank"])
        about = member.hardware if member else own
        entry |= {"rehearsal": about["rehearsal"], "enforcement": about["enforcement"]}
        if entry["state"] != "down":
            for warning in member.warnings if member else ():
                warned[warning].append(entry["name"])
    working = [each for each in body["nodes"] if each["cores"]["total"] and each["enforcement"]]
    if working:
        body["enforcement"] = {kind: _everywhere(kind, working) for kind in body["enforcement"]}
    elif not cluster.nodes[0].inventory.cores:
        body["enforcement"] |= unenforced("no node has joined yet")
    body["warnings"] += [f"{hostlist.encode(names)}: {text}" for text, names in warned.items()]


def _everywhere(kind: str, nodes: list[Json]) -> Json:
    """Enforced only if it is so on every node."""
    states = {
        node["name"]: node["enforcement"][kind] for node in nodes if kind in node["enforcement"]
    }
    is_enforced = all(state["enforced"] for state in states.values())
    names = defaultdict(list)
    for name, state in states.items():
        if state["enforced"] == is_enforced:
            names[state["how"]].append(name)
    hows = [
        how if len(hosts) == len(nodes) else f"{hostlist.encode(hosts)}: {how}"
        for how, hosts in names.items()
    ]
    return {"enforced": is_enforced, "how": "; ".join(hows)}
