"""A cluster as an inventory in R version 1, and back."""

from dataclasses import replace
from typing import Any

from skerry.jobspec import idset, rset
from skerry.jobspec.errors import quote
from skerry.scheduler.graph import assembly, fields
from skerry.scheduler.graph.fields import field, located
from skerry.scheduler.graph.jgf import reader as jgf_reader
from skerry.scheduler.model.cluster import Cluster, ClusterError, Node
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

_SHORTHAND = "fluxion:jgf_shorthand"  # a graph that leaves out what is inside whole nodes


def encode(cluster: Cluster) -> rset.ResourceSet:
    """Return the cluster as R. R has no word for a slice, so GPUs in MIG mode are left out."""
    masks = {shape: _masks(shape.inventory) for shape in set(cluster.shapes)}
    nodes = [
        rset.RNode(node.rank, node.name, *masks[shape], node.properties)
        for node, shape in zip(cluster.nodes, cluster.shapes, strict=True)
        if node.inventory.cores
    ]
    return rset.encode(nodes)


def _masks(inventory: Inventory) -> tuple[int, int]:
    whole_gpus = (gpu.id for gpu in inventory.gpus if not gpu.mig_mode)
    return (1 << len(inventory.cores)) - 1, idset.to_mask(whole_gpus)


def decode(document: dict[str, Any]) -> Cluster:
    match document.get("scheduling"):
        case {"graph": graph, **rest} if rest.get("writer") != _SHORTHAND:
            return _from_graph(graph, document)
    if "nodelist" not in field(document, "execution", fields.mapping):
        raise ClusterError('its nodes have no names: add "nodelist": ["node[0-3]"] to "execution"')
    listed = rset.decode(document).nodes
    assembly.check_node_count(len(listed))
    inventories: dict[tuple[int, int], Inventory] = {}
    nodes = []
    for rank, host, cores, gpus, properties in listed:
        with located(f"node {quote(host)}"):
            if (cores, gpus) not in inventories:
                inventories[cores, gpus] = _inventory(idset.mask_ids(cores), idset.mask_ids(gpus))
            names = assembly.properties(list(properties))
            nodes.append(Node(assembly.name(host), rank, inventories[cores, gpus], names))
    kinds = {key for entry in document["execution"]["R_lite"] for key in entry["children"]}
    others = sorted(kinds - {"core", "gpu"})
    warnings = [f"R gives no amount for {quote(key)}, so it is left out" for key in others]
    return assembly.ranked(nodes, warnings=warnings)


def _inventory(core_ids: list[int], gpu_ids: list[int]) -> Inventory:
    """Return a node whose cores count from 0, and whose GPUs keep their ids, as in Flux."""
    return Inventory(
        cores=tuple(Core(core, (given,), socket=0, numa=0) for core, given in enumerate(core_ids)),
        gpus=tuple(Gpu(gpu, "nvidia", gpu) for gpu in gpu_ids),
        warnings=assembly.renumbering(core_ids),
    )


def _from_graph(graph: Any, document: dict[str, Any]) -> Cluster:
    with located("scheduling"):
        reader = jgf_reader.Reader(graph)
    # Older files have no nodelist, and resource-query writes no ranks if its graph has none.
    match document["execution"]:
        case {"nodelist": _, "R_lite": [{"rank": _}, *_]}:
            _add_execution(reader, rset.decode(document))
    return reader.cluster()


def _add_execution(reader: jgf_reader.Reader, execution: rset.RSet) -> None:
    """Add the properties, such as those of queues, that Flux keeps outside the graph."""
    by_rank = {(node.rank, node.hostname): node for node in execution.nodes}
    by_host = {node.hostname: node for node in execution.nodes}
    agree = len(reader.nodes) == len(execution.nodes)
    for position, node in enumerate(reader.nodes):
        listed = by_rank.get((node.rank, node.name)) or by_host.get(node.name)
        if listed:
            properties = node.properties | assembly.properties(list(listed.properties))
            reader.nodes[position] = replace(node, properties=properties)
        if not listed or listed.cores.bit_count() != len(node.inventory.cores):
            agree = False
    if not agree:
        reader.warnings.append("R_lite and the graph differ in nodes or cores; the graph is used")
