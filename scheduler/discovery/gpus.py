"""Which GPUs jobs may use, and why the others are left out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import Cause, FoundGpu, Hardware, Vendor, pci_order
from skerry.scheduler.discovery.inventory import Core, Exclusion, Gpu


def usable(hardware: Hardware, cores: tuple[Core, ...]) -> tuple[Gpu, ...]:
    ids = {
        (found.gpu.vendor, found.gpu.id): position
        for position, found in enumerate(_in_pci_order(hardware.gpus))
        if not found.unusable
    }
    gpus = (
        replace(
            found.gpu,
            id=ids[vendor, found.gpu.id],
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
    left_out = [(found.unusable, found.gpu.pci_bus_id) for found in hardware.gpus if found.unusable]
    reported = {found.gpu.pci_bus_id for found in hardware.gpus}
    silent = [card for card in hardware.cards if card.bus_id not in reported]
    # A GPU that the driver counts but cannot name is one of these cards, and is listed already.
    nameless = sum(1 for found in hardware.gpus if not found.opens and not found.gpu.pci_bus_id)
    unnamed = [card for card in silent if card.vendor == "nvidia"][:nameless]
    left_out += [
        (Cause(causes.NOT_DISCOVERED, advice[card.vendor]), card.bus_id)
        for card in silent
        if card not in unnamed
    ]
    left_out += [(causes.FOREIGN, bus_id) for bus_id in hardware.foreign_gpus]
    by_cause: dict[Cause, list[str | None]] = {}
    for cause, bus_id in left_out:
        by_cause.setdefault(cause, []).append(bus_id)
    return tuple(
        Exclusion("gpu", len(ids), why, (), tuple(dict.fromkeys(filter(None, ids))), hint)
        for (why, hint), ids in by_cause.items()
    )


def _in_pci_order(gpus: Iterable[FoundGpu]) -> list[FoundGpu]:
    """One with no address stays after the GPU before it, so losing a GPU renumbers no other."""
    keyed = []
    address: tuple[int, ...] = ()
    for found in gpus:
        if found.gpu.pci_bus_id:
            address = pci_order(found.gpu.pci_bus_id)
        keyed.append((address, found))
    return [found for _, found in sorted(keyed, key=lambda pair: pair[0])]
