"""The cluster's part of the config file.

[[node]]   defines nodes (with `topology` or `cores`), or adds to nodes that exist
[[rack]]   puts nodes in a rack
[pools]    amounts that belong to the whole cluster
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from skerry.jobspec import hostlist, limits, size
from skerry.jobspec.errors import likely, quote
from skerry.scheduler.graph import assembly, fields
from skerry.scheduler.graph.fields import field, located, optional
from skerry.scheduler.graph.jgf import devices
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.model.cluster import Cluster, ClusterError, Group, Node, Pool
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

CLUSTER_KEYS = ("node", "rack", "pools")

_GPU_KEYS = ("gpu-model", "gpu-memory", "gpu-vendor")
_NUMBER_KEYS = ("cores", "sockets", "numa-nodes", "memory", "gpus", *_GPU_KEYS)
_HARDWARE_KEYS = ("topology", *_NUMBER_KEYS)
_NODE_KEYS = ("hosts", "properties", "pools", *_HARDWARE_KEYS)
_RACK_KEYS = ("name", "hosts", "properties", "pools")
_EVERY_HOST = "*"
_NAMES_COMPARED = 1000  # for a suggestion, which is slow

_Table = dict[str, Any]
_Nodes = dict[str, Node]  # by name, in rank order

_count = fields.whole(1, assembly.MAX_PER_NODE)
_amount = fields.whole(0, limits.COUNT)


def defines_nodes(tables: Mapping[str, Any]) -> bool:
    """Return whether the file makes nodes up, and so describes a rehearsal."""
    return any(table.keys() & _HARDWARE_KEYS for _, table in _each(tables, "node", _NODE_KEYS))


def apply(
    cluster: Cluster | None,
    tables: Mapping[str, Any],
    base: Path,
    *,
    reserve_cpus: Collection[int] = (),
    use_isolated: bool = False,
) -> Cluster:
    """Return the cluster with the file's nodes after its own, and the file's racks and pools.

    Errors name the table and the key, but not the config file.
    """
    if cluster is not None and not tables.keys() & CLUSTER_KEYS:
        return cluster
    cluster = Cluster(()) if cluster is None else cluster
    nodes = {node.name: node for node in cluster.nodes}
    load = cache(partial(load_cluster, reserve_cpus=reserve_cpus, use_isolated=use_isolated))
    node_tables = list(_each(tables, "node", _NODE_KEYS))
    for where, table in node_tables:
        if table.keys() & _HARDWARE_KEYS:
            with located(where):
                _define(nodes, table, _machine(table, lambda name: load(base / name)))
    if not nodes:
        raise ClusterError("there are no nodes: give a [[node]] table 'cores' or 'topology'")
    for where, table in node_tables:
        with located(where):
            _add_to_nodes(nodes, table)
    for where, table in _each(tables, "rack", _RACK_KEYS):
        with located(where):
            _add_rack(nodes, table)
    pools = _overlaid(cluster.pools, optional(dict(tables), "pools", _pools, ()))
    return assembly.ranked(list(nodes.values()), name=cluster.name, pools=pools)


def _each(
    tables: Mapping[str, Any], key: str, known: Collection[str]
) -> Iterator[tuple[str, _Table]]:
    entries = tables.get(key, [])
    if not isinstance(entries, list):
        raise ClusterError(f"{key}: expected [[{key}]] tables, with double brackets")
    for number, table in enumerate(entries, start=1):
        where = f"[[{key}]] number {number}"
        with located(where):
            fields.refuse_unknown(table, known)
        yield where, table


def _machine(table: _Table, load: Callable[[Path], Cluster]) -> Node:
    if "topology" not in table:
        if "cores" not in table:
            raise ClusterError("hardware keys define new nodes, which need 'cores' or 'topology'")
        return Node("", 0, _spelt_out(table))
    for key in filter(table.__contains__, _NUMBER_KEYS):
        raise ClusterError(f"{key}: the topology file says that already, so leave one of them out")
    recorded = field(table, "topology", lambda name: load(_path(name))).nodes
    if len(recorded) > 1:
        raise ClusterError(f"topology: expected one machine, but the file has {len(recorded):,}")
    return replace(recorded[0], ancestors=())


def _path(value: Any) -> Path:
    return Path(os.path.expanduser(fields.text(value)))  # noqa: PTH111 (Path's raises on ~nobody)


def _define(nodes: _Nodes, table: _Table, machine: Node) -> None:
    names = field(table, "hosts", _names)
    assembly.check_node_count(len(nodes) + len(names))
    for name in names:
        if name == _EVERY_HOST:
            raise ClusterError("hosts: '*' picks nodes that exist, so it cannot name new ones")
        if name in nodes:
            raise ClusterError(
                f"hosts: there is already a node named {quote(name)}; to add to it, leave out "
                "the hardware keys"
            )
        nodes[name] = replace(machine, name=name)


def _names(value: Any) -> list[str]:
    names = hostlist.decode(",".join(fields.texts(value)))
    if not names:
        raise fields.unexpected(value, 'a hostlist, such as "node[0-3]"')
    return [assembly.name(name) for name in names]


def _existing(nodes: _Nodes, value: Any) -> list[str]:
    names = _names(value)
    if names == [_EVERY_HOST]:
        return list(nodes)
    for name in names:
        if name not in nodes:
            near = likely(name, islice(nodes, _NAMES_COMPARED))
            hint = f"did you mean {near!r}? " if near else ""
            known = quote(hostlist.encode(nodes))
            raise ClusterError(f"no node is named {quote(name)}; {hint}the nodes are {known}")
    return names


def _add_to_nodes(nodes: _Nodes, table: _Table) -> None:
    properties = optional(table, "properties", assembly.properties, frozenset())
    pools = optional(table, "pools", _pools, ())
    for name in field(table, "hosts", partial(_existing, nodes)):
        node = nodes[name]
        overlaid = _overlaid(node.pools, pools)
        nodes[name] = replace(node, properties=node.properties | properties, pools=overlaid)


def _add_rack(nodes: _Nodes, table: _Table) -> None:
    """Put nodes in a rack, which may exist already from a graph or an earlier table."""
    name = field(table, "name", assembly.name)
    if name in nodes:
        raise ClusterError(f"name: {quote(name)} is a node's name")
    properties = optional(table, "properties", assembly.properties, frozenset())
    pools = optional(table, "pools", _pools, ())
    members = [node for node in nodes.values() if _is_in(node, name)]
    ancestors = members[0].ancestors if members else (Group("rack", name),)
    ancestors = ancestors[: 1 + [group.name for group in ancestors].index(name)]
    if "hosts" in table or not members:
        hosts = field(table, "hosts", partial(_existing, nodes))
        for node in (nodes[host] for host in hosts if not _is_in(nodes[host], name)):
            if node.ancestors:
                where = f"{node.ancestors[-1].type} {quote(node.ancestors[-1].name)}"
                raise ClusterError(f"hosts: {node.name} is already in the {where}")
            members.append(replace(node, ancestors=ancestors))
    for node in members:
        groups = tuple(
            group._replace(pools=_overlaid(group.pools, pools)) if group.name == name else group
            for group in node.ancestors
        )
        nodes[node.name] = replace(node, properties=node.properties | properties, ancestors=groups)


def _is_in(node: Node, rack: str) -> bool:
    return any(group.name == rack for group in node.ancestors)


def _pools(value: Any) -> tuple[Pool, ...]:
    pools = []
    for key in fields.mapping(value):
        if assembly.is_built_in(key):
            raise ClusterError(f"{quote(key)} is one of Skerry's own resource types, so not a pool")
        pools.append(field(value, assembly.name(key), partial(_pool, key)))
    return tuple(pools)


def _pool(pool_type: str, value: Any) -> Pool:
    if isinstance(value, dict):
        fields.refuse_unknown(value, ("amount", "unit"))
        unit = optional(value, "unit", fields.text, None)
        return Pool(pool_type, field(value, "amount", _amount), unit or None)
    if isinstance(value, str):
        return Pool(pool_type, *size.in_whole_units(assembly.amount_of_bytes(value)))
    return Pool(pool_type, _amount(value))


def _overlaid(pools: Iterable[Pool], given: Iterable[Pool]) -> tuple[Pool, ...]:
    """Lay the given pools over the others. A pool replaces one of its type; 0 removes it."""
    return assembly.summed({pool.type: pool for pool in (*pools, *given)}.values())


def _spelt_out(table: _Table) -> Inventory:
    """Return the machine that a table gives in numbers, spread evenly over its domains."""
    count = field(table, "cores", _count)
    sockets = optional(table, "sockets", _count, 1)
    numas = optional(table, "numa-nodes", _count, sockets)
    for key, domains in (("sockets", sockets), ("numa-nodes", numas)):
        if count % domains:
            raise ClusterError(f"{key}: {count} cores do not divide evenly among {domains}")
    if max(sockets, numas) % min(sockets, numas):
        raise ClusterError(f"numa-nodes: {numas} do not line up with {sockets} sockets")
    cores = tuple(
        Core(core, (core,), core * sockets // count, core * numas // count) for core in range(count)
    )
    memory = optional(table, "memory", assembly.amount_of_bytes, 0)
    sizes = tuple((memory + numa) // numas for numa in range(numas)) if memory else ()
    return Inventory(cores, _gpus(table, count, max(sockets, numas)), sizes)


def _gpus(table: _Table, cores: int, domains: int) -> tuple[Gpu, ...]:
    count = optional(table, "gpus", fields.whole(0, assembly.MAX_PER_NODE), None)
    if count is None:
        for key in filter(table.__contains__, _GPU_KEYS):
            raise ClusterError(f"{key}: say how many GPUs there are, with 'gpus'")
        return ()
    vendor = optional(table, "gpu-vendor", devices.vendor, None) or "nvidia"
    model = optional(table, "gpu-model", fields.text, None)
    memory = optional(table, "gpu-memory", assembly.amount_of_bytes, None)
    width = cores // domains
    near = [tuple(range(first, first + width)) for first in range(0, cores, width)]
    return tuple(
        Gpu(gpu, vendor, gpu, model=model, memory=memory, near_cores=near[gpu * domains // count])
        for gpu in range(count)
    )
