"""The CPUs and the GPUs of each task on one node."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from typing import TypeVar

from skerry.jobspec import idset
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import Affinity
from skerry.scheduler.model.allocation import Grant, Slot
from skerry.scheduler.model.parts import Host, TaskGroup
from skerry.scheduler.node.launch.devices import Device, devices_in
from skerry.scheduler.node.launch.layout import LayoutError, whole

T = TypeVar("T")


def task_cpus(
    option: Affinity, crews: Sequence[TaskGroup], grant: Grant, host: Host
) -> Sequence[list[int] | None]:
    count = sum(crew.size for crew in crews)
    if count and not grant.cores:
        raise LayoutError(f"it has no core on {host.name} to run a task on")
    if option.mode == "off":
        return [None] * count
    cores = host.inventory.cores
    granted = [cores[core] for core in mask_ids(grant.cores)]
    cpus = [cpu for core in granted for cpu in core.cpus]
    if option.mode == "map":
        _check_map("cpu-affinity", "CPUs", option, count, cpus, host)
        return [list(entry) for entry in islice(cycle(option.map), count)]
    # The kernel does not spread work over isolated cores, so tasks that shared them would pile up.
    apart = count > 1 and any(core.isolated for core in granted)
    if option.mode == "on" and not apart:
        return [cpus] * count
    shares = _core_shares(crews, grant)
    return [[cpu for core in share for cpu in cores[core].cpus] for share in shares]


def task_threads(
    option: Affinity, crews: Sequence[TaskGroup], grant: Grant, host: Host
) -> Sequence[int | None]:
    """One for each core of a task's share.

    A lone, pinned task has None. It may be a launcher, each of whose children would take them all.
    """
    count = sum(crew.size for crew in crews)
    if count == 1 and option.mode != "off":
        return [None]
    if option.mode != "map":
        return [len(share) for share in _core_shares(crews, grant)]
    cores = host.inventory.cores
    core_of = {cpu: core for core in mask_ids(grant.cores) for cpu in cores[core].cpus}
    used = [{core_of[cpu] for cpu in entry} for entry in islice(cycle(option.map), count)]
    users = Counter(core for each in used for core in each)
    return [max(1, len(each) // max(users[core] for core in each)) for each in used]


def _core_shares(crews: Sequence[TaskGroup], grant: Grant) -> list[list[int]]:
    return _share_out(
        [(size, mask_ids(slot.cores or grant.cores)) for size, slot in _groups(crews, grant)]
    )


def task_devices(
    option: Affinity, crews: Sequence[TaskGroup], grant: Grant, host: Host
) -> Sequence[list[Device]]:
    count = sum(crew.size for crew in crews)
    granted = devices_in(whole(grant), host.inventory)
    if option.mode == "map":
        _check_map("gpu-affinity", "GPUs", option, count, [one.gpu.id for one in granted], host)
        return [
            [one for gpu in dict.fromkeys(entry) for one in granted if one.gpu.id == gpu]
            for entry in islice(cycle(option.map), count)
        ]
    # An old driver shows a process only the first slice that it is given: all would use that one.
    apart = option.mode == "on" and grant.slices and host.inventory.one_slice_per_process
    if option.mode != "per-task" and not apart:
        return [granted] * count
    # In the order of the cores that they are near, so that even shares of the two match up.
    shares = _share_out(
        [
            (size, sorted(devices_in(slot, host.inventory), key=lambda one: one.gpu.near_cores[:1]))
            for size, slot in _groups(crews, grant)
        ]
    )
    return [sorted(share, key=lambda one: one.gpu.id) for share in shares]


def _groups(crews: Sequence[TaskGroup], grant: Grant) -> list[tuple[int, Slot]]:
    """What each crew's tasks divide. On an exclusive node that is the whole of it."""
    return [(crew.size, whole(grant) if grant.exclusive else crew.slot) for crew in crews]


def _share_out(groups: list[tuple[int, list[T]]]) -> list[list[T]]:
    """Each task's share, given how many tasks want which items. Equal lists are divided once."""
    sharers: dict[tuple[T, ...], list[int]] = {}
    count = 0
    for size, items in groups:
        sharers.setdefault(tuple(items), []).extend(range(count, count + size))
        count += size
    shares: list[list[T]] = [[] for _ in range(count)]
    for pool, tasks in sharers.items():
        for index, task in enumerate(tasks):
            first = index * len(pool) // len(tasks)
            end = (index + 1) * len(pool) // len(tasks)
            shares[task] = list(pool[first : max(end, first + 1)])
    return shares


def _check_map(
    name: str, things: str, option: Affinity, count: int, granted: list[int], host: Host
) -> None:
    if outside := {item for entry in option.map[:count] for item in entry} - set(granted):
        raise LayoutError(
            f"the {name} map names {things} {idset.encode(sorted(outside))}, "
            f"but on {host.name} the job has {idset.encode(sorted(set(granted))) or 'none'}"
        )
