"""What every description of a cluster shares: its limits, its names, and how nodes get ranks."""

import gc
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from skerry.jobspec import idset, limits, size
from skerry.jobspec.constraint import check_property_name
from skerry.jobspec.errors import FormatError, quote
from skerry.scheduler.graph import fields
from skerry.scheduler.model.cluster import Cluster, ClusterError, Node, Pool
from skerry.scheduler.model.inventory import Inventory

MAX_NODES = 100_000  # nine times the largest machine that Flux runs
MAX_PER_NODE = limits.CPU_NUMBER + 1  # cores, or GPUs
MAX_BYTES = 1 << 60  # so that a size fits in 64 bits

_NAME = re.compile(rf"[^\s\[\],/]{{1,{limits.NAME_LENGTH}}}")
_BUILT_IN = re.compile("cluster|rack|node|slot|socket|numanode|core|memory|gpu(-memory)?|mig(-.*)?")


def name(value: Any) -> str:
    """Return a valid name. Names go into paths, hostlists and URLs."""
    if not _NAME.fullmatch(fields.text(value)):
        wanted = f"a name of 1 to {limits.NAME_LENGTH} characters with no space or any of / , [ ]"
        raise fields.unexpected(value, wanted)
    return str(value)


def properties(value: Any) -> frozenset[str]:
    names = fields.texts(value)
    for each in names:
        check_property_name(each)
    return frozenset(names)


def amount_of_bytes(value: Any) -> int:
    if not isinstance(value, str):
        raise fields.unexpected(value, 'a size with its unit, such as "64GB"')
    if not 0 < (amount := size.parse(value)) <= MAX_BYTES:
        raise fields.unexpected(value, f"a size above 0 and up to {size.describe(MAX_BYTES)}")
    return amount


def is_built_in(resource_type: str) -> bool:
    """Return whether a jobspec gives this type a meaning of its own, so that it is no pool.

    A near miss, such as "GPUs", counts too: as a pool it would hide the mistake.
    """
    plain = unicodedata.normalize("NFKC", resource_type).lower().rstrip("s.")
    return bool(_BUILT_IN.fullmatch(plain))


def summed(pools: Iterable[Pool]) -> tuple[Pool, ...]:
    """Return one pool of each type, in order of type."""
    totals: dict[str, Pool] = {}
    for pool in pools:
        totals[pool.type] = _sum(totals[pool.type], pool) if pool.type in totals else pool
    for pool in totals.values():
        if pool.amount > limits.COUNT:
            raise ClusterError(f"the {pool.type} pools exceed the limit of {limits.COUNT:,}")
    return tuple(pool for _, pool in sorted(totals.items()) if pool.amount)


def _sum(one: Pool, other: Pool) -> Pool:
    if one.unit == other.unit:
        return one._replace(amount=one.amount + other.amount)
    try:
        total = sum(pool.amount * size.unit_bytes(pool.unit) for pool in (one, other))
    except FormatError:
        units = " and ".join(quote(pool.unit or "") for pool in (one, other))
        raise ClusterError(f"{one.type} pools in {units} cannot be added up") from None
    return Pool(one.type, *size.in_whole_units(total))


def renumbering(core_ids: Sequence[int]) -> tuple[str, ...]:
    """Return the warning that is due if a file's ascending core ids are not the logical ones."""
    if not core_ids:
        raise ClusterError("it has no cores")
    if core_ids[-1] == len(core_ids) - 1:
        return ()
    given, logical = idset.encode(core_ids), idset.encode(range(len(core_ids)))
    return (f"the file's cores {given} are numbered {logical} here, and shown as CPUs {given}",)


def check_node_count(count: int) -> None:
    if not count:
        raise ClusterError("it describes no nodes")
    if count > MAX_NODES:
        raise ClusterError(f"{count:,} nodes are more than the limit of {MAX_NODES:,}")


def ranked(
    nodes: Sequence[Node],
    *,
    name: str = "cluster",
    pools: Iterable[Pool] = (),
    warnings: Sequence[str] = (),
) -> Cluster:
    """Return the cluster, ranked from 0 in the order given. Equal inventories become one object."""
    check_node_count(len(nodes))
    # Flux's test instances run several ranks on one host, but a name must pick out one node.
    hosts = Counter(node.name for node in nodes)
    if len(hosts) < len(nodes):
        warnings = (*warnings, "the file repeats host names, so those nodes are named HOST-RANK")
    by_value: dict[Inventory, Inventory] = {}
    by_object: dict[int, Inventory] = {}  # hashing an inventory visits every core
    placed = []
    for rank, node in enumerate(nodes):
        if (inventory := by_object.get(id(node.inventory))) is None:
            inventory = replace(node.inventory, warnings=(*node.inventory.warnings, *warnings))
            inventory = by_object[id(node.inventory)] = by_value.setdefault(inventory, inventory)
        unique = node.name if hosts[node.name] == 1 else f"{node.name}-{rank}"
        placed.append(replace(node, name=unique, rank=rank, inventory=inventory))
    return Cluster(placed, name=name, pools=pools)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take most of the time of a large JGF file."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
