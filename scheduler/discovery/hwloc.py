"""Reads a machine from hwloc XML, versions 1 to 3, and runs lstopo to get this machine's.

Objects are related by their cpusets, since the nesting differs between versions. Each backend
(CUDA, NVML, OpenCL, RSMI) lists a GPU as an OS device of its own under the PCI device. So a PCI
device holds as many GPUs as any one backend lists there, as with AMD's partitions.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from skerry.jobspec.idset import encode, mask_ids
from skerry.jobspec.limits import CPU_NUMBER
from skerry.scheduler.discovery.hardware import (
    MAX_GPUS,
    VENDORS,
    Card,
    Cpus,
    DiscoveryError,
    FoundGpu,
    Hardware,
    Links,
    MemoryNode,
    PhysicalCore,
    gpu_vendor,
    links_between,
    pci_address,
    pci_order,
)
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.model.inventory import Gpu, Vendor

_VERSIONS = ("1", "2", "3")
_MAX_DEPTH = 100  # real machines reach about 20
_MAX_BITMAP_WORDS = (CPU_NUMBER + 1) // 32
_MAX_AMOUNT = 1 << 50  # sums of these, in bytes, must fit 64 bits
_ALL_HIGHER_BITS = "0xf...f"
_DEVICE_NAME = re.compile(r"(cuda|nvml|rsmi|ze|opencl)(?:\d+d)?(\d{1,4})")
_PCI_TYPE = re.compile(r"([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]")
_UUID = re.compile(r"[0-]*[1-9a-f][0-9a-f-]*", re.IGNORECASE)
_HOST_BRIDGE = re.compile(r"([0-9a-f]+):\[([0-9a-f]+)-")
_BACKEND_VENDORS: dict[str, Vendor] = {"cuda": "nvidia", "nvml": "nvidia", "rsmi": "amd"}
_VENDOR_NAMES: dict[str, Vendor] = {"NVIDIA": "nvidia", "AMD": "amd", "Advanced Micro": "amd"}
_MEMORY_KEYS = ("CUDAGlobalMemorySize", "RSMIVRAMSize", "OpenCLGlobalMemorySize")  # in KiB
_MATRICES: dict[Vendor, str] = {"nvidia": "NVLinkBandwidth", "amd": "XGMIBandwidth"}
# NVIDIA's GPUs come from our own probe, and the GL backend would connect to X displays.
_COMPONENTS = "-cuda,-nvml,-gl"

Placed = tuple[Element, tuple[Element, ...]]  # an object, and its ancestors, nearest first


def read(data: bytes) -> Hardware:
    """Return the machine in the XML, or raise DiscoveryError."""
    topology = _parse(data)
    try:
        return _hardware(topology)
    except ValueError as error:
        raise DiscoveryError(f"the topology is not valid hwloc XML: {error}") from None


def run_lstopo(host: Host) -> Hardware | None:
    """Return this machine, or None without lstopo. Raises DiscoveryError if that fails."""
    program = host.which("lstopo-no-graphics") or host.which("lstopo")
    if program is None:
        return None
    # HWLOC_XMLFILE, HWLOC_SYNTHETIC and others make it describe another machine.
    kept = (k for k in host.environ if k == "HWLOC_PLUGINS_PATH" or not k.startswith("HWLOC_"))
    environ = {name: host.environ[name] for name in kept} | {"HWLOC_COMPONENTS": _COMPONENTS}
    if host.root != Path("/"):
        environ |= {"HWLOC_COMPONENTS": "linux,stop", "HWLOC_FSROOT": str(host.root)}
    # Every release knows --whole-system; its newer name is --disallowed.
    outcome = host.run([program, "--whole-system", "--of", "xml", "-"], environ)
    if outcome.failure:
        raise DiscoveryError(f"it {outcome.failure}")
    hardware = read(outcome.output)
    if missed := host.affinity - hardware.cpus:
        raise DiscoveryError(f"it does not list CPUs {encode(missed)}, on which Skerry may run")
    return hardware


def _parse(data: bytes) -> Element:
    """Return the <topology> element."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = _refuse_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise DiscoveryError(f"the topology is broken or truncated XML: {error}") from None
    topology = builder.close()
    if topology.tag != "topology" or topology.find("object") is None:
        raise DiscoveryError(
            "the topology is XML, but not hwloc's, which has an <object> in a <topology>; "
            "record one with `lstopo --disallowed --of xml`"
        )
    version = topology.get("version", "1")
    if version.partition(".")[0] not in _VERSIONS:
        raise DiscoveryError(f"the topology is hwloc XML version {version!r}; Skerry reads 1 to 3")
    return topology


