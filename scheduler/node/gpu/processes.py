"""What a job's running processes do on the GPUs."""

import asyncio
from collections.abc import Collection
from statistics import fmean

from skerry.scheduler.model.parts import GpuUse, Live
from skerry.scheduler.node.gpu.machine import Machine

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
