"""Where a job's processes really are: the body of GET /v1/jobs/{id}/processes."""

import asyncio
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

from skerry.jobspec import idset
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import GpuUse, Live
from skerry.scheduler.node.gpu.machine import Machine

Json = dict[str, Any]
GpuUsage = tuple[float | None, int | None]  # utilisation, peak memory

_PATIENCE = 3.0  # seconds, after which the GPUs are said to be unknown


async def with_gpus(live: Live, job: int, machine: Machine) -> Live:
    """A part on this machine, with what it does on the GPUs."""
    # A slow look is left to finish.
    is_seen, _ = await asyncio.wait([asyncio.create_task(machine.gpus.look())], timeout=_PATIENCE)
    reading = machine.gpus.usage_of(job)
    return live._replace(
        gpu_uses=_gpu_uses(job, machine) if is_seen else None,
        gpu_usage=(reading.utilisation, reading.peak_memory) if reading else None,
    )


def across_nodes(usages: Collection[GpuUsage]) -> GpuUsage:
    """The mean utilisation, and the peak memory of the node that had most."""
    rates = [rate for rate, _ in usages if rate is not None]
    peaks = [peak for _, peak in usages if peak is not None]
    return round(fmean(rates), 1) if rates else None, max(peaks, default=None)


def describe(view: Json, parts: Mapping[PartKey, Live], cluster: Cluster) -> Json:
    """`view` is the job as the API shows it."""
    processes = [
        {"node": cluster.nodes[part.rank].name} | process
        for part in sorted(parts)
        for process in _processes(parts[part])
    ]
    usage = dict(view["usage"])
    if parts:
        so_far = [live.usage for live in parts.values()]
        seconds = (usage["cpu_seconds"] or 0) + sum(each.cpu_seconds for each in so_far)
        usage["cpu_seconds"] = round(seconds, 6)
        usage["peak_memory"] = max(usage["peak_memory"] or 0, *(u.peak_memory for u in so_far))
    if readings := [live.gpu_usage for live in parts.values() if live.gpu_usage]:
        usage["gpu_utilisation"], usage["peak_gpu_memory"] = across_nodes(readings)
    return {"placement": view["placement"], "processes": processes, "usage": usage}


def _gpu_uses(job: int, machine: Machine) -> tuple[GpuUse, ...] | None:
    watch = machine.gpus
    ids = {gpu.uuid: gpu.id for gpu in machine.inventory.gpus}
    told = {device.gpu for device in watch.sight.values() if device.processes is not None}
    if not told or not ids.keys() <= told | watch.faults.keys():
        return None
    return tuple(
        GpuUse(pid if seen.owner == job else None, ids.get(device.gpu), uuid, seen.process.memory)
        for uuid, device in watch.sight.items()
        for pid, seen in watch.tenants.sightings[uuid].items()
        if seen.job == job
    )


def _processes(live: Live) -> list[Json]:
    uses: dict[int | None, list[Json]] = {}
    for pid, gpu, uuid, memory in live.gpu_uses or ():
        uses.setdefault(pid, []).append({"id": gpu, "uuid": uuid, "memory": memory})
    unmatched = uses.get(None, [])
    otherwise: list[Json] | None = None if live.gpu_uses is None or unmatched else []
    return [
        {
            "pid": process.pid,
            "command": process.command,
            "cpus": idset.encode(process.cpus),
            "gpus": uses.get(process.pid, otherwise),
        }
        for process in sorted(live.processes)
    ] + [{"pid": None, "command": None, "cpus": None, "gpus": [use]} for use in unmatched]
