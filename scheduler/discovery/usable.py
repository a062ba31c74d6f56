"""Which cores, memory and GPUs jobs may use, and why the others are left out."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from skerry.jobspec.idset import encode
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import (
    Cause,
    Cpus,
    Hardware,
    MemoryNode,
    PhysicalCore,
    cpus_of,
    in_pci_order,
)
from skerry.scheduler.model.inventory import Core, Exclusion, Gpu, Inventory, Vendor

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class CoreLimits:
    """What the kernel and the user ask of us, beyond the cpuset."""

    reserved: Cpus = frozenset()
    use_isolated: bool = False
    isolated: Cpus = frozenset()
    affinity: Cpus | None = None
    quota: float | None = None  # in CPUs' worth of time
    memory: int | None = None  # bytes
    why_absent: Cause = causes.ABSENT


class _Selection:
    """The cores that are left. A CPU is listed under the first cause that removes it."""

    def __init__(self, cores: Iterable[PhysicalCore]) -> None:
        self.cores = list(cores)
        self.excluded: list[Exclusion] = []

    def remove(self, cpus: Cpus, cause: Cause) -> None:
        whole = [core for core in self.cores if core.cpus <= cpus]
        kept = [core for core in self.cores if not core.cpus <= cpus]
        self.cores = [core._replace(cpus=core.cpus - cpus) for core in kept]
        if whole:
            lost = tuple(sorted(cpus_of(whole)))
            self.excluded.append(Exclusion("core", len(whole), cause.why, lost, (), cause.advice))
        self.note_threads(cpus_of(kept) & cpus, cause)

    def note_threads(self, cpus: Cpus, cause: Cause) -> None:
        if cpus:
            lost = tuple(sorted(cpus))
            self.excluded.append(Exclusion("cpu", len(lost), cause.why, lost, (), cause.advice))


def usable_cores(hardware: Hardware, limits: CoreLimits) -> Inventory:
    """Return an inventory of the cores and memory, without GPUs."""
    selection = _Selection(hardware.cores)
    warnings = []
    selection.note_threads(hardware.absent, limits.why_absent)
    selection.remove(hardware.disallowed, causes.CPUSET)
    if not limits.use_isolated:
        selection.remove(limits.isolated, causes.ISOLATED)
    selection.remove(_outside_affinity(hardware.cpus, limits), causes.AFFINITY)
    reserved = (core for core in hardware.cores if core.cpus & limits.reserved)
    selection.remove(cpus_of(reserved), causes.RESERVED)
    if unknown := limits.reserved - hardware.cpus - hardware.absent:
        warnings.append(f"--reserve-cpus names CPUs that this machine lacks: {encode(unknown)}")
    if limits.quota is not None and (cap := max(int(limits.quota), 1)) < len(selection.cores):
        warnings.append(
            f"a cgroup CPU quota of {limits.quota:g} limits Skerry to {cap} of "
            f"{len(selection.cores)} cores"
        )
        selection.remove(cpus_of(selection.cores[cap:]), causes.QUOTA)

    homes = [_home(core, hardware.memory) for core in selection.cores]
    sockets = _number(core.package for core in selection.cores)
    nodes = _number(homes)
    cores = tuple(
        Core(
            id=position,
            cpus=tuple(sorted(core.cpus)),
            socket=sockets[core.package],
            numa=nodes[home],
            isolated=not core.cpus.isdisjoint(limits.isolated),
        )
        for position, (core, home) in enumerate(zip(selection.cores, homes, strict=True))
    )
    memory = _memory(list(nodes), hardware.memory, limits.memory)
    return Inventory(cores, (), memory, tuple(selection.excluded), tuple(warnings))


def binding_of(inventory: Inventory) -> Cpus | None:
    """Return the affinity mask of an inventory's discovery, or None if it left nothing out."""
    if all(each.why != causes.AFFINITY.why for each in inventory.excluded):
        return None
    within = (causes.RESERVED.why, causes.QUOTA.why)
    unused = (each.cpus for each in inventory.excluded if each.why in within)
    return frozenset().union(*(core.cpus for core in inventory.cores), *unused)


