"""What a rank offers. Ranks whose grants overlap divide them, so nothing is offered twice."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from skerry.api.server.settings import Settings
from skerry.scheduler.discovery import cgroups
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.inventory import Inventory
from skerry.scheduler.survey import find_site

Item = TypeVar("Item", bound=Hashable)

_VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}


class Share(NamedTuple):
    cpus: list[int]  # empty if there are more ranks than cores, and this one goes without
    devices: list[str]  # GPUs and MIG slices, as `_devices` calls them
    fraction: float  # of the host's memory


class Offer:
    """What this rank has to give."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.site = find_site(settings.source)

    @property
    def name(self) -> str:
        return self.site.cluster.nodes[0].name

    @property
    def inventory(self) -> Inventory:
        return self.site.cluster.nodes[0].inventory

    def narrow_to(self, share: Share) -> None:
        """Binds this process as a launcher would, so that a rescan too finds only the share."""
        os.sched_setaffinity(0, share.cpus)
        devices = _devices(self.inventory)
        for vendor in {vendor for vendor, _ in devices.values()}:
            kept = (devices[name][1] for name in share.devices if devices[name][0] == vendor)
            os.environ[_VARIABLES[vendor]] = ",".join(kept) or "-1"
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(installed, cgroups.memory_limit(Host()) or installed)
        self.settings = replace(self.settings, memory=int(share.fraction * memory))
        self.site = find_site(self.settings.source)


def divide(grants: Mapping[int, Inventory]) -> dict[int, Share]:
    """`grants` are those of one host's ranks, by rank."""
    cores = _deal({rank: [core.cpus for core in each.cores] for rank, each in grants.items()})
    cpus: dict[int, list[int]] = {rank: [] for rank in grants}
    taken: set[int] = set()
    for rank in sorted(grants):
        for core in cores[rank]:
            # Ranks that were granted different threads of a core see it as different cores.
            cpus[rank] += [cpu for cpu in core if cpu not in taken]
            taken.update(core)
    devices = _deal({rank: list(_devices(grants[rank])) for rank in grants if cpus[rank]})
    return {
        rank: Share(cpus[rank], devices.get(rank, []), len(cpus[rank]) / len(taken))
        for rank in grants
    }


def _devices(inventory: Inventory) -> dict[str, tuple[str, str]]:
    """Their vendors and entries in its variable, by a name that is the same in every cgroup."""
    found: dict[str, tuple[str, str]] = {}
    for gpu in inventory.gpus:
        if gpu.mig_mode:
            found |= {piece.uuid: (gpu.vendor, piece.uuid) for piece in gpu.slices}
        elif gpu.vendor == "nvidia" and gpu.uuid:
            found[gpu.uuid] = gpu.vendor, gpu.uuid
        else:
            found[f"{gpu.pci_bus_id}/{gpu.id}"] = gpu.vendor, str(gpu.index)
    return found


def _deal(claims: Mapping[int, Sequence[Item]]) -> dict[int, list[Item]]:
    """Gives each item to one rank that claims it: evenly, and neighbours to the same rank."""
    claimants: dict[Item, list[int]] = defaultdict(list)
    for rank in sorted(claims):
        for item in claims[rank]:
            claimants[item].append(rank)
    piles: dict[tuple[int, ...], list[Item]] = defaultdict(list)
    for item, ranks in claimants.items():
        piles[tuple(ranks)].append(item)
    dealt: dict[int, list[Item]] = {rank: [] for rank in claims}
    for rivals in sorted(piles, key=len):
        due: Counter[int] = Counter()
        for _ in piles[rivals]:
            due[min(rivals, key=lambda rank: len(dealt[rank]) + due[rank])] += 1
        for rank, item in zip(sorted(due.elements()), piles[rivals], strict=True):
            dealt[rank].append(item)
    return dealt
