"""What one machine offers, and what it has but does not offer.

An inventory holds no host name, so machines that are alike have equal inventories.
"""

from dataclasses import dataclass
from typing import Literal

from skerry.jobspec.idset import mask_ids

Vendor = Literal["nvidia", "amd"]

# An MPS server refuses a GPU any more CUDA contexts than this. After CUDA 13.0 it would take 60.
MPS_CLIENTS = 48


@dataclass(frozen=True, slots=True)
class Core:
    """A core that jobs can have, with its hardware threads."""

    id: int  # logical, as in R: the position among the usable cores
    cpus: tuple[int, ...]  # its usable hardware threads, by OS number
    socket: int  # logical, counting the sockets with a usable core
    numa: int  # logical, counting the NUMA nodes with a usable core
    isolated: bool = False  # under isolcpus, where the kernel balances no load


@dataclass(frozen=True, slots=True)
class MigSlice:
    """A MIG compute instance."""

    uuid: str
    profile: str  # such as "1g.10gb"
    memory: int | None = None  # bytes
    gpu_instance: int | None = None
    compute_instance: int | None = None


@dataclass(frozen=True, slots=True)
class Gpu:
    """A GPU that jobs can have, whole or through its slices."""

    id: int  # as in R: the position among all of the machine's GPUs, so exclusions leave gaps
    vendor: Vendor
    index: int  # what its vendor's *_VISIBLE_DEVICES variable calls it
    pci_bus_id: str | None = None
    uuid: str | None = None
    model: str | None = None
    memory: int | None = None  # bytes
    near_cores: tuple[int, ...] = ()  # logical ids; empty if unknown
    pci_bridges: tuple[str, ...] = ()  # from the host bridge down: a shared prefix means closeness
    links: tuple[tuple[int, int], ...] = ()  # (peer's id, NVLink or xGMI bandwidth in MB/s)
    minor: int | None = None  # N in /dev/nvidiaN
    exclusive_process: bool = False  # its compute mode allows one process at a time
    mig_mode: bool = False  # if so, only its slices are handed out
    slices: tuple[MigSlice, ...] = ()
    unified_memory: bool = False  # it has no memory of its own, and uses the node's

    @property
    def selector(self) -> str | None:
        """Its UUID as its vendor's *_VISIBLE_DEVICES variable takes it, if that does."""
        if self.vendor == "nvidia" or not self.uuid:
            return self.uuid
        # ROCr wants 16 digits. hwloc drops leading zeros, or gives AMD SMI's unrelated, longer one.
        digits = self.uuid.removeprefix("GPU-")
        return f"GPU-{digits:0>16}" if len(digits) <= 16 else None


@dataclass(frozen=True, slots=True)
class Exclusion:
    """Hardware that is not offered, and why."""

    resource: Literal["core", "cpu", "gpu", "mig"]  # cpu: threads that are no known whole core
    count: int
    why: str  # completes "excluded: ...", such as "outside the cpuset"
    cpus: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()  # PCI addresses, or the UUIDs of slices
    advice: str | None = None  # what to check or change


@dataclass(frozen=True, slots=True)
class Inventory:
    """All that discovery found on one machine."""

    cores: tuple[Core, ...]  # cores[i].id == i
    gpus: tuple[Gpu, ...] = ()  # usable ones, by id
    numa_memory: tuple[int, ...] = ()  # bytes, by logical NUMA node; empty if unknown
    excluded: tuple[Exclusion, ...] = ()
    warnings: tuple[str, ...] = ()
    nvidia_driver: str | None = None  # its version, such as "580.105.08"
    needs_uuids: bool = False  # CUDA's indices are in doubt, on account of an excluded GPU

    @property
    def slices(self) -> list[tuple[Gpu, MigSlice]]:
        """Each slice with its GPU, in the order of their bits in a mask."""
        return [(gpu, mig) for gpu in self.gpus for mig in gpu.slices]

    def cpus_of(self, cores: int) -> list[int]:
        """Return the OS numbers of a mask of cores, core by core."""
        return [cpu for core in mask_ids(cores) for cpu in self.cores[core].cpus]

    @property
    def one_slice_per_process(self) -> bool:
        """Whether CUDA shows a process only one slice and no whole GPU, as before R570."""
        return self.nvidia_driver is not None and int(self.nvidia_driver.partition(".")[0]) < 570
