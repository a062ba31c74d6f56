"""Each task's CPUs and GPUs, and the variables that show it those GPUs and hide the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

from skerry.jobspec import idset
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import Affinity
from skerry.scheduler.model.allocation import Grant, Slot
from skerry.scheduler.model.inventory import Gpu, Inventory, MigSlice
from skerry.scheduler.model.parts import Host, NodeLaunch, NodeTaskLayout
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.launch.layout import LayoutError, whole
from skerry.scheduler.node.shepherd.protocol import TaskPlan

_T = TypeVar("_T")
_Pools = list[tuple[int, Slot]]  # how many tasks divide which resources
_Options = tuple[Affinity, Affinity, bool, bool]
_NONE = "-1"  # to both vendors; HIP takes an empty value to mean all


class Device(NamedTuple):
    """A GPU, or one MIG slice of it."""

    gpu: Gpu
    slice: MigSlice | None = None

    @property
    def uuid(self) -> str | None:
        return (self.slice or self.gpu).uuid


class TaskBinding(NamedTuple):
    """Where one task runs."""

    entry: int  # which of the jobspec's task entries
    rank: int
    cpus: list[int] | None
    threads: int | None  # how many it should start, if its CPUs do not say that
    variables: dict[str, str]


def bind_tasks(launch: NodeLaunch, hiding: bool) -> list[TaskBinding]:
    """Return the bindings of the node's tasks, which must not be changed. Raises LayoutError.

    `hiding` says whether the GPUs of other jobs are hidden.
    """
    shell, host = launch.jobspec.shell, launch.host
    options = shell.cpu_affinity, shell.gpu_affinity, shell.gpu_uuids, hiding
    # Jobs of one task come in thousands, and land on the same cores.
    bind = _bind if launch.layout.size > 1 else _bind_cached
    return bind(host.inventory, host.name, launch.grant, launch.layout, options)


def _bind(
    inventory: Inventory, node: str, grant: Grant, layout: NodeTaskLayout, options: _Options
) -> list[TaskBinding]:
    (cpu_affinity, gpu_affinity, uuids, hiding), host = options, Host(node, inventory)
    entries = [group.entry for group in layout.groups for _ in range(group.size)]
    if entries and not grant.cores:
        raise LayoutError(f"it has no core on {node} to run a task on")
    pools = [(one.size, whole(grant) if grant.exclusive else one.slot) for one in layout.groups]
    cpus, threads = _cpus(cpu_affinity, pools, grant, host)
    devices = _devices(gpu_affinity, pools, grant, host)
    unhidden = devices_in(whole(grant), inventory) if hiding else None
    # A lone, pinned task may be a launcher, each of whose children would take all of its threads.
    is_lone = len(entries) == 1 and cpu_affinity.mode != "off"
    bindings = []
    for n, (entry, rank) in enumerate(zip(entries, layout.ranks, strict=True)):
        own = dict.fromkeys(("SKERRY_TASK_RANK", "FLUX_TASK_RANK"), str(rank))
        own |= dict.fromkeys(("SKERRY_TASK_LOCAL_ID", "FLUX_TASK_LOCAL_ID"), str(n))
        own |= gpu_variables(devices[n], inventory, uuids, unhidden)
        bindings.append(TaskBinding(entry, rank, cpus[n], None if is_lone else threads[n], own))
    return bindings


_bind_cached = cached(_bind, 1024, by_id=1)


def _cpus(
    option: Affinity, pools: _Pools, grant: Grant, host: Host
) -> tuple[Sequence[list[int] | None], list[int]]:
    """Return each task's CPUs, and its threads: one for each core that falls to it."""
    count, cores = sum(size for size, _ in pools), host.inventory.cores
    core_of = {cpu: core for core in mask_ids(grant.cores) for cpu in cores[core].cpus}
    if option.mode == "map":
        cpus = _mapped("CPU", option, count, list(core_of), host.name)
        used = [{core_of[cpu] for cpu in each} for each in cpus]
        users = Counter(core for each in used for core in each)
        return cpus, [max(1, len(each) // max(users[core] for core in each)) for each in used]
    dealt = _divide([(size, mask_ids(slot.cores or grant.cores)) for size, slot in pools])
    threads = list(map(len, dealt))
    # The kernel does not spread work over isolated cores, so tasks that shared them would pile up.
    apart = count > 1 and any(cores[core].isolated for core in core_of.values())
    if option.mode == "off" or (option.mode == "on" and not apart):
        return [None if option.mode == "off" else list(core_of)] * count, threads
    return [[cpu for core in each for cpu in cores[core].cpus] for each in dealt], threads


def _devices(option: Affinity, pools: _Pools, grant: Grant, host: Host) -> list[list[Device]]:
    count, granted = sum(size for size, _ in pools), devices_in(whole(grant), host.inventory)
    if option.mode == "map":
        return [
            [one for gpu in dict.fromkeys(gpus) for one in granted if one.gpu.id == gpu]
            for gpus in _mapped("GPU", option, count, [one.gpu.id for one in granted], host.name)
        ]
    # An old driver shows a process only the first slice that it is given: all would use that one.
    apart = option.mode == "on" and grant.slices and host.inventory.one_slice_per_process
    if option.mode != "per-task" and not apart:
        return [granted] * count
    # In the order of the cores that they are near, so that even divisions of the two match up.
    ordered = [
        (size, sorted(devices_in(slot, host.inventory), key=lambda one: one.gpu.near_cores[:1]))
        for size, slot in pools
    ]
    return [sorted(each, key=lambda one: one.gpu.id) for each in _divide(ordered)]


def _divide(pools: list[tuple[int, list[_T]]]) -> list[list[_T]]:
    """Return each task's items, given how many tasks want which. Equal lists are divided once."""
    users: dict[tuple[_T, ...], list[int]] = {}
    count = 0
    for size, pool in pools:
        users.setdefault(tuple(pool), []).extend(range(count, count + size))
        count += size
    dealt = {}
    for items, tasks in users.items():
        for index, task in enumerate(tasks):
            first, end = index * len(items) // len(tasks), (index + 1) * len(items) // len(tasks)
            dealt[task] = list(items[first : max(end, first + 1)])
    return [dealt[task] for task in range(count)]


def _mapped(kind: str, option: Affinity, count: int, held: list[int], node: str) -> list[list[int]]:
    """Return each task's entry of an affinity map, which is repeated if it is too short."""
    if outside := {item for entry in option.map[:count] for item in entry} - set(held):
        raise LayoutError(
            f"the {kind.lower()}-affinity map names {kind}s {idset.encode(sorted(outside))}, "
            f"but on {node} the job has {idset.encode(sorted(set(held))) or 'none'}"
        )
    return [list(entry) for entry in islice(cycle(option.map), count)]


def devices_in(slot: Slot, inventory: Inventory) -> list[Device]:
    found = [Device(gpu) for gpu in inventory.gpus if slot.gpus >> gpu.id & 1]
    if slot.slices:
        found += (Device(*one) for n, one in enumerate(inventory.slices) if slot.slices >> n & 1)
    return found


def devices_of(task: TaskPlan, grant: Grant, inventory: Inventory) -> list[Device]:
    """Return the GPUs and slices that a task is shown, in its own order."""
    held = devices_in(whole(grant), inventory)
    shown = task["variables"]["SKERRY_GPU_UUIDS"].split(",")
    named = [one for uuid in dict.fromkeys(shown) for one in held if one.uuid == uuid]
    for one in held:
        name = "ROCR_VISIBLE_DEVICES" if one.gpu.vendor == "amd" else "CUDA_VISIBLE_DEVICES"
        if not one.uuid and str(one.gpu.index) in task["variables"][name].split(","):
            named.append(one)
    return named


def gpu_variables(
    devices: list[Device], inventory: Inventory, uuids: bool, unhidden: list[Device] | None = None
) -> dict[str, str]:
    """Return a task's variables. If other GPUs are hidden, CUDA counts only the `unhidden`."""
    nvidia = [device for device in devices if device.gpu.vendor == "nvidia"]
    if unhidden is not None:
        order = sorted({one.gpu.index for one in unhidden if one.gpu.vendor == "nvidia"})
        nvidia = [Device(replace(gpu, index=order.index(gpu.index)), mig) for gpu, mig in nvidia]
    # CUDA does not count a GPU in MIG mode in its place.
    uuids_needed = inventory.needs_uuids or any(g.slices or g.mig_mode for g in inventory.gpus)
    variables = {
        "CUDA_VISIBLE_DEVICES": _names(nvidia, uuids or uuids_needed),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "SKERRY_GPU_UUIDS": ",".join(device.uuid for device in devices if device.uuid),
    }
    vendors = {gpu.vendor for gpu in inventory.gpus}
    if "amd" in vendors:
        amd = [device for device in devices if device.gpu.vendor == "amd"]
        variables["ROCR_VISIBLE_DEVICES"] = _names(amd, uuids)
        renumbered = "HIP_VISIBLE_DEVICES" if "nvidia" in vendors else "CUDA_VISIBLE_DEVICES"
        variables[renumbered] = ",".join(map(str, range(len(amd)))) or _NONE
    return variables


def _names(devices: list[Device], uuids: bool) -> str:
    # A list may not mix the two styles, and a recorded machine may lack UUIDs.
    selectors = (one.slice.uuid if one.slice else one.gpu.selector for one in devices)
    known = [name for name in selectors if name and name.startswith(("GPU-", "MIG-"))]
    if uuids and len(known) == len(devices):
        return ",".join(known) or _NONE
    names = (one.slice.uuid if one.slice else str(one.gpu.index) for one in devices)
    return ",".join(names) or _NONE
