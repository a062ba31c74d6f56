"""What an agent tells of its parts, its GPUs and its tasks' connections, and where that goes."""

import time
from typing import Any

from skerry.scheduler.daemon.hardware import ClusterUpdater
from skerry.scheduler.fleet.hub.remote_node import RemoteNode
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.protocol import ProtocolError
from skerry.scheduler.model.events import (
    GpuUsageMeasured,
    GpuUseChanged,
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartNoted,
    PartStarted,
    Report,
    Usage,
)


def take_in(
    message: tuple[Any, ...],
    data: bytes,
    member: RemoteNode,
    dispatcher: Router,
    herald: ClusterUpdater,
) -> None:
    assert member.relay, f"{member.name} has a session but no relay"
    if report := _report_in(message):
        dispatcher.hear(member, report)
        return
    match message:
        case "output", key, stream, offset:
            dispatcher.keep_output(member, key, stream, offset, data)
        case "answer", number, answer, failure:
            member.on_answer(number, answer, failure)
        case "warnings", warnings:
            member.warnings = warnings
        case "data" | "taken" | "close", *_:
            member.relay.hear(message, data)
        case _:
            _take_in_gpus(message, member, herald)


def _report_in(message: tuple[Any, ...]) -> Report | None:
    """Times come as ages, since the node's clock may be off."""
    match message:
        case "started", key, age:
            return PartStarted(key, time.time() - age)
        case "ended", key, age, status, notes, usage, spooled:
            used = usage and Usage(*usage)
            return PartEnded(key, time.time() - age, status, notes, used, spooled)
        case "failed", key, age, kind, note, bad_cpus:
            return PartFailed(key, time.time() - age, kind, note, bad_cpus)
        case "noted", *details:
            return PartNoted(*details)
        case "barrier", *details:
            return PartAtBarrier(*details)
    return None


def _take_in_gpus(message: tuple[Any, ...], member: RemoteNode, herald: ClusterUpdater) -> None:
    uuids = {gpu.uuid for gpu in herald.daemon.cluster.nodes[member.rank].inventory.gpus}
    match message:
        case "gpu-drained", uuid, why:
            if uuid in uuids:
                herald.drain_gpu(member.rank, uuid, why)
        case "gpu-busy", uuid, why:
            if uuid in uuids and why != herald.resources.why_gpu_busy(member.rank, uuid):
                herald.daemon.post(GpuUseChanged(member.rank, uuid, why))
        case "gpu-usage", key, *reading:
            if key in member.parts:
                usage = herald.usage_with(member.rank, GpuUsageMeasured(key.job, *reading))
                herald.daemon.post(usage)
        case _:
            raise ProtocolError(f"it sent {message[0]} out of turn")