def _refuse_entity(*_: object) -> NoReturn:
    raise DiscoveryError("the topology declares XML entities, which hwloc never writes")


def _objects(parent: Element, ancestors: tuple[Element, ...] = ()) -> Iterator[Placed]:
    """Yield every object, in document order."""
    if len(ancestors) > _MAX_DEPTH:
        raise ValueError(f"objects are nested more than {_MAX_DEPTH} deep")
    for element in parent.findall("object"):
        yield element, ancestors
        yield from _objects(element, (element, *ancestors))


def _required(element: Element, attribute: str) -> str:
    value = element.get(attribute)
    if value is None:
        raise ValueError(f"a {element.get('type', element.tag)!r} object has no {attribute}")
    return value


def _infos(element: Element) -> dict[str, str]:
    """Return an object's info values, made safe to print."""
    return {
        info.get("name", ""): "".join(filter(str.isprintable, info.get("value", "")))
        for info in element.findall("info")
    }


def _amount(text: str, limit: int = _MAX_AMOUNT) -> int:
    value = int(text)
    if not 0 <= value <= limit:
        raise ValueError(f"{value} is not between 0 and {limit}")
    return value


def _bitmap(element: Element, attribute: str, default: int = 0) -> int:
    """Return a set as a mask, which is negative if the set is infinite."""
    text = element.get(attribute)
    if text is None:
        return default
    words = text.split(",")
    if len(words) > _MAX_BITMAP_WORDS:
        raise ValueError(f"a {attribute} has more than {_MAX_BITMAP_WORDS * 32} bits")
    mask = 0
    for word in words:
        mask = -1 if word == _ALL_HIGHER_BITS else mask << 32 | int(word or "0", 16)
    return mask


def _distances(topology: Element, name: str) -> Iterator[tuple[str, str, int]]:
    """Yield (from, to, value) for the matrices of that name, with objects by gp_index."""
    for matrix in topology:
        if matrix.tag.startswith("distances2") and matrix.get("name") == name:
            indexes = [word.rpartition(":")[2] for word in _words(matrix, "indexes")]
            values = _words(matrix, "u64values")
            if len(values) != len(indexes) ** 2:
                raise ValueError(f"{name} has {len(values)} values for {len(indexes)} objects")
            for position, value in enumerate(values):
                row, column = divmod(position, len(indexes))
                yield indexes[row], indexes[column], _amount(value)


def _words(matrix: Element, tag: str) -> list[str]:
    return [word for part in matrix.findall(tag) for word in (part.text or "").split()]


