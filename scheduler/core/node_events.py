"""The core's answers to events about the cluster: drains, busy GPUs and changed hardware."""

from collections.abc import Mapping
from typing import assert_never

from skerry.scheduler.core import lifecycle
from skerry.scheduler.match.resources import Resources, name_of
from skerry.scheduler.model.commands import Command, Record, RecordDrain, RecordUndrain
from skerry.scheduler.model.events import (
    Ceded,
    ClusterEvent,
    GpuDrained,
    GpuUseChanged,
    HardwareChanged,
    NodeCameUp,
    NodeDrained,
    NodeUndrained,
    NodeWentDown,
)
from skerry.scheduler.model.job import Job
from skerry.scheduler.node.launch.devices import devices_in
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.queue.backfill import BackfillScheduler


def handle(
    event: ClusterEvent, scheduler: BackfillScheduler, active: Mapping[int, Job]
) -> list[Command]:
    """Running jobs are never disturbed: only what starts next changes."""
    resources = scheduler.resources
    nodes = resources.cluster.nodes
    scheduler.replan()
    match event:
        case NodeDrained(rank, why):
            resources.drain(rank, why)
            return [RecordDrain(nodes[rank].name, "", why)]
        case NodeUndrained(rank):
            resources.undrain(rank)
            return [RecordUndrain(nodes[rank].name)]
        case NodeWentDown(rank, why, at):
            resources.set_down(rank, why, at)
        case NodeCameUp(rank):
            resources.set_down(rank, None)
        case Ceded(rank, cpus, memory, why):
            resources.cede(rank, cpus, memory, why)
        case GpuDrained(rank, gpu, why):
            resources.set_gpu_outage(rank, gpu, "drained", why)
            return [RecordDrain(nodes[rank].name, gpu, why), *_warn_users(event, resources, active)]
        case GpuUseChanged(rank, gpu, why_busy):
            resources.set_gpu_outage(rank, gpu, "busy", why_busy)
        case HardwareChanged(cluster):
            scheduler.change_cluster(cluster, [active[job] for job in resources.held])
        case _:
            assert_never(event)
    return []


def _warn_users(event: GpuDrained, resources: Resources, active: Mapping[int, Job]) -> list[Record]:
    inventory = resources.cluster.nodes[event.rank].inventory
    jobs = [
        active[job]
        for job, allocation in resources.holders(event.rank)
        for grant in allocation.grants
        if grant.rank == event.rank
        and any(name_of(held.gpu) == event.gpu for held in devices_in(whole(grant), inventory))
    ]
    for job in jobs:
        lifecycle.add_notes(job, (f"its GPU {event.gpu} was drained while it ran: {event.why}",))
    return [Record(job, ()) for job in jobs]
