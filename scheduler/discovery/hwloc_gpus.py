"""A machine's GPUs and the links between them, from hwloc XML.

Each backend (CUDA, NVML, OpenCL, RSMI) lists a GPU as an OS device of its own under the PCI
device. A PCI device so holds as many GPUs as any one backend lists there: AMD partitions.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from xml.etree.ElementTree import Element

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.discovery import links
from skerry.scheduler.discovery.hardware import (
    MAX_GPUS,
    VENDORS,
    Card,
    Cpus,
    FoundGpu,
    Vendor,
    gpu_vendor,
    pci_address,
    pci_order,
)
from skerry.scheduler.discovery.hwloc_xml import Placed, amount, bitmap, distances, infos, required
from skerry.scheduler.model.inventory import Gpu

_DEVICE_NAME = re.compile(r"(cuda|nvml|rsmi|ze|opencl)(?:\d+d)?(\d{1,4})")
_PCI_TYPE = re.compile(r"([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]")
_UUID = re.compile(r"[0-]*[1-9a-f][0-9a-f-]*", re.IGNORECASE)
_HOST_BRIDGE = re.compile(r"([0-9a-f]+):\[([0-9a-f]+)-")
_BACKEND_VENDORS: dict[str, Vendor] = {"cuda": "nvidia", "nvml": "nvidia", "rsmi": "amd"}
_VENDOR_NAMES: dict[str, Vendor] = {"NVIDIA": "nvidia", "AMD": "amd", "Advanced Micro": "amd"}
_MEMORY_KEYS = ("CUDAGlobalMemorySize", "RSMIVRAMSize", "OpenCLGlobalMemorySize")  # in KiB
_MATRICES: dict[Vendor, str] = {"nvidia": "NVLinkBandwidth", "amd": "XGMIBandwidth"}


@dataclass(frozen=True, slots=True)
class _Device:
    """One GPU, with every backend's entry for it."""

    entries: list[Element]
    ancestors: tuple[Element, ...]
    vendor: Vendor | None
    bus_id: str | None

    def info(self, *keys: str) -> str | None:
        values = (infos(entry).get(key) for key in keys for entry in self.entries)
        return next(filter(None, values), None)

    def number(self, backend: str) -> int | None:
        return dict(filter(None, map(_backend_and_number, self.entries))).get(backend)


def cards(objects: list[Placed], known: int) -> tuple[Card, ...]:
    found = []
    for element, ancestors in objects:
        ids = _pci_ids(element)
        if ids and (vendor := gpu_vendor(*ids)):
            bus_id = pci_address(required(element, "pci_busid"))
            found.append(Card(bus_id, vendor, _near_cpus(ancestors, known), _bridges(ancestors)))
    return tuple(sorted(found, key=lambda card: pci_order(card.bus_id)))


def gpus(
    topology: Element, objects: list[Placed], known: int
) -> tuple[tuple[FoundGpu, ...], tuple[str, ...]]:
    """The NVIDIA and AMD GPUs, and the addresses of any others."""
    devices = _devices(objects)
    if len(devices) > MAX_GPUS:
        raise ValueError(f"it has more than {MAX_GPUS} GPUs")
    switches = {
        element.get("gp_index") for element, _ in objects if element.get("type") == "PCIDev"
    }
    found: list[FoundGpu] = []
    for vendor, matrix in _MATRICES.items():
        own = [device for device in devices if device.vendor == vendor]
        peers = _links(topology, matrix, own, switches)
        indexes = _amd_indexes(own) if vendor == "amd" else list(range(len(own)))
        for position, (device, uuid) in enumerate(zip(own, _uuids(own), strict=True)):
            kibibytes = amount((device.info(*_MEMORY_KEYS) or "0").removesuffix("KiB"))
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
    """In PCI order."""
    places: dict[tuple[tuple[Element, ...], Vendor | None], dict[str, list[Element]]] = {}
    for element, ancestors in objects:
        name = _backend_and_number(element)
        if name and ancestors and infos(element).get("OpenCLDeviceType") != "CPU":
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
    name = infos(entry).get("GPUVendor", "")
    return next((v for prefix, v in _VENDOR_NAMES.items() if name.startswith(prefix)), None)


def _pci_ids(element: Element) -> tuple[int, int, int] | None:
    """Class, vendor and device."""
    match = _PCI_TYPE.match(element.get("pci_type", ""))
    return (int(match[1], 16), int(match[2], 16), int(match[3], 16)) if match else None


def _near_cpus(ancestors: tuple[Element, ...], known: int) -> Cpus:
    holder = next((each for each in ancestors if "cpuset" in each.attrib), None)
    return frozenset(() if holder is None else mask_ids(bitmap(holder, "cpuset") & known))


def _bridges(ancestors: tuple[Element, ...]) -> tuple[str, ...]:
    """Named as in sysfs: 0000:40 for a host bridge, and a PCI address for the others."""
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
    """Published files often have them zeroed or made equal, and then they identify nothing."""
    values = [(d.info("NVIDIAUUID", "AMDUUID") or "").removeprefix("GPU-") for d in devices]
    uses = Counter(values)
    real = {value for value in values if uses[value] == 1 and _UUID.fullmatch(value)}
    return [f"GPU-{value}" if value in real else None for value in values]


def _amd_indexes(devices: list[_Device]) -> list[int]:
    """ROCm's order is the driver's, which need not be PCI order."""
    for backend in ("opencl", "rsmi"):  # Since ROCm 6.1, RSMI sorts by PCI address.
        numbers = [n for device in devices if (n := device.number(backend)) is not None]
        if len(set(numbers)) == len(devices):
            return numbers
    return list(range(len(devices)))


def _links(
    topology: Element, matrix: str, devices: list[_Device], switches: set[str | None]
) -> list[links.Links]:
    positions = {
        entry.get("gp_index"): position
        for position, device in enumerate(devices)
        for entry in device.entries
    }
    direct: dict[tuple[int, int], int] = {}
    to_switches: dict[int, int] = defaultdict(int)
    for source, target, bandwidth in distances(topology, matrix):
        if source in positions and target in positions:
            direct[positions[source], positions[target]] = bandwidth
        elif source in positions and target in switches:
            to_switches[positions[source]] += bandwidth
    return links.between(len(devices), direct, to_switches)
