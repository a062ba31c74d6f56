"""A machine's inventory: this machine's, or a recorded one's.

lstopo, or sysfs, or a file   ->  Hardware  ->  usable_cores, usable_gpus ->  Inventory
NVML, visibility              -^                cgroups, affinity, options -^
"""

import codecs
from collections.abc import Collection, Mapping
from dataclasses import replace

from skerry.jobspec import document
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes, cgroups, hwloc, nvml, sysfs, visibility
from skerry.scheduler.discovery.hardware import (
    DiscoveryError,
    Hardware,
    MemoryNode,
    PhysicalCore,
    cpus_of,
)
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.recording import explain, inventory_from
from skerry.scheduler.discovery.usable import CoreLimits, excluded_gpus, usable_cores, usable_gpus
from skerry.scheduler.model.inventory import Inventory, Vendor

_MAX_BYTES = 16 << 20  # the largest machines' XML is about 2 MB
_BEFORE_XML = codecs.BOM_UTF8 + codecs.BOM_UTF16_LE + b"\0 \t\r\n"  # UTF-16 has the zeros


def discover(
    *,
    reserve_cpus: Collection[int] = (),
    use_isolated: bool = False,
    memory: int | None = None,
    mends: bool = True,
    host: Host | None = None,
) -> Inventory:
    """Return what this process may use of this machine. It blocks on programs, under a timeout.

    `memory` is the most to offer, in bytes, where others share the machine. Unless it `mends`,
    missing device files are only reported.
    """
    host = host or Host()
    hardware, warnings = _live_hardware(host)
    nvidia = nvml.find_gpus(host, hardware.cards)
    amd = sysfs.with_rocm_indices([f for f in hardware.gpus if f.gpu.vendor == "amd"], host)
    found, visibility_warnings = visibility.apply([*nvidia.gpus, *amd], host.environ)
    limits = CoreLimits(
        reserved=frozenset(reserve_cpus),
        use_isolated=use_isolated,
        isolated=sysfs.isolated(host),
        affinity=host.affinity,
        quota=cgroups.cpu_quota(host),
        memory=min(filter(None, (memory, cgroups.memory_limit(host))), default=None),
        why_absent=causes.OFFLINE,
    )
    nvidia_advice = "; ".join(filter(None, (nvidia.failure, causes.NVIDIA_ADVICE)))
    advice: dict[Vendor, str] = {**causes.RECORDING_ADVICE, "nvidia": nvidia_advice}
    inventory = _inventory(replace(hardware, gpus=found), limits, advice)
    check_files = nvml.mend_device_files if mends else nvml.lacking_device_files
    warnings += [*nvidia.warnings, *visibility_warnings, *check_files(host, inventory.gpus)]
    hides_mig = any(each.unusable and each.gpu.mig_mode for each in found)
    return replace(
        inventory,
        warnings=(*inventory.warnings, *warnings),
        nvidia_driver=nvidia.driver,
        needs_uuids=hides_mig or nvidia.has_failed_gpus,
    )


def read_topology(
    data: bytes, *, reserve_cpus: Collection[int] = (), use_isolated: bool = False
) -> Inventory:
    """Read a recorded machine: hwloc XML, or the JSON of `skerry discover`."""
    if len(data) > _MAX_BYTES:
        raise DiscoveryError(f"the topology is larger than the limit of {_MAX_BYTES >> 20} MB")
    limits = CoreLimits(frozenset(reserve_cpus), use_isolated)
    if is_xml(data):
        return _inventory(hwloc.read(data.lstrip()), limits, causes.RECORDING_ADVICE)
    return _restricted(inventory_from(_only_node(data)), limits)


def is_xml(data: bytes) -> bool:
    return data.lstrip(_BEFORE_XML).startswith(b"<")


def _live_hardware(host: Host) -> tuple[Hardware, list[str]]:
    warnings = []
    try:
        hardware = hwloc.run_lstopo(host)
    except DiscoveryError as error:
        hardware = None
        warnings.append(f"the topology comes from sysfs, because lstopo failed: {error}")
    hardware = hardware or sysfs.read(host)
    cpus = hardware.cpus
    cpuset = cgroups.cpuset(host, "cpus")
    disallowed = hardware.disallowed | (cpus - cpuset if cpuset else frozenset())
    if host.affinity <= disallowed:  # we are running, so that is not our cpuset
        disallowed = frozenset()
    absent = sysfs.offline(host) - cpus
    has_memory = any(node.size for node in hardware.memory)
    memory = hardware.memory if has_memory else sysfs.memory(host, cpus)
    return replace(hardware, disallowed=disallowed, absent=absent, memory=memory), warnings


def _inventory(hardware: Hardware, limits: CoreLimits, advice: Mapping[Vendor, str]) -> Inventory:
    inventory = usable_cores(hardware, limits)
    if not inventory.cores:
        reasons = "; ".join(
            explain(each, inventory) + (f": {each.advice}" if each.advice else "")
            for each in inventory.excluded
        )
        raise DiscoveryError(f"the machine has no core left for jobs: {reasons}")
    excluded = inventory.excluded + excluded_gpus(hardware, advice)
    return replace(inventory, gpus=usable_gpus(hardware, inventory), excluded=excluded)


def _only_node(data: bytes) -> Mapping[str, object]:
    expected = "expected hwloc XML (`lstopo --of xml`) or the output of `skerry discover --json`"
    try:
        listing = document.read(data)
    except SkerryError as error:
        raise DiscoveryError(f"the topology cannot be read: {error}; {expected}") from None
    match listing:
        case {"nodes": [dict() as node]}:
            return node
        case {"nodes": [_, _, *_] as nodes}:
            raise DiscoveryError(f"the topology lists {len(nodes)} nodes; expected one machine")
        case {"topology": _} | {"cpus": _}:
            return dict(listing)
    raise DiscoveryError(f"the topology describes no machine; {expected}")


def _restricted(recorded: Inventory, limits: CoreLimits) -> Inventory:
    """Apply the options to an inventory, whose own exclusions cannot be undone."""
    if limits.use_isolated and any(e.why == causes.ISOLATED.why for e in recorded.excluded):
        warning = "the recording lacks the isolated cores; record it again with --use-isolated"
        recorded = replace(recorded, warnings=(*recorded.warnings, warning))
    reserved = limits.reserved - {cpu for each in recorded.excluded for cpu in each.cpus}
    if not reserved:
        return recorded
    isolated = frozenset(cpu for core in recorded.cores if core.isolated for cpu in core.cpus)
    sizes = recorded.numa_memory or [0] * (1 + max(core.numa for core in recorded.cores))
    cores = tuple(PhysicalCore(frozenset(core.cpus), core.socket) for core in recorded.cores)
    memory = tuple(
        MemoryNode(cpus_of(cores[core.id] for core in recorded.cores if core.numa == numa), size)
        for numa, size in enumerate(sizes)
    )
    left = _inventory(Hardware(cores, memory), CoreLimits(reserved, True, isolated), {})
    ids = {core.cpus: core.id for core in left.cores}

    def renumbered(near: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ids[cpus] for core in near if (cpus := recorded.cores[core].cpus) in ids)

    return replace(
        left,
        gpus=tuple(replace(gpu, near_cores=renumbered(gpu.near_cores)) for gpu in recorded.gpus),
        excluded=recorded.excluded + left.excluded,
        warnings=recorded.warnings + left.warnings,
        nvidia_driver=recorded.nvidia_driver,
        needs_uuids=recorded.needs_uuids,
    )
