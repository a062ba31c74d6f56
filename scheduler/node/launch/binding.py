"""Each task's rank, CPUs and GPUs: the part of a launch that does not depend on the job's id."""

from collections.abc import Sequence
from typing import NamedTuple

from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.parts import Launch
from skerry.scheduler.node.launch import affinity, layout
from skerry.scheduler.node.launch.devices import devices_in, gpu_variables
from skerry.scheduler.node.launch.environment import rank_variables
from skerry.scheduler.node.launch.ranks import task_ranks

_REMEMBERED = 1024


class TaskBinding(NamedTuple):
    entry: int  # which of the jobspec's task entries
    rank: int
    cpus: list[int] | None
    threads: int | None  # its share, if its CPUs do not say that
    variables: dict[str, str]


class Seating:
    """Remembers the seats of one-task jobs, which come in thousands and land on the same cores."""

    def __init__(self) -> None:
        # Each inventory is held, so that the id in its key cannot pass to another.
        self._known: dict[object, tuple[object, list[list[TaskBinding]]]] = {}

    def seats(
        self, launch: Launch, hostfile: str, hiding: Sequence[bool]
    ) -> list[list[TaskBinding]]:
        """Each node's seats, which must not be changed. Raises SkerryError if there are none.

        `hiding` says, for each node, whether the GPUs of others are hidden there.
        """
        jobspec, inventory = launch.jobspec, launch.hosts[0].inventory
        if len(launch.hosts) > 1 or not _has_one_task_a_slot(jobspec):
            return _seats(launch, hostfile, hiding)
        key = launch.allocation, id(inventory), jobspec.tasks[0].slot, _options(jobspec), hiding[0]
        if known := self._known.get(key):
            return known[1]
        seats = _seats(launch, hostfile, hiding)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        if len(seats[0]) == 1:
            self._known[key] = inventory, seats
        return seats


def _has_one_task_a_slot(jobspec: Jobspec) -> bool:
    first, *others = jobspec.tasks
    rearranged = jobspec.shell.taskmap or jobspec.shell.per_resource
    return first.per == "per_slot" and first.count == 1 and not (others or rearranged)


def _options(jobspec: Jobspec) -> object:
    return jobspec.shell.cpu_affinity, jobspec.shell.gpu_affinity, jobspec.shell.gpu_uuids


def _seats(launch: Launch, hostfile: str, hiding: Sequence[bool]) -> list[list[TaskBinding]]:
    crews = layout.lay_out(launch.jobspec, launch.allocation, launch.hosts)
    counts = [sum(crew.size for crew in node) for node in crews]
    ranks = task_ranks(launch, counts, hostfile)
    return [
        node_seats(launch, node, crews[node], list(ranks[node]), hiding[node])
        for node in range(len(crews))
    ]


def node_seats(
    launch: Launch, node: int, crews: list[layout.TaskGroup], ranks: list[int], hiding: bool
) -> list[TaskBinding]:
    shell, grant, host = launch.jobspec.shell, launch.allocation.grants[node], launch.hosts[node]
    cpus = affinity.task_cpus(shell.cpu_affinity, crews, grant, host)
    threads = affinity.task_threads(shell.cpu_affinity, crews, grant, host)
    devices = affinity.task_devices(shell.gpu_affinity, crews, grant, host)
    unhidden = devices_in(layout.whole(grant), host.inventory) if hiding else None
    entries = [n for crew in crews for n in [launch.jobspec.tasks.index(crew.task)] * crew.size]
    return [
        TaskBinding(
            entries[index],
            rank,
            cpus[index],
            threads[index],
            rank_variables(rank, index)
            | gpu_variables(devices[index], host.inventory, shell.gpu_uuids, unhidden),
        )
        for index, rank in enumerate(ranks)
    ]
