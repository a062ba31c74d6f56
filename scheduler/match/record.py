"""An allocation as JSON data for the store, in names that outlast a change of hardware.

    {"version": 1, "pools": [[vertex, amount]], "nodes": [[names, grant]]}

Neighbouring nodes with equal grants share an entry. A grant has `cpus` (OS numbers) and, where
not empty, `gpus`, `mig`, `shares`, `memory`, `exclusive`, `pools` and `slots`. A GPU is its UUID,
else its PCI address, else its id; a slot is [label, cpus] or [label, cpus, gpus, mig].
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from skerry.jobspec.errors import FormatError
from skerry.jobspec.idset import decode_mask, encode_mask, mask_ids, to_mask
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.model.allocation import UNIFIED, Allocation, Grant, Restored, Slot, clients_of
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.inventory import Inventory

VERSION = 1


def to_record(allocation: Allocation, cluster: Cluster) -> dict[str, Any]:
    nodes: list[list[Any]] = []
    for grant in allocation.grants:
        node = cluster.nodes[grant.rank]
        written = _write(_Machine(node.inventory), grant[1:])
        if nodes and nodes[-1][1] == written:
            nodes[-1][0].append(node.name)
        else:
            nodes.append([[node.name], dict(written)])
    record = {"version": VERSION, "nodes": nodes}
    if allocation.pools:
        record["pools"] = [list(pool) for pool in allocation.pools]
    return record


def from_record(data: dict[str, Any], cluster: Cluster) -> Allocation:
    """Return whatever of a stored allocation this cluster has, which may be nothing."""
    if data["version"] != VERSION:
        stored = f"an allocation is stored in format {data['version']}"
        raise FormatError(f"{stored}, but this release reads {VERSION}")
    grants = [
        _read(written, cluster.nodes[rank])
        for names, written in data["nodes"]
        for rank in map(cluster.rank_of, names)
        if rank is not None
    ]
    homes = ClusterIndex.of(cluster).pool_homes.values()
    pools = [pool for pool in data.get("pools", ()) if any(pool[0] in each for each in homes)]
    return Restored(tuple(sorted(grants)), tuple((vertex, amount) for vertex, amount in pools))


class _Machine:
    """An inventory as a cache key, by identity: hashing a whole one is slow."""

    __slots__ = ("inventory",)

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    def __hash__(self) -> int:
        return id(self.inventory)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Machine) and self.inventory is other.inventory


@lru_cache(maxsize=2048)
def _write(machine: _Machine, fields: tuple[Any, ...]) -> dict[str, Any]:
    grant, inventory = Grant(0, *fields), machine.inventory
    gpus = {gpu.id: gpu.uuid or gpu.pci_bus_id or gpu.id for gpu in inventory.gpus}
    slices = [mig.uuid for _, mig in inventory.slices]

    def named(holder: Grant | Slot) -> list[Any]:
        return [
            encode_mask(to_mask(inventory.cpus_of(holder.cores))),
            [gpus[gpu] for gpu in mask_ids(holder.gpus)],
            [slices[number] for number in mask_ids(holder.slices)],
        ]

    cpus, whole, mig = named(grant)
    optional = {
        "gpus": whole,
        "mig": mig,
        "shares": [[gpus[gpu], size] for gpu, size in grant.gpu_shares],
        "memory": grant.memory,
        "exclusive": grant.exclusive,
        "pools": [list(pool) for pool in grant.pools],
        "slots": [[s.label, *named(s)[: 3 if s.gpus or s.slices else 1]] for s in grant.slots],
    }
    return {"cpus": cpus} | {key: value for key, value in optional.items() if value}


def _read(written: dict[str, Any], node: Node) -> Grant:
    inventory = node.inventory
    # Under any of its names, since a GPU has no UUID until its driver is loaded.
    gpus = {
        name: gpu.id
        for gpu in inventory.gpus
        for name in (gpu.id, gpu.pci_bus_id, gpu.uuid)
        if not gpu.mig_mode
    }
    slices = {mig.uuid: number for number, (_, mig) in enumerate(inventory.slices)}

    def found(
        cpus: str, whole: Iterable[str | int] = (), mig: Iterable[str] = ()
    ) -> tuple[int, int, int]:
        held = decode_mask(cpus)
        return (
            # By its first thread alone, so that no core can fall to two jobs.
            to_mask(core.id for core in inventory.cores if held >> core.cpus[0] & 1),
            to_mask(gpus[name] for name in whole if name in gpus),
            to_mask(slices[uuid] for uuid in mig if uuid in slices),
        )

    get = written.get
    pools = {UNIFIED, *(pool.type for pool in node.pools), *map(clients_of, gpus.values())}
    return Grant(
        node.rank,
        *found(written["cpus"], get("gpus", ()), get("mig", ())),
        tuple(sorted((gpus[name], size) for name, size in get("shares", ()) if name in gpus)),
        get("memory", 0),
        get("exclusive", False),
        tuple(Slot(label, *found(*held)) for label, *held in get("slots", ())),
        tuple((name, amount) for name, amount in get("pools", ()) if name in pools),
    )
