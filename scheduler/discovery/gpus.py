"""Which GPUs jobs may use, and why the others are left out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import Cause, Hardware, Vendor, in_pci_order
from skerry.scheduler.model.inventory import Exclusion, Gpu, Inventory


def usable(hardware: Hardware, node: Inventory) -> tuple[Gpu, ...]:
    """`node` has the cores and the memory."""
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
            links=tuple(
                (ids[vendor, peer], speed)
                for peer, speed in found.gpu.links
                if (vendor, peer) in ids
            ),
        )
        for found in hardware.gpus
        if (vendor := found.gpu.vendor, found.gpu.id) in ids
    )
    return tuple(sorted(gpus, key=lambda gpu: gpu.id))


def excluded(hardware: Hardware, advice: Mapping[Vendor, str]) -> tuple[Exclusion, ...]:
    """`advice` says what to check about a card that no driver reports."""
    gpus = [(found.unusable, found.gpu.pci_bus_id) for found in hardware.gpus if found.unusable]
    reported = {found.gpu.pci_bus_id for found in hardware.gpus}
    silent = [card for card in hardware.cards if card.bus_id not in reported]
    # A GPU that the driver counts but cannot place is one of these cards, and is listed already.
    nameless = sum(1 for _, bus_id in gpus if bus_id is None)
    listed = [card for card in silent if card.vendor == "nvidia"][:nameless]
    gpus += [
        (Cause(causes.NOT_DISCOVERED, advice[card.vendor]), card.bus_id)
        for card in silent
        if card not in listed
    ]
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
