"""What a rank offers. Ranks whose grants overlap divide them, so nothing is offered twice."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from skerry.api.server.settings import Settings
from skerry.api.start.allocation import SlurmJob
from skerry.api.start.launchers import Request
from skerry.api.text import counted
from skerry.scheduler.discovery import cgroups
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.graph.source import find_cluster
from skerry.scheduler.model.inventory import Inventory

_Item = TypeVar("_Item", bound=Hashable)

_VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}


class Portion(NamedTuple):
    """What one of several ranks on a host may offer."""

    cpus: list[int]  # empty if there are more ranks than cores, and this one goes without
    devices: list[str]  # GPUs and MIG slices, as `_devices` calls them
    fraction: float  # of the host's memory


class _Device(NamedTuple):
    vendor: str
    entry: str  # in its vendor's variable
    gpu_index: int


class Offer:
    """The node that this rank discovers, narrowed to what is its own to give."""

    def __init__(self, request: Request, settings: Settings) -> None:
        self.settings = settings
        self.notes: list[str] = []  # for the user
        self._discover()
        job = SlurmJob.around(request.environ, request.world)
        if job and not (self.machines.rehearsal or settings.head):
            self._keep_to(job)

    def narrow_to(self, portion: Portion) -> None:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(filter(None, (installed, cgroups.memory_limit(Host()), self.settings.memory)))
        self._bind(portion.cpus, portion.devices, int(portion.fraction * memory))

    def _keep_to(self, job: SlurmJob) -> None:
        seen = self.inventory
        cpus, memory = job.cpus(), job.memory()
        devices = _devices(seen)
        indices = job.gpus([device.gpu_index for device in devices.values()])
        kept = [name for name, device in devices.items() if device.gpu_index in indices]
        memory = min(filter(None, (memory, self.settings.memory)), default=None)
        has_all_cpus = cpus == os.sched_getaffinity(0)
        if memory or not has_all_cpus or len(kept) < len(devices):
            self._bind(cpus, kept, memory)
        cores = "core", len(self.inventory.cores), len(seen.cores)
        gpus = "GPU", len(kept), len(devices)
        parts = [f"{n} of the {counted(most, noun)}" for noun, n, most in (cores, gpus) if n < most]
        if parts:
            self.notes.append(
                f"Slurm granted job {job.id} {' and '.join(parts)} that it sees on "
                f"{self.name}; no more are offered"
            )
        if job.error and not has_all_cpus:
            self.notes.append(
                f"warning: cannot ask Slurm which they are ({job.error}), "
                "so another job on this node may use the same cores"
            )

    def _bind(self, cpus: Iterable[int], names: Sequence[str], memory: int | None) -> None:
        """Bind this process as a launcher would, so that a rescan too finds no more."""
        os.sched_setaffinity(0, cpus)
        devices = _devices(self.inventory)
        for vendor in {device.vendor for device in devices.values()}:
            kept = (devices[name].entry for name in names if devices[name].vendor == vendor)
            os.environ[_VARIABLES[vendor]] = ",".join(kept) or "-1"
        self.settings = replace(self.settings, memory=memory)
        self._discover()

    def _discover(self) -> None:
        self.machines = find_cluster(self.settings.source)
        node = self.machines.cluster.nodes[0]
        self.name, self.inventory = node.name, node.inventory


def divide(grants: Mapping[int, Inventory]) -> dict[int, Portion]:
    """Divide a host among its ranks, given what each was granted."""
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
        rank: Portion(cpus[rank], devices.get(rank, []), len(cpus[rank]) / len(taken))
        for rank in grants
    }


def _devices(inventory: Inventory) -> dict[str, _Device]:
    """Return the GPUs and slices, by a name that is the same in every cgroup."""
    found: dict[str, _Device] = {}
    for gpu in inventory.gpus:
        if gpu.mig_mode:
            found |= {one.uuid: _Device(gpu.vendor, one.uuid, gpu.index) for one in gpu.slices}
        elif gpu.vendor == "nvidia" and gpu.uuid:
            found[gpu.uuid] = _Device(gpu.vendor, gpu.uuid, gpu.index)
        else:
            found[f"{gpu.pci_bus_id}/{gpu.id}"] = _Device(gpu.vendor, str(gpu.index), gpu.index)
    return found


def _deal(claims: Mapping[int, Sequence[_Item]]) -> dict[int, list[_Item]]:
    """Give each item to one rank that claims it: evenly, and neighbours to the same rank."""
    claimants: dict[_Item, list[int]] = defaultdict(list)
    for rank in sorted(claims):
        for item in claims[rank]:
            claimants[item].append(rank)
    piles: dict[tuple[int, ...], list[_Item]] = defaultdict(list)
    for item, ranks in claimants.items():
        piles[tuple(ranks)].append(item)
    dealt: dict[int, list[_Item]] = {rank: [] for rank in claims}
    for rivals in sorted(piles, key=len):
        due: Counter[int] = Counter()
        for _ in piles[rivals]:
            due[min(rivals, key=lambda rank: len(dealt[rank]) + due[rank])] += 1
        for rank, item in zip(sorted(due.elements()), piles[rivals], strict=True):
            dealt[rank].append(item)
    return dealt
