"""An inventory as JSON, which `inventory_from` reads back, and its exclusions in words."""

from itertools import groupby

from skerry.jobspec.idset import encode
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.recording import VERSION, inventory_from
from skerry.scheduler.model.inventory import Exclusion, Gpu, Inventory, MigSlice
from skerry.scheduler.model.views.nodes import (
    ExclusionView,
    GpuHardware,
    MigSliceHardware,
    NodeHardware,
    TopologyView,
)

__all__ = ["describe", "explain", "inventory_from"]

_NOUNS = {"core": "core", "cpu": "CPU", "gpu": "GPU", "mig": "MIG slice"}
_EXCLUDED_BY = {
    causes.CPUSET.why: "the cpuset",
    causes.AFFINITY.why: "the affinity mask",
    causes.ISOLATED.why: "core isolation with isolcpus",
    causes.RESERVED.why: "--reserve-cpus",
    causes.QUOTA.why: "the CPU quota",
}
_MAX_DEVICES_NAMED = 8


def describe(inventory: Inventory) -> NodeHardware:
    """A node's part of GET /v1/resources. Sizes are in bytes, and bandwidths in MB/s."""
    return {
        "cpus": encode(cpu for core in inventory.cores for cpu in core.cpus),
        "memory": sum(inventory.numa_memory) or None,
        "gpus": [_gpu(gpu) for gpu in inventory.gpus],
        "mig": [_slice(piece, gpu) for gpu, piece in inventory.slices],
        "excluded": [_exclusion(exclusion) for exclusion in inventory.excluded],
        "warnings": list(inventory.warnings),
        "topology": _topology(inventory),
    }


def explain(exclusion: Exclusion, inventory: Inventory) -> str:
    """A clause about a node, such as "4 of its 44 cores are excluded by the cpuset (CPUs 0-7)".

    Only for GPUs that were not discovered does it include the advice.
    """
    count, why = exclusion.count, exclusion.why
    verb = "is" if count == 1 else "are"
    cpus = f"{_plural('CPU', len(exclusion.cpus))} {encode(exclusion.cpus)}"
    if exclusion.resource == "cpu" and exclusion.cpus:
        return f"{cpus} {verb} excluded ({why})"
    if exclusion.resource == "core":
        lost = sum(each.count for each in inventory.excluded if each.resource == "core")
        cause = f" by {_EXCLUDED_BY[why]}" if why in _EXCLUDED_BY else f": {why}"
        where = f" ({cpus})" if exclusion.cpus else ""
        return f"{count} of its {len(inventory.cores) + lost} cores {verb} excluded{cause}{where}"
    subject = f"{count} {_plural(_NOUNS[exclusion.resource], count)} {verb}"
    if why == causes.NOT_DISCOVERED:
        was = "was" if count == 1 else "were"
        advice = f": {exclusion.advice}" if exclusion.advice else ""
        return f"{subject} on the PCI bus but {was} not discovered{_devices(exclusion)}{advice}"
    return f"{subject} excluded: {why}{_devices(exclusion)}"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def _devices(exclusion: Exclusion) -> str:
    named = ", ".join(exclusion.devices[:_MAX_DEVICES_NAMED])
    more = ", ..." if len(exclusion.devices) > _MAX_DEVICES_NAMED else ""
    return f" ({named}{more})" if named else ""


def _gpu(gpu: Gpu) -> GpuHardware:
    return {
        "id": gpu.id,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "pci_bus_id": gpu.pci_bus_id,
        "vendor": gpu.vendor,
        "index": gpu.index,
        "minor": gpu.minor,
        "memory": gpu.memory,
        "near_cores": encode(gpu.near_cores),
        "pci_bridges": list(gpu.pci_bridges),
        "links": [{"gpu": peer, "bandwidth": bandwidth} for peer, bandwidth in gpu.links],
        "exclusive_process": gpu.exclusive_process,
        "mig_mode": gpu.mig_mode,
        "unified_memory": gpu.unified_memory,
    }


def _slice(piece: MigSlice, gpu: Gpu) -> MigSliceHardware:
    return {
        "uuid": piece.uuid,
        "profile": piece.profile,
        "gpu": gpu.id,
        "memory": piece.memory,
        "gpu_instance": piece.gpu_instance,
        "compute_instance": piece.compute_instance,
    }


def _exclusion(exclusion: Exclusion) -> ExclusionView:
    return {
        "resource": exclusion.resource,
        "count": exclusion.count,
        "cpus": encode(exclusion.cpus),
        "devices": list(exclusion.devices),
        "why": exclusion.why,
        "advice": exclusion.advice,
    }


def _topology(inventory: Inventory) -> TopologyView:
    runs = groupby(inventory.cores, lambda core: (core.socket, core.numa))
    topology: TopologyView = {
        "version": VERSION,
        "groups": [
            {"socket": socket, "numa": numa, "cores": [encode(core.cpus) for core in cores]}
            for (socket, numa), cores in runs
        ],
        "isolated_cores": encode(core.id for core in inventory.cores if core.isolated),
        "numa_memory": list(inventory.numa_memory),
        "nvidia_driver": inventory.nvidia_driver,
    }
    return {**topology, "needs_uuids": True} if inventory.needs_uuids else topology
