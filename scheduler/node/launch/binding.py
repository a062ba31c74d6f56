"""Each task's rank, CPUs and GPUs: the part of a launch that does not depend on the job's id."""

from typing import NamedTuple

from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.launch import affinity, layout
from skerry.scheduler.node.launch.devices import devices_in, gpu_variables
from skerry.scheduler.node.launch.environment import rank_variables

_REMEMBERED = 1024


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
    cpus = affinity.task_cpus(shell.cpu_affinity, groups, grant, host)
    threads = affinity.task_threads(shell.cpu_affinity, groups, grant, host)
    devices = affinity.task_devices(shell.gpu_affinity, groups, grant, host)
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
