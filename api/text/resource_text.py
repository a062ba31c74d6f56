"""The resource listing in words and tables, for the daemon and the command line alike."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from skerry.api.text import columns, counted, printable
from skerry.jobspec import hostlist, size

if TYPE_CHECKING:
    from skerry.scheduler.model.views import nodes as views
    from skerry.scheduler.model.views.nodes import NodeView, ResourceListingView

    Device = views.GpuView | views.MigSliceView

REHEARSAL_NOTICE = "Rehearsal: these nodes are simulated; jobs are not pinned or contained."


def render_node_states(nodes: list[NodeView]) -> str:
    lines = [f"{_names(same)} {_node_state(same[0])}" for same in _grouped(nodes, _node_state)]
    return _page(lines, [])


def render_resources(listing: ResourceListingView) -> str:
    tables = details(listing["nodes"], enforcement(listing))
    return _page([*heading(listing), "", *tables], listing["warnings"])


def heading(listing: ResourceListingView) -> list[str]:
    notice, nodes = REHEARSAL_NOTICE, listing["nodes"]
    if listing["rehearsal"] and not all(node.get("rehearsal", True) for node in nodes):
        names = _names([node for node in nodes if node["rehearsal"]])
        notice = f"Rehearsal: simulated nodes ({names}) run jobs that are not pinned or contained."
    return [notice, *_totals(listing)] if listing["rehearsal"] else list(_totals(listing))


def details(nodes: list[NodeView], enforced: Iterable[Sequence[str]] = ()) -> list[str]:
    """Return escaped tables: one for each kind of node, and one of what is `enforced`."""
    lines = []
    for alike in kinds_of(nodes):
        title = _names(alike) + (f" ({len(alike):,} nodes)" if len(alike) > 1 else "")
        lines += ["", title, *(f"  {line}" for line in columns(_node_rows(alike)))]
    if rows := list(enforced):
        lines += ["", "Enforcement", *(f"  {line}" for line in columns(rows))]
    return list(map(printable, lines[1:]))


def kinds_of(nodes: list[NodeView]) -> Iterable[list[NodeView]]:
    """Group the nodes by their hardware."""
    return _grouped(nodes, _hardware)


def render_nodes(nodes: list[NodeView]) -> str:
    warnings = dict.fromkeys(warning for node in nodes for warning in node["warnings"])
    return _page(details(nodes), list(warnings))


def _page(lines: list[str], warnings: list[str]) -> str:
    if warnings:
        lines = [*lines, "", *(f"warning: {warning}" for warning in warnings)]
    return "".join(f"{printable(line)}\n" for line in lines)


def enforcement(listing: ResourceListingView) -> Iterator[tuple[str, str, str]]:
    """Yield, for each kind of resource, its label, whether grants of it are enforced, and how."""
    if "enforcement" not in listing or listing["rehearsal"]:
        return
    has_gpus = any(node["gpus"] for node in listing["nodes"])
    for kind, entry in listing["enforcement"].items():
        if has_gpus or kind not in ("gpus", "shares"):
            label = {"cpus": "CPUs", "gpus": "GPUs", "shares": "GPU shares"}.get(kind, kind)
            yield label, "enforced" if entry["enforced"] else "not enforced", entry["how"]


def _totals(listing: ResourceListingView) -> Iterator[str]:
    totals = listing["totals"]
    states = Counter(node["state"] for node in listing["nodes"] if node["state"] != "up")
    unavailable = ", ".join(f"{count:,} {state}" for state, count in states.items())
    amounts = [_amount(totals["cores"], "core"), _amount(totals["gpus"], "GPU")]
    if totals["mig"]["total"]:
        amounts.append(_amount({**totals["mig"], "excluded": 0}, "MIG slice"))
    nodes = counted(totals["nodes"], "node") + (f" ({unavailable})" if unavailable else "")
    yield f"{nodes}: {', '.join(amounts)}"
    for pool in listing["pools"]:
        yield f"{pool['type']} in {pool['in']}: {pool_use([pool])}"
    if policies := listing.get("policies"):
        yield f"Policies: match {policies['match']}, queue {policies['queue']}"


def _amount(amount: views.CountWithExcludedView, noun: str) -> str:
    excluded = amount["excluded"]
    if not amount["total"]:
        return f"no usable {noun}s ({excluded:,} excluded)" if excluded else f"no {noun}s"
    free = f"{amount['free']:,} of {counted(amount['total'], noun)} free"
    return f"{free} ({excluded:,} more excluded)" if excluded else free


def _names(nodes: list[NodeView]) -> str:
    return hostlist.encode(node["name"] for node in nodes)


def _grouped(
    nodes: list[NodeView], key: Callable[[NodeView], Hashable]
) -> Iterable[list[NodeView]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return groups.values()


def _hardware(node: NodeView) -> Hashable:
    """Return what nodes must share to be listed together: not state, load or serial numbers."""
    return (
        node["cores"]["total"],
        node["cpus"],
        tuple((gpu["id"], gpu["model"], gpu["pci_bus_id"]) for gpu in node["gpus"]),
        tuple(tuple(link.values()) for gpu in node["gpus"] for link in gpu["links"]),
        tuple((piece["gpu"], piece["profile"]) for piece in node["mig"]),
        tuple(pool["type"] for pool in node["pools"]),
        tuple(map(exclusion_text, node["excluded"])),
    )


def _node_rows(alike: list[NodeView]) -> Iterator[tuple[str, str]]:
    first = alike[0]
    for nodes in _grouped(alike, _node_state):
        yield "state", _node_state(nodes[0]) + _which(nodes, among=alike)
    for nodes in _grouped(alike, _properties):
        if properties := _properties(nodes[0]):
            yield "properties", properties + _which(nodes, among=alike)
    free = sum(node["cores"]["free"] for node in alike)
    total = first["cores"]["total"]
    cpus = f"{total} on each node, CPUs" if len(alike) > 1 else "CPUs"
    yield "cores", f"{free:,} of {total * len(alike):,} free; {cpus} {first['cpus'] or 'none'}"
    if first["memory"]:
        sizes = [node["memory"] or 0 for node in alike]  # They often differ by a few megabytes.
        yield "memory", " to ".join(dict.fromkeys(map(size.describe, (min(sizes), max(sizes)))))
    for same in zip(*(node["pools"] for node in alike), strict=True):
        yield same[0]["type"], pool_use(same)
    yield from _device_rows(alike)
    yield from _gpu_reasons(alike)
    for number, line in enumerate(_peer_matrix(first["gpus"])):
        yield "" if number else "peer links", line
    for exclusion in first["excluded"]:
        yield "excluded", exclusion_text(exclusion)
        if exclusion["advice"]:
            yield "", exclusion["advice"]


def pool_use(pools: Sequence[views.PoolView]) -> str:
    free, total = sum(pool["free"] for pool in pools), sum(pool["total"] for pool in pools)
    unit = f" {pools[0]['unit']}" if pools[0]["unit"] else ""
    return f"{free:,} of {total:,}{unit} free"


def _which(nodes: list[NodeView], among: list[NodeView]) -> str:
    return f" ({_names(nodes)})" if len(nodes) < len(among) else ""


def _node_state(node: NodeView) -> str:
    return f"{node['state']}: {node['reason']}" if node["reason"] else node["state"]


def _properties(node: NodeView) -> str:
    return ", ".join(node["properties"])


def _device_rows(alike: list[NodeView]) -> Iterable[tuple[str, str]]:
    labels, rows = [], []
    for same in zip(*(node["gpus"] for node in alike), strict=True):
        gpu = same[0]
        labels.append(f"GPU {gpu['id']}")
        rows.append((gpu["model"] or "unknown model", gpu["pci_bus_id"] or "", *_details(same)))
    for same in zip(*(node["mig"] for node in alike), strict=True):
        labels.append("MIG slice")
        rows.append((same[0]["profile"], f"on GPU {same[0]['gpu']}", *_details(same)))
    return zip(labels, columns(rows), strict=True)


def _details(same: Sequence[Device]) -> tuple[str, str, str]:
    """Return a device's memory, state and UUID; for the same device on many nodes, a tally."""
    memory = size.describe(same[0]["memory"]) if same[0]["memory"] else ""
    if len(same) == 1:
        return memory, _device_state(same[0]), same[0]["uuid"] or ""
    states = Counter(device["state"] for device in same)
    return memory, ", ".join(f"{count:,} {state}" for state, count in sorted(states.items())), ""


