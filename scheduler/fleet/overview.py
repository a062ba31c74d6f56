"""What GET /v1/resources says of a cluster with agents, beyond what the core knows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from skerry.jobspec import hostlist, idset
from skerry.scheduler.fleet.roll import Roll
from skerry.scheduler.graph.cluster import Cluster, Node
from skerry.scheduler.node.interface import unenforced
from skerry.scheduler.node.mps import boot_id

Json = dict[str, Any]


def complete(body: Json, roll: Roll, cluster: Cluster, own_rehearsal: bool) -> None:
    """The body's `enforcement` is that of the daemon's own machine, and becomes that of all."""
    own = {"rehearsal": own_rehearsal, "enforcement": body["enforcement"], "boot": boot_id()}
    warned: dict[str, list[str]] = defaultdict(list)
    machines: dict[str, list[Node]] = defaultdict(list)
    for entry in body["nodes"]:
        member = roll.by_rank.get(entry["rank"])
        about = member.hardware if member else own
        entry |= {"rehearsal": about["rehearsal"], "enforcement": about["enforcement"]}
        if entry["state"] != "down":
            for warning in member.warnings if member else ():
                warned[warning].append(entry["name"])
            if not about["rehearsal"]:
                machines[about["boot"]].append(cluster.nodes[entry["rank"]])
    working = [each for each in body["nodes"] if each["cores"]["total"] and each["enforcement"]]
    if working:
        body["enforcement"] = {kind: _everywhere(kind, working) for kind in body["enforcement"]}
    elif not cluster.nodes[0].inventory.cores:
        body["enforcement"] |= unenforced("no node has joined yet")
    body["warnings"] += [f"{hostlist.encode(names)}: {text}" for text, names in warned.items()]
    body["warnings"] += [text for nodes in machines.values() for text in _overlaps(nodes)]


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


def _overlaps(nodes: list[Node]) -> Iterator[str]:
    """Of nodes on one machine, as containers that are scaled without a cpuset each."""
    offers: dict[int | str, list[Node]] = defaultdict(list)
    for node in nodes if len(nodes) > 1 else ():
        for core in node.inventory.cores:
            for cpu in core.cpus:
                offers[cpu].append(node)
        for gpu in node.inventory.gpus:
            for uuid in [piece.uuid for piece in gpu.slices] or ([gpu.uuid] if gpu.uuid else []):
                offers[uuid].append(node)
    if shared := {what: by for what, by in offers.items() if len(by) > 1}:
        names = hostlist.encode({node.name: None for by in shared.values() for node in by})
        cpus = idset.encode(what for what in shared if isinstance(what, int))
        gpus = [what for what in shared if isinstance(what, str)]
        what = " and ".join([f"CPUs {cpus}"] * bool(cpus) + [", ".join(gpus)] * bool(gpus))
        yield (
            f"{names} are on one machine and offer the same {what}, so their jobs may share "
            "them; give each its own cpuset and GPUs"
        )
