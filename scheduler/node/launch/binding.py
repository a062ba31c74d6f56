"""Each task's rank, CPUs and GPUs: the part of a launch that does not depend on the job's id."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

from skerry.jobspec import idset
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import Affinity
from skerry.scheduler.model.allocation import Grant, Slot
from skerry.scheduler.model.parts import Host, NodeLaunch, TaskGroup
from skerry.scheduler.node.launch import layout
from skerry.scheduler.node.launch.devices import Device, devices_in, gpu_variables
from skerry.scheduler.node.launch.environment import rank_variables
from skerry.scheduler.node.launch.layout import LayoutError, whole

_REMEMBERED = 1024
T = TypeVar("T")


class TaskBinding(NamedTuple):
    entry: int  # which of the jobspec's task entries
    rank: int
    cpus: list[int] | None
    threads: int | None  # its share, if its CPUs do not say that
    variables: dict[str, str]


# Each inventory is held, so that the id in its key cannot pass to another.
_known: dict[object, tuple[object, list[TaskBinding]]] = {}


def bind_tasks(launch: NodeLaunch, hiding: bool) -> list[TaskBinding]:
    """Returns the bindings of the node's tasks, which must not be changed.

    `hiding` says whether the GPUs of other jobs are hidden. Raises SkerryError if a task cannot be
    bound as the job asks.
    """
    tasks, shell, inventory = launch.layout, launch.jobspec.shell, launch.host.inventory
    if tasks.size > 1:
        return _bind(launch, hiding)
    # Jobs of one task come in thousands, and land on the same cores.
    options = shell.cpu_affinity, shell.gpu_affinity, shell.gpu_uuids
    key = launch.grant, tasks.groups, id(inventory), options, hiding
    if not (known := _known.get(key)):
        if len(_known) >= _REMEMBERED:
            _known.clear()
        known = _known[key] = inventory, _bind(launch, hiding)
    return known[1]


def _bind(launch: NodeLaunch, hiding: bool) -> list[TaskBinding]:
    shell, grant, host, groups = (
        launch.jobspec.shell,
        launch.grant,
        launch.host,
        launch.layout.groups,
    )
    cpus = task_cpus(shell.cpu_affinity, groups, grant, host)
    threads = task_threads(shell.cpu_affinity, groups, grant, host)
    devices = task_devices(shell.gpu_affinity, groups, grant, host)
    unhidden = devices_in(layout.whole(grant), host.inventory) if hiding else None
    entries = [group.entry for group in groups for _ in range(group.size)]
    return [
        TaskBinding(
            entries[index],
            rank,
            cpus[index],
            threads[index],
            rank_variables(rank, index)
            | gpu_variables(devices[index], host.inventory, shell.gpu_uuids, unhidden),
        )
        for index, rank in enumerate(launch.layout.ranks)
    ]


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