def _device_state(device: Device) -> str:
    state: str = device["state"]
    if device["state"] == "shared":
        state += f", {size.describe(device['memory_free'])} free"
    return f"{state}, exclusive-process" if device.get("exclusive_process") else state


def _gpu_reasons(alike: list[NodeView]) -> Iterator[tuple[str, str]]:
    nodes = defaultdict(list)
    for node in alike:
        for gpu in node["gpus"]:
            if gpu["reason"]:
                nodes[withheld_as(gpu), gpu["id"], gpu["reason"]].append(node)
    for (state, id, reason), same in nodes.items():
        yield state, f"GPU {id}: {reason}{_which(same, among=alike)}"


def _peer_matrix(gpus: list[views.GpuView]) -> list[str]:
    """Return the speeds from each row's GPU to each column's. Unlinked pairs talk over PCIe."""
    if not any(gpu["links"] for gpu in gpus):
        return []
    ids = [gpu["id"] for gpu in gpus]
    rows = [["GB/s", *(f"to {peer}" for peer in ids)]]
    for gpu in gpus:
        speeds = {link["gpu"]: f"{link['bandwidth'] / 1000:g}" for link in gpu["links"]}
        cells = ("." if peer == gpu["id"] else speeds.get(peer, "PCIe") for peer in ids)
        rows.append([f"GPU {gpu['id']}", *cells])
    return columns(rows)


def exclusion_text(exclusion: views.ExclusionView) -> str:
    noun = {"core": "core", "cpu": "CPU", "gpu": "GPU", "mig": "MIG slice"}[exclusion["resource"]]
    what = counted(exclusion["count"], noun)
    if cpus := exclusion["cpus"]:
        what += f" ({cpus})" if noun == "CPU" else f" (CPUs {cpus})"
    if devices := exclusion["devices"]:
        what += f" ({', '.join(devices)})"
    return f"{what}: {exclusion['why']}"


def whole_gpus(node: NodeView) -> list[views.GpuView]:
    """Return the node's GPUs that are not cut into MIG slices."""
    return [gpu for gpu in node["gpus"] if not gpu["mig_mode"]]


def withheld_as(gpu: views.GpuView) -> str:
    """Return the word that goes with a GPU's `reason`."""
    return "drained" if gpu["state"] == "drained" else "busy"
