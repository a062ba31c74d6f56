"""What `--topology FILE [--nodes N]` means: copies of a recorded machine, or a whole cluster."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from skerry.jobspec import document, limits
from skerry.jobspec.errors import quote
from skerry.scheduler.discovery.machine import is_xml, read_topology
from skerry.scheduler.discovery.recording import inventory_from
from skerry.scheduler.graph import assembly, fields, rset
from skerry.scheduler.graph.fields import field, located, optional
from skerry.scheduler.graph.jgf import reader, tree
from skerry.scheduler.model.cluster import Cluster, ClusterError, Node
from skerry.scheduler.model.inventory import Inventory

MAX_FILE_BYTES = 512 << 20  # the JGF of 11,000 nodes of 96 cores takes a third of this

_EXPECTED = "expected hwloc XML, the JSON of `skerry discover --json`, JGF or R"
_CLUSTER_KEYS = ("nodes", "graph", "execution")
_MACHINE_KEYS = ("topology", "cpus")


@assembly.collector_paused()
def load_cluster(
    path: Path,
    *,
    nodes: int | None = None,
    reserve_cpus: Collection[int] = (),
    use_isolated: bool = False,
) -> Cluster:
    if nodes is not None:
        with located("--nodes"):
            fields.whole(1, assembly.MAX_NODES)(nodes)
    with located(str(path)):
        data = _read(path)
        parsed = {} if is_xml(data) else _parse(data)
        if (machine := _only_machine(parsed)) is not None:
            inventory = read_topology(data, reserve_cpus=reserve_cpus, use_isolated=use_isolated)
            cluster = Cluster([Node("node0", 0, inventory, _properties(machine))])
        elif reserve_cpus:
            raise ClusterError(
                "--reserve-cpus applies to a recorded machine, but this file describes a cluster: "
                "leave those cores out of the file instead"
            )
        elif "nodes" in parsed:
            cluster = _from_listing(parsed["nodes"])
        elif "execution" in parsed:
            cluster = rset.decode(parsed)
        else:
            cluster = reader.Reader(field(parsed, "graph", fields.mapping)).cluster()
        return cluster if nodes is None else _copies(cluster, nodes)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1) if path.stat().st_size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise ClusterError(f"cannot be read: {error.strerror}") from None
    if data is None or len(data) > MAX_FILE_BYTES:
        raise ClusterError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    return data


def _parse(data: bytes) -> dict[str, Any]:
    """Decode the file. A large cluster's graph is past the limit on a jobspec, and is JSON."""
    try:
        if len(data) <= limits.DOCUMENT_BYTES:
            parsed = document.read(data)
        else:
            parsed = json.loads(data, object_hook=tree.compact)
    except (ValueError, RecursionError) as error:
        raise ClusterError(f"{error}; {_EXPECTED}") from None
    if not isinstance(parsed, dict) or not parsed.keys() & {*_CLUSTER_KEYS, *_MACHINE_KEYS}:
        raise ClusterError(f"it describes no machine or cluster; {_EXPECTED}")
    return parsed


def _only_machine(parsed: dict[str, Any]) -> Any:
    """Return the only node of a listing, or the document if it is such a node; else None."""
    if not parsed.keys() & _CLUSTER_KEYS:
        return parsed
    entries = field(parsed, "nodes", fields.sequence) if "nodes" in parsed else []
    return fields.mapping(entries[0]) if len(entries) == 1 else None


def _from_listing(entries: list[Any]) -> Cluster:
    """Read a saved GET /v1/resources. What was busy, drained or down is free again."""
    assembly.check_node_count(len(entries))
    alike: dict[str, Inventory] = {}
    nodes = []
    for position, entry in enumerate(entries):
        with located(f"nodes[{position}]"):
            name = field(entry, "name", assembly.name)
        with located(f"node {quote(name)}"):
            rank = optional(entry, "rank", fields.whole(0, 1 << 63), position)
            hardware = repr(entry | {"name": None, "rank": None})
            if hardware not in alike:
                alike[hardware] = inventory_from(entry)
            nodes.append(Node(name, rank, alike[hardware], _properties(entry)))
    return assembly.ranked(sorted(nodes, key=lambda node: node.rank))


def _properties(entry: Any) -> frozenset[str]:
    return optional(entry, "properties", assembly.properties, frozenset())


def _copies(cluster: Cluster, count: int) -> Cluster:
    if len(cluster.nodes) > 1:
        raise ClusterError(
            f"--nodes makes copies of one machine, but this file describes {len(cluster.nodes):,}: "
            "leave --nodes out"
        )
    copies = (replace(cluster.nodes[0], name=f"node{rank}", rank=rank) for rank in range(count))
    return Cluster(copies, name=cluster.name, pools=cluster.pools)
