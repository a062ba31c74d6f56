"""Where a job's processes really are: the body of GET /v1/jobs/{id}/processes."""

import asyncio
from collections import defaultdict
from typing import Any

from skerry.jobspec import idset
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.node.interface import Live, Runner
from skerry.scheduler.watch.gpu_watch import RANK, GpuWatch

Json = dict[str, Any]

_PATIENCE = 3.0  # seconds, after which the GPUs are said to be unknown


async def describe(
    job: int, view: Json, cluster: Cluster, runner: Runner, watch: GpuWatch | None
) -> Json:
    """`view` is the job as the API shows it."""
    is_running = view["state"] in ("RUN", "CLEANUP")
    parts = await runner.inspect([job]) if is_running else {}
    is_seen = bool(parts and watch and await _look(watch))
    processes = []
    for part, live in sorted(parts.items()):
        uses = _gpu_uses(job, watch, cluster) if is_seen and watch and part.rank == RANK else None
        node = {"node": cluster.nodes[part.rank].name}
        processes += [node | process for process in _processes(live, uses)]
    usage = dict(view["usage"])
    if parts:
        so_far = [live.usage for live in parts.values()]
        seconds = (usage["cpu_seconds"] or 0) + sum(each.cpu_seconds for each in so_far)
        usage["cpu_seconds"] = round(seconds, 6)
        usage["peak_memory"] = max(usage["peak_memory"] or 0, *(u.peak_memory for u in so_far))
    if watch and (reading := watch.usage_of(job)):
        usage |= {"gpu_utilisation": reading.utilisation, "peak_gpu_memory": reading.peak_memory}
    return {"placement": view["placement"], "processes": processes, "usage": usage}


async def _look(watch: GpuWatch) -> bool:
    """Whether it came in time. A slow look is left to finish."""
    done, _ = await asyncio.wait([asyncio.create_task(watch.look())], timeout=_PATIENCE)
    return bool(done)


def _gpu_uses(job: int, watch: GpuWatch, cluster: Cluster) -> dict[int | None, list[Json]] | None:
    """By pid, or under None for processes that are known only by the GPU that they are on."""
    ids = {gpu.uuid: gpu.id for gpu in cluster.nodes[RANK].inventory.gpus}
    told = {device.gpu for device in watch.sight.values() if device.processes is not None}
    if not told or not ids.keys() <= told | watch.faults.keys():
        return None
    uses = defaultdict(list)
    for uuid, device in watch.sight.items():
        for pid, sighting in watch.tenants.sightings[uuid].items():
            if sighting.job == job:
                use = {"id": ids.get(device.gpu), "uuid": uuid, "memory": sighting.process.memory}
                uses[pid if sighting.owner == job else None].append(use)
    return uses


def _processes(live: Live, uses: dict[int | None, list[Json]] | None) -> list[Json]:
    unmatched = (uses or {}).get(None, [])
    otherwise: list[Json] | None = None if uses is None or unmatched else []
    return [
        {
            "pid": process.pid,
            "command": process.command,
            "cpus": idset.encode(process.cpus),
            "gpus": (uses or {}).get(process.pid, otherwise),
        }
        for process in sorted(live.processes)
    ] + [{"pid": None, "command": None, "cpus": None, "gpus": [use]} for use in unmatched]
