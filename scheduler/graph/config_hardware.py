"""The machine that a `[[node]]` table spells out in plain numbers."""

from typing import Any

from skerry.scheduler.graph import assembly, fields, jgf_devices
from skerry.scheduler.graph.fields import field, optional
from skerry.scheduler.model.cluster import ClusterError
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

_GPU_KEYS = ("gpu-model", "gpu-memory", "gpu-vendor")
KEYS = ("cores", "sockets", "numa-nodes", "memory", "gpus", *_GPU_KEYS)

_count = fields.whole(1, assembly.MAX_PER_NODE)


def read(table: dict[str, Any]) -> Inventory:
    """Everything is spread evenly, and in order, over the sockets and NUMA nodes."""
    count = field(table, "cores", _count)
    sockets = optional(table, "sockets", _count, 1)
    numas = optional(table, "numa-nodes", _count, sockets)
    for key, parts in (("sockets", sockets), ("numa-nodes", numas)):
        if count % parts:
            raise ClusterError(f"{key}: {count} cores do not divide evenly among {parts}")
    if max(sockets, numas) % min(sockets, numas):
        raise ClusterError(f"numa-nodes: {numas} do not line up with {sockets} sockets")
    cores = tuple(
        Core(core, (core,), core * sockets // count, core * numas // count) for core in range(count)
    )
    memory = optional(table, "memory", assembly.amount_of_bytes, 0)
    shares = tuple((memory + numa) // numas for numa in range(numas)) if memory else ()
    return Inventory(cores, _gpus(table, count, max(sockets, numas)), shares)


def _gpus(table: dict[str, Any], cores: int, parts: int) -> tuple[Gpu, ...]:
    count = optional(table, "gpus", fields.whole(0, assembly.MAX_PER_NODE), None)
    if count is None:
        for key in filter(table.__contains__, _GPU_KEYS):
            raise ClusterError(f"{key}: say how many GPUs there are, with 'gpus'")
        return ()
    vendor = optional(table, "gpu-vendor", jgf_devices.vendor, None) or "nvidia"
    model = optional(table, "gpu-model", fields.text, None)
    memory = optional(table, "gpu-memory", assembly.amount_of_bytes, None)
    width = cores // parts
    near = [tuple(range(first, first + width)) for first in range(0, cores, width)]
    return tuple(
        Gpu(gpu, vendor, gpu, model=model, memory=memory, near_cores=near[gpu * parts // count])
        for gpu in range(count)
    )
