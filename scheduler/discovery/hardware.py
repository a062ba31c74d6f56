"""A machine as a source (hwloc, sysfs, NVML) reports it, before anything is excluded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import Gpu, Vendor

Cpus = frozenset[int]  # OS numbers
Links = tuple[tuple[int, int], ...]  # (peer, MB/s)

MAX_GPUS = 1024  # on one machine
VENDORS: dict[int, Vendor] = {0x10DE: "nvidia", 0x1002: "amd"}
_GPU_CLASSES = {0x0300, 0x0302, 0x0380, 0x1200}  # VGA, 3D, other display, accelerator
_ATI_SERVER_CONSOLES = {0x4752, 0x5159, 0x515E, 0x5969}  # Rage XL, Radeon 7000, ES1000
_BUS_ID = re.compile(r"([0-9a-f]{1,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-9a-f])", re.IGNORECASE)


class DiscoveryError(SkerryError):
    """A topology that cannot be read, or a machine with nothing to schedule on."""


class Cause(NamedTuple):
    """Why something is left out, and what to do about it."""

    why: str
    advice: str | None = None


class PhysicalCore(NamedTuple):
    """A core, as its hardware threads."""

    cpus: Cpus
    package: int  # equal for the cores of one socket


class MemoryNode(NamedTuple):
    """A NUMA node."""

    cpus: Cpus
    size: int  # bytes that we may use


class Card(NamedTuple):
    """A GPU's PCI function, whether or not a driver reports it."""

    bus_id: str
    vendor: Vendor
    near_cpus: Cpus
    bridges: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FoundGpu:
    """A GPU that a driver reports, usable or not."""

    gpu: Gpu  # its id and links count the GPUs of its own vendor
    near_cpus: Cpus = frozenset()
    unusable: Cause | None = None
    opens: bool = True  # if not, its vendor's runtime gives it no index
    lost_slices: tuple[tuple[Cause, str | None], ...] = ()  # each with its UUID, if known


@dataclass(frozen=True, slots=True)
class Hardware:
    """All that a source reports of one machine."""

    cores: tuple[PhysicalCore, ...]  # in hwloc's logical order
    memory: tuple[MemoryNode, ...] = ()  # a core belongs to the first that holds it
    disallowed: Cpus = frozenset()  # CPUs of those cores that are outside the cpuset
    absent: Cpus = frozenset()  # CPUs that exist, in no known core
    cards: tuple[Card, ...] = ()
    gpus: tuple[FoundGpu, ...] = ()
    foreign_gpus: tuple[str, ...] = ()  # PCI addresses of other vendors' compute GPUs

    @property
    def cpus(self) -> Cpus:
        return cpus_of(self.cores)


def cpus_of(cores: Iterable[PhysicalCore]) -> Cpus:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def gpu_vendor(pci_class: int, vendor: int, device: int) -> Vendor | None:
    """Return who made this PCI function, if it is a GPU that could run jobs."""
    maker = VENDORS.get(vendor)
    if pci_class not in _GPU_CLASSES or (maker == "amd" and device in _ATI_SERVER_CONSOLES):
        return None
    return maker


def pci_order(bus_id: str) -> tuple[int, ...]:
    match = _BUS_ID.fullmatch(bus_id)
    if not match:
        raise ValueError(f"{bus_id[:40]!r} is not a PCI address such as 0000:4e:00.0")
    return tuple(int(part, 16) for part in match.groups())


def pci_address(bus_id: str) -> str:
    """Return the kernel's spelling: NVML writes 00000000:4E:00.0 for 0000:4e:00.0."""
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*pci_order(bus_id))


def in_pci_order(gpus: Iterable[FoundGpu]) -> list[FoundGpu]:
    """Sort GPUs. One with no address follows the one before, so losing it renumbers no other."""
    keyed = []
    address: tuple[int, ...] = ()
    for found in gpus:
        if found.gpu.pci_bus_id:
            address = pci_order(found.gpu.pci_bus_id)
        keyed.append((address, found))
    return [found for _, found in sorted(keyed, key=lambda pair: pair[0])]


def links_between(
    count: int, direct: Mapping[tuple[int, int], int], to_switches: Mapping[int, int]
) -> list[Links]:
    """Return each GPU's links. One seen from one end counts for both; switches are one fabric."""

    def bandwidth(a: int, b: int) -> int:
        wired = max(direct.get((a, b), 0), direct.get((b, a), 0))
        return wired + min(to_switches.get(a, 0), to_switches.get(b, 0))

    return [
        tuple((b, speed) for b in range(count) if a != b and (speed := bandwidth(a, b)) > 0)
        for a in range(count)
    ]