def _hardware(topology: Element) -> Hardware:
    objects = list(_objects(topology))
    machine, _ = objects[0]
    cores = _cores(objects)
    known = sum(1 << cpu for core in cores for cpu in core.cpus)
    allowed = _bitmap(machine, "cpuset", -1) & _bitmap(machine, "allowed_cpuset", -1)
    allowed &= _bitmap(machine, "online_cpuset", -1)
    complete = max(_bitmap(machine, "complete_cpuset"), 0)
    gpus, foreign_gpus = _gpus(topology, objects, known)
    return Hardware(
        cores=cores,
        memory=_memory(machine, objects, known),
        disallowed=frozenset(mask_ids(known & ~allowed)),
        absent=frozenset(mask_ids(complete & ~known)),
        cards=_cards(objects, known),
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


def _memory(machine: Element, objects: list[Placed], known: int) -> tuple[MemoryNode, ...]:
    allowed = _bitmap(machine, "allowed_nodeset", -1)
    nodes = [element for element, _ in objects if element.get("type") == "NUMANode"]
    if not nodes:  # version 1 gives a machine without NUMA its memory directly
        return (MemoryNode(frozenset(mask_ids(known)), _size(machine)),)

    def closeness(node: Element) -> tuple[bool, int, int]:
        # HBM, CXL and persistent memory carry the cpuset of the ordinary node beside them.
        special = _kind(node) not in (None, "DRAM")
        return special, (_bitmap(node, "cpuset") & known).bit_count(), _os_index(node)

    return tuple(
        MemoryNode(
            frozenset(mask_ids(_bitmap(node, "cpuset") & known)),
            _size(node) if allowed >> _os_index(node) & 1 else 0,
        )
        for node in sorted(nodes, key=closeness)
        if _kind(node) != "GPUMemory"
    )


def _kind(node: Element) -> str | None:
    return node.get("subtype") or _infos(node).get("Type")


def _size(node: Element) -> int:
    return _amount(node.get("local_memory", "0"))


def _os_index(element: Element) -> int:
    return _amount(_required(element, "os_index"), CPU_NUMBER)


@dataclass(frozen=True, slots=True)
class _Device:
    """One GPU, with every backend's entry for it."""

    entries: list[Element]
    ancestors: tuple[Element, ...]
    vendor: Vendor | None
    bus_id: str | None

    def info(self, *keys: str) -> str | None:
        values = (_infos(entry).get(key) for key in keys for entry in self.entries)
        return next(filter(None, values), None)

    def number(self, backend: str) -> int | None:
        return dict(filter(None, map(_backend_and_number, self.entries))).get(backend)


def _cards(objects: list[Placed], known: int) -> tuple[Card, ...]:
    found = []
    for element, ancestors in objects:
        ids = _pci_ids(element)
        if ids and (vendor := gpu_vendor(*ids)):
            bus_id = pci_address(_required(element, "pci_busid"))
            found.append(Card(bus_id, vendor, _near_cpus(ancestors, known), _bridges(ancestors)))
    return tuple(sorted(found, key=lambda card: pci_order(card.bus_id)))


def _gpus(
    topology: Element, objects: list[Placed], known: int
) -> tuple[tuple[FoundGpu, ...], tuple[str, ...]]:
    """Return the NVIDIA and AMD GPUs, and the addresses of any others."""
    devices = _devices(objects)
    if len(devices) > MAX_GPUS:
        raise ValueError(f"it has more than {MAX_GPUS} GPUs")
    switches = {each.get("gp_index") for each, _ in objects if each.get("type") == "PCIDev"}
    found: list[FoundGpu] = []
    for vendor, matrix in _MATRICES.items():
        own = [device for device in devices if device.vendor == vendor]
        peers = _links(topology, matrix, own, switches)
        indexes = _amd_indexes(own) if vendor == "amd" else list(range(len(own)))
        for position, (device, uuid) in enumerate(zip(own, _uuids(own), strict=True)):
            kibibytes = _amount((device.info(*_MEMORY_KEYS) or "0").removesuffix("KiB"))
            gpu = Gpu(
                id=position,
                vendor=vendor,
                index=indexes[position],
                pci_bus_id=device.bus_id,
                uuid=uuid,
                model=_model(device, own),
                memory=kibibytes * 1024 or None,
                pci_bridges=_bridges(device.ancestors),
                links=peers[position],
            )
            found.append(FoundGpu(gpu, _near_cpus(device.ancestors, known)))
    foreign = (device.bus_id for device in devices if device.vendor is None)
    return tuple(found), tuple(dict.fromkeys(filter(None, foreign)))


def _devices(objects: list[Placed]) -> list[_Device]:
    """Return the GPUs in PCI order."""
    places: dict[tuple[tuple[Element, ...], Vendor | None], dict[str, list[Element]]] = {}
    for element, ancestors in objects:
        name = _backend_and_number(element)
        if name and ancestors and _infos(element).get("OpenCLDeviceType") != "CPU":
            place = ancestors, _vendor(element, name[0], ancestors[0])
            # Two OpenCL platforms may each list the same GPU.
            lister = element.get("name", "").rstrip("0123456789")
            places.setdefault(place, {}).setdefault(lister, []).append(element)
    devices = []
    for (ancestors, vendor), by_lister in places.items():
        bus_id = ancestors[0].get("pci_busid")
        for row in zip_longest(*by_lister.values()):
            entries = [entry for entry in row if entry is not None]
            devices.append(_Device(entries, ancestors, vendor, bus_id and pci_address(bus_id)))
    return sorted(devices, key=lambda device: pci_order(device.bus_id) if device.bus_id else ())


def _backend_and_number(element: Element) -> tuple[str, int] | None:
    match = element.get("type") == "OSDev" and _DEVICE_NAME.fullmatch(element.get("name", ""))
    return (match[1], int(match[2])) if match else None


def _vendor(entry: Element, backend: str, parent: Element) -> Vendor | None:
    if backend in _BACKEND_VENDORS:
        return _BACKEND_VENDORS[backend]
    if ids := _pci_ids(parent):
        return VENDORS.get(ids[1])
    name = _infos(entry).get("GPUVendor", "")
    return next((v for prefix, v in _VENDOR_NAMES.items() if name.startswith(prefix)), None)


def _pci_ids(element: Element) -> tuple[int, int, int] | None:
    """Return the PCI class, vendor and device."""
    match = _PCI_TYPE.match(element.get("pci_type", ""))
    return (int(match[1], 16), int(match[2], 16), int(match[3], 16)) if match else None


def _near_cpus(ancestors: tuple[Element, ...], known: int) -> Cpus:
    holder = next((each for each in ancestors if "cpuset" in each.attrib), None)
    return frozenset(() if holder is None else mask_ids(_bitmap(holder, "cpuset") & known))


def _bridges(ancestors: tuple[Element, ...]) -> tuple[str, ...]:
    """Name the bridges as sysfs does: 0000:40 for a host bridge, else by PCI address."""
    names = []
    for bridge in reversed(ancestors):
        if bridge.get("type") == "Bridge" and "pci_busid" in bridge.attrib:
            names.append(pci_address(bridge.attrib["pci_busid"]))
        elif buses := _HOST_BRIDGE.match(bridge.get("bridge_pci", "")):
            names.append(f"{buses[1]}:{buses[2]}")
    return tuple(names)


def _model(device: _Device, devices: list[_Device]) -> str | None:
    # Only the first partition of a card carries the name.
    partitions = (each for each in devices if device.bus_id and each.bus_id == device.bus_id)
    return next(filter(None, (each.info("GPUModel") for each in (device, *partitions))), None)


def _uuids(devices: list[_Device]) -> list[str | None]:
    """Return the UUIDs that identify a GPU. Published files often have them zeroed or equal."""
    values = [(d.info("NVIDIAUUID", "AMDUUID") or "").removeprefix("GPU-") for d in devices]
    uses = Counter(values)
    real = {value for value in values if uses[value] == 1 and _UUID.fullmatch(value)}
    return [f"GPU-{value}" if value in real else None for value in values]


def _amd_indexes(devices: list[_Device]) -> list[int]:
    """Return ROCm's indices. Its order is the driver's, which need not be PCI order."""
    for backend in ("opencl", "rsmi"):  # Since ROCm 6.1, RSMI sorts by PCI address.
        numbers = [n for device in devices if (n := device.number(backend)) is not None]
        if len(set(numbers)) == len(devices):
            return numbers
    return list(range(len(devices)))


def _links(
    topology: Element, matrix: str, devices: list[_Device], switches: set[str | None]
) -> list[Links]:
    positions = {
        entry.get("gp_index"): position
        for position, device in enumerate(devices)
        for entry in device.entries
    }
    direct: dict[tuple[int, int], int] = {}
    to_switches: dict[int, int] = defaultdict(int)
    for source, target, bandwidth in _distances(topology, matrix):
        if source in positions and target in positions:
            direct[positions[source], positions[target]] = bandwidth
        elif source in positions and target in switches:
            to_switches[positions[source]] += bandwidth
    return links_between(len(devices), direct, to_switches)