def _outside_affinity(cpus: Cpus, limits: CoreLimits) -> Cpus:
    if limits.affinity is None:
        return frozenset()
    # The kernel starts every process with the isolated CPUs masked, so that alone is no choice.
    if limits.affinity.isdisjoint(limits.isolated):
        return cpus - limits.affinity - limits.isolated
    return cpus - limits.affinity


def _number(keys: Iterable[Key]) -> dict[Key, int]:
    return {key: number for number, key in enumerate(dict.fromkeys(keys))}


def _home(core: PhysicalCore, nodes: tuple[MemoryNode, ...]) -> MemoryNode | None:
    return next((node for node in nodes if not core.cpus.isdisjoint(node.cpus)), None)


def _memory(
    homes: list[MemoryNode | None], nodes: tuple[MemoryNode, ...], limit: int | None
) -> tuple[int, ...]:
    sizes = [home.size if home else 0 for home in homes]
    if not any(sizes):
        # All of our memory is remote. A node without CPUs may be a GPU's, so it never counts.
        remote = sum(node.size for node in nodes if node.cpus) or limit or 0
        sizes = [remote // len(sizes) for _ in sizes]
    total = sum(sizes)
    if total == 0:
        return ()
    return scaled(sizes, min(total, limit or total))


def scaled(sizes: Iterable[int], total: int) -> tuple[int, ...]:
    """Return the sizes in the same proportions, adding up to exactly `total`."""
    weights = list(sizes)
    whole = sum(weights)
    amounts = [weight * total // whole for weight in weights]
    amounts[weights.index(max(weights))] += total - sum(amounts)
    return tuple(amounts)


def usable_gpus(hardware: Hardware, node: Inventory) -> tuple[Gpu, ...]:
    """Return the GPUs for jobs. `node` has the cores and the memory."""
    cores, memory = node.cores, sum(node.numa_memory) or None
    ids = {
        (found.gpu.vendor, found.gpu.id): position
        for position, found in enumerate(in_pci_order(hardware.gpus))
        if not found.unusable
    }
    gpus = (
        replace(
            found.gpu,
            id=ids[vendor, found.gpu.id],
            memory=memory if found.gpu.unified_memory else found.gpu.memory,
            near_cores=tuple(c.id for c in cores if not found.near_cpus.isdisjoint(c.cpus)),
            links=tuple((ids[vendor, to], bw) for to, bw in found.gpu.links if (vendor, to) in ids),
        )
        for found in hardware.gpus
        if (vendor := found.gpu.vendor, found.gpu.id) in ids
    )
    return tuple(sorted(gpus, key=lambda gpu: gpu.id))


def excluded_gpus(hardware: Hardware, advice: Mapping[Vendor, str]) -> tuple[Exclusion, ...]:
    """Return the GPUs left out. `advice` is for a card that no driver reports."""
    gpus = [(found.unusable, found.gpu.pci_bus_id) for found in hardware.gpus if found.unusable]
    reported = {found.gpu.pci_bus_id for found in hardware.gpus}
    silent = [card for card in hardware.cards if card.bus_id not in reported]
    # A GPU that the driver counts but cannot place is one of these cards, and is listed already.
    nameless = sum(1 for _, bus_id in gpus if bus_id is None)
    listed = [card for card in silent if card.vendor == "nvidia"][:nameless]
    unknown = (card for card in silent if card not in listed)
    gpus += [(Cause(causes.NOT_DISCOVERED, advice[card.vendor]), card.bus_id) for card in unknown]
    gpus += [(causes.FOREIGN, bus_id) for bus_id in hardware.foreign_gpus]
    slices = (lost for found in hardware.gpus if not found.unusable for lost in found.lost_slices)
    return _by_cause("gpu", gpus) + _by_cause("mig", slices)


def _by_cause(
    resource: Literal["gpu", "mig"], left_out: Iterable[tuple[Cause, str | None]]
) -> tuple[Exclusion, ...]:
    names: dict[Cause, list[str | None]] = {}
    for cause, name in left_out:
        names.setdefault(cause, []).append(name)
    return tuple(
        Exclusion(resource, len(each), why, (), tuple(dict.fromkeys(filter(None, each))), advice)
        for (why, advice), each in names.items()
    )
