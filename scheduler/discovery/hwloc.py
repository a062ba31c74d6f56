"""A machine's cores and memory, from hwloc XML.

Objects are related by their cpusets, since the nesting differs between the format's versions.
"""

from xml.etree.ElementTree import Element

from skerry.jobspec.idset import mask_ids
from skerry.jobspec.limits import CPU_NUMBER
from skerry.scheduler.discovery import hwloc_gpus, hwloc_xml
from skerry.scheduler.discovery.hardware import DiscoveryError, Hardware, MemoryNode, PhysicalCore
from skerry.scheduler.discovery.hwloc_xml import Placed, amount, bitmap, infos, required


def read(data: bytes) -> Hardware:
    topology = hwloc_xml.parse(data)
    try:
        return _hardware(topology)
    except ValueError as error:
        raise DiscoveryError(f"the topology is not valid hwloc XML: {error}") from None


def _hardware(topology: Element) -> Hardware:
    objects = list(hwloc_xml.objects(topology))
    machine = objects[0].element
    cores = _cores(objects)
    known = sum(1 << cpu for core in cores for cpu in core.cpus)
    allowed = bitmap(machine, "cpuset", -1) & bitmap(machine, "allowed_cpuset", -1)
    allowed &= bitmap(machine, "online_cpuset", -1)
    complete = max(bitmap(machine, "complete_cpuset"), 0)
    gpus, foreign_gpus = hwloc_gpus.gpus(topology, objects, known)
    return Hardware(
        cores=cores,
        memory=_memory(objects, known),
        disallowed=frozenset(mask_ids(known & ~allowed)),
        absent=frozenset(mask_ids(complete & ~known)),
        cards=hwloc_gpus.cards(objects, known),
        gpus=gpus,
        foreign_gpus=foreign_gpus,
    )


def _cores(objects: list[Placed]) -> tuple[PhysicalCore, ...]:
    threads: dict[Element, list[int]] = {}
    packages: dict[Element | None, int] = {}
    package_of: dict[Element, int] = {}
    seen: set[int] = set()
    for pu, ancestors in objects:
        if pu.get("type") != "PU":
            continue
        cpu = _os_index(pu)
        if cpu in seen:
            raise ValueError(f"CPU {cpu} is listed twice; a file describes one machine")
        seen.add(cpu)
        core = next((each for each in ancestors if each.get("type") == "Core"), pu)
        package = next((e for e in ancestors if e.get("type") in ("Package", "Socket")), None)
        threads.setdefault(core, []).append(cpu)
        package_of[core] = packages.setdefault(package, len(packages))
    if not threads:
        raise ValueError("it has no PU object")
    return tuple(PhysicalCore(frozenset(cpus), package_of[core]) for core, cpus in threads.items())


def _memory(objects: list[Placed], known: int) -> tuple[MemoryNode, ...]:
    machine = objects[0].element
    allowed = bitmap(machine, "allowed_nodeset", -1)
    nodes = [element for element, _ in objects if element.get("type") == "NUMANode"]
    if not nodes:  # version 1 gives a machine without NUMA its memory directly
        return (MemoryNode(frozenset(mask_ids(known)), _size(machine)),)

    def closeness(node: Element) -> tuple[bool, int, int]:
        # HBM, CXL and persistent memory carry the cpuset of the ordinary node beside them.
        special = _kind(node) not in (None, "DRAM")
        return special, (bitmap(node, "cpuset") & known).bit_count(), _os_index(node)

    return tuple(
        MemoryNode(
            frozenset(mask_ids(bitmap(node, "cpuset") & known)),
            _size(node) if allowed >> _os_index(node) & 1 else 0,
        )
        for node in sorted(nodes, key=closeness)
        if _kind(node) != "GPUMemory"
    )


def _kind(node: Element) -> str | None:
    return node.get("subtype") or infos(node).get("Type")


def _size(node: Element) -> int:
    return amount(node.get("local_memory", "0"))


def _os_index(element: Element) -> int:
    return amount(required(element, "os_index"), CPU_NUMBER)
