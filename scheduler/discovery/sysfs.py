"""This machine's cores, memory, PCI cards and AMD GPU indices, from the kernel's files."""

import contextlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from skerry.scheduler.discovery import causes, cgroups
from skerry.scheduler.discovery.hardware import (
    Card,
    Cpus,
    FoundGpu,
    Hardware,
    MemoryNode,
    PhysicalCore,
    gpu_vendor,
)
from skerry.scheduler.discovery.host import Host, children, id_list, id_mask, number, text

_CPUS = "/sys/devices/system/cpu"
_GROUPINGS = ("core_siblings", "die_cpus", "cluster_cpus", "book_siblings", "drawer_siblings")
_BRIDGE = re.compile(r"(?:pci)?([0-9a-f]{4,}:[0-9a-f]{2}(?::[0-9a-f]{2}\.[0-7])?)")
_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PROPERTY = re.compile(r"^(\w+) ([0-9]+)$", re.MULTILINE)


def read(host: Host) -> Hardware:
    cpus = _online(host)
    nodes = memory(host, cpus)
    return Hardware(cores=_cores(host, cpus, nodes), memory=nodes, cards=_cards(host))


def isolated(host: Host) -> Cpus:
    return id_list(host.path(f"{_CPUS}/isolated"))


def offline(host: Host) -> Cpus:
    """Return the CPUs that are offline. Those that are only "possible" are empty slots."""
    return id_list(host.path(f"{_CPUS}/present")) - _online(host)


def memory(host: Host, cpus: Cpus) -> tuple[MemoryNode, ...]:
    allowed = cgroups.cpuset(host, "mems")
    nodes = []
    for directory in children(host.path("/sys/devices/system/node"), "node[0-9]*"):
        usable = not allowed or int(directory.name.removeprefix("node")) in allowed
        near = id_list(directory / "cpulist") or id_mask(directory / "cpumap")
        nodes.append(MemoryNode(near & cpus, _mem_total(directory / "meminfo") if usable else 0))
    if any(node.cpus and node.size for node in nodes):
        return tuple(nodes)
    return (MemoryNode(cpus, _mem_total(host.path("/proc/meminfo"))),)


def memory_pools(host: Host) -> dict[str, int]:
    """Return the sizes of all that this process draws memory from.

    Their names are the same for every process on the machine, in any container.
    """
    nodes = children(host.path("/sys/devices/system/node"), "node[0-9]*")
    sizes = {int(node.name.removeprefix("node")): _mem_total(node / "meminfo") for node in nodes}
    pools = {"machine": sum(sizes.values()) or _mem_total(host.path("/proc/meminfo"))}
    if allowed := sorted(cgroups.cpuset(host, "mems")):
        pools[f"numa-{zlib.crc32(repr(allowed).encode())}"] = sum(sizes.get(n, 0) for n in allowed)
    for file, size in cgroups.memory_limits(host).items():
        with contextlib.suppress(OSError):
            pools[f"cgroup-{file.parent.stat().st_ino}"] = size
    return {name: size for name, size in pools.items() if size}


def _online(host: Host) -> Cpus:
    listed = id_list(host.path(f"{_CPUS}/online")) or frozenset(
        int(directory.name.removeprefix("cpu"))
        for directory in children(host.path(_CPUS), "cpu[0-9]*")
        if text(directory / "online") != "0"
    )
    return listed | host.affinity  # sandboxes invent the list, but not the mask


def _mem_total(meminfo: Path) -> int:
    match = re.search(r"MemTotal:\s*(\d+) kB", text(meminfo))
    return int(match[1]) * 1024 if match else 0


def _cores(host: Host, cpus: Cpus, nodes: tuple[MemoryNode, ...]) -> tuple[PhysicalCore, ...]:
    placed: dict[tuple[int, ...], PhysicalCore] = {}
    remaining = set(cpus)
    while remaining:
        cpu = min(remaining)
        directory = host.path(f"{_CPUS}/cpu{cpu}")
        siblings = _siblings(directory, "thread_siblings") & remaining | {cpu}
        # AMD's Bulldozer lists the two cores of a module as siblings.
        threads = frozenset(
            each for each in siblings if _core_id(host, each) == _core_id(host, cpu)
        )
        remaining -= threads
        package = min(_siblings(directory, "core_siblings"), default=0)
        groups = {group & cpus for group in _groups(directory, nodes) if cpu in group}
        # hwloc's order: down the tree of packages, nodes and caches, each by its first CPU.
        position = (*(min(group) for group in sorted(groups, key=len, reverse=True)), cpu)
        placed[position] = PhysicalCore(threads, package)
    return tuple(placed[position] for position in sorted(placed))


def _core_id(host: Host, cpu: int) -> int | None:
    return number(host.path(f"{_CPUS}/cpu{cpu}/topology/core_id"))


def _groups(directory: Path, nodes: tuple[MemoryNode, ...]) -> list[Cpus]:
    return [
        *(_siblings(directory, name) for name in _GROUPINGS),
        *map(id_mask, children(directory, "cache/index*/shared_cpu_map")),
        *(node.cpus for node in nodes),
    ]


def _siblings(directory: Path, name: str) -> Cpus:
    return id_list(directory / f"topology/{name}_list") or id_mask(directory / f"topology/{name}")


def _cards(host: Host) -> tuple[Card, ...]:
    cards = []
    for device in children(host.path("/sys/bus/pci/devices"), "*:*:*.*"):
        kind, maker, model = (number(device / n, 16) or 0 for n in ("class", "vendor", "device"))
        if vendor := gpu_vendor(kind >> 8, maker, model):
            above = device.resolve().parent.parts
            bridges = tuple(match[1] for part in above if (match := _BRIDGE.fullmatch(part)))
            cards.append(Card(device.name, vendor, id_mask(device / "local_cpus"), bridges))
    return tuple(cards)


def with_rocm_indices(gpus: Sequence[FoundGpu], host: Host) -> list[FoundGpu]:
    """Return the GPUs with ROCm's indices, or as they are if the driver (KFD) does not tell.

    The runtime counts the KFD nodes whose render node it can open. RSMI, from which hwloc has its
    numbers, has sorted by PCI address since ROCm 6.1.
    """
    cards = {found.gpu.pci_bus_id for found in gpus}
    nodes = children(host.path(_KFD_NODES), "[0-9]*")
    if not gpus or not nodes or None in cards:
        return list(gpus)
    indices: defaultdict[str | None, list[int]] = defaultdict(list)
    ordered = sorted(nodes, key=lambda node: int(node.name))
    for index, address in enumerate(filter(None, (_address(node, host) for node in ordered))):
        # A partition's number stands where the PCI function would.
        indices[address if address in cards else f"{address[:-1]}0"].append(index)
    return [
        replace(found, gpu=replace(found.gpu, index=own.pop(0)))
        if (own := indices[found.gpu.pci_bus_id])
        else replace(found, unusable=causes.AMD_DENIED, opens=False)
        for found in gpus
    ]


def _address(node: Path, host: Host) -> str | None:
    """Return a KFD node's PCI address; None for a CPU, or a GPU that the runtime passes over."""
    facts = {name: int(value) for name, value in _PROPERTY.findall(text(node / "properties"))}
    render_node = host.path(f"/dev/dri/renderD{facts.get('drm_render_minor')}")
    if not facts.get("simd_count") or not os.access(render_node, os.R_OK | os.W_OK):
        return None
    domain, place = facts.get("domain", 0), facts.get("location_id", 0)
    return f"{domain:04x}:{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}.{place & 7}"
