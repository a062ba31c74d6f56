"""Lays a job's tasks out on its slots, and splits its launch into one for each node.

Counting never fails, and takes no longer for a billion tasks than for one. Only `split` makes an
object for each task. A job's `taskmap` changes their numbers, but moves no task to another node.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, cycle, islice
from pathlib import PurePath

from msgspec.structs import replace

from skerry.jobspec import hostlist, taskmap
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.idset import mask_ids, to_mask
from skerry.jobspec.model import Jobspec, Resource, Task
from skerry.scheduler.model import parts
from skerry.scheduler.model.allocation import Allocation, Grant, Slot
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import Host, Launch, NodeLaunch, NodeTaskLayout, TaskGroup
from skerry.scheduler.node.launch import pmi

MAX_TASKS_PER_NODE = 4096
MAX_TASKS = 1 << 18

Machines = Sequence[Host | Node]  # one for each grant


class LayoutError(SkerryError):
    """The job's tasks cannot be laid out as it asks. The message is one clause."""


def task_counts(jobspec: Jobspec, allocation: Allocation, hosts: Machines) -> Sequence[int]:
    """Return the number of tasks on each grant, which may be 0."""
    if _is_one_task(jobspec, allocation.grants):
        return [1]
    return [sum(one.size for one in node) for node in _groups(jobspec, allocation.grants, hosts)]


def split(launch: Launch, hostfile: str = "") -> list[NodeLaunch]:
    """Return a launch for each grant. `hostfile` is the text of the file at `hostfile_path`."""
    jobspec, grants, shell = launch.jobspec, launch.allocation.grants, launch.jobspec.shell
    if _is_one_task(jobspec, grants) and not (shell.taskmap or shell.pmi or shell.torch):
        return _cut(launch, [NodeTaskLayout(0, 1, 1, (0,), (TaskGroup(0, 1, grants[0].slots[0]),))])
    groups = _groups(jobspec, grants, launch.hosts)
    counts = [sum(group.size for group in node) for node in groups]
    for count, host in zip(counts, launch.hosts, strict=True):
        if count > MAX_TASKS_PER_NODE:
            limit = f"the limit of {MAX_TASKS_PER_NODE} a node"
            raise LayoutError(f"{count} tasks on {host.name} are over {limit}")
    if (size := sum(counts)) > MAX_TASKS:
        raise LayoutError(f"{size} tasks are over the limit of {MAX_TASKS} a job")
    if not size:
        raise LayoutError("it has no task to run: its slots hold none of the resources it counts")
    ranks = _ranks(launch, counts, hostfile)
    bootstrap = pmi.bootstrap_of(launch, ranks)
    layouts = [
        NodeTaskLayout(node, len(grants), size, tuple(ranks[node]), tuple(own), bootstrap)
        for node, own in enumerate(groups)
    ]
    return _cut(launch, layouts)


def without_hostfile(launch: Launch) -> Launch:
    """Return the launch with the same tasks on each node, numbered in blocks."""
    if not hostfile_path(launch):
        return launch
    shell = launch.jobspec.shell._replace(taskmap=None)
    return replace(launch, jobspec=launch.jobspec._replace(shell=shell))


def hostfile_path(launch: Launch) -> str | None:
    """Return the file that numbers the job's tasks, if any. The daemon must not open it itself.

    A relative path starts at the user's home, on the node that reads it.
    """
    option = launch.jobspec.shell.taskmap
    if not option or option[0] != "hostfile":
        return None
    return str(PurePath(launch.jobspec.cwd or "", option[1]))


def whole(grant: Grant) -> Slot:
    """Return all of a grant as one slot, with the GPUs that it has shares of."""
    gpus = grant.gpus | grant.shared_gpus if grant.gpu_shares else grant.gpus
    return Slot("", grant.cores, gpus, grant.slices)


def _is_one_task(jobspec: Jobspec, grants: Sequence[Grant]) -> bool:
    """Return whether the job is one task on one slot. Such jobs come in thousands."""
    task = jobspec.tasks[0]
    is_one = len(grants) == len(grants[0].slots) == len(jobspec.tasks) == task.count == 1
    return is_one and not (task.resource or jobspec.nested or jobspec.shell.per_resource)


def _groups(jobspec: Jobspec, grants: Sequence[Grant], hosts: Machines) -> list[list[TaskGroup]]:
    if jobspec.nested:
        return [[] if node else [TaskGroup(0, 1, whole(one))] for node, one in enumerate(grants)]
    if jobspec.shell.per_resource:
        kind, count = jobspec.shell.per_resource
        sizes = (count * (grant.cores.bit_count() if kind == "core" else 1) for grant in grants)
        return [[TaskGroup(0, n, whole(grant))] for n, grant in zip(sizes, grants, strict=True)]
    groups: list[list[TaskGroup]] = [[] for _ in grants]
    for entry in range(len(jobspec.tasks)):
        for node, more in zip(groups, _entry(jobspec, entry, grants, hosts), strict=True):
            node.extend(group for group in more if group.size)
    return groups


def _entry(
    jobspec: Jobspec, entry: int, grants: Sequence[Grant], hosts: Machines
) -> Iterable[Iterable[TaskGroup]]:
    task = jobspec.tasks[entry]
    slots = [[slot for slot in grant.slots if slot.label == task.slot] for grant in grants]
    if task.per == "per_slot":
        return [[TaskGroup(entry, task.count, slot) for slot in node] for node in slots]
    vertex = next(one for one in _below(jobspec.request.resources) if one.label == task.slot)
    inside = list(_below(vertex.children))
    has_spare_tasks = task.count > sum(map(len, slots)) and not all(slots)
    if (task.resource or has_spare_tasks) and any(one.type == "node" for one in inside):
        # Such a slot is listed on its first node only, but holds all that the job has of each.
        labels = {task.slot, *(one.label for one in inside)}
        slots = [
            [whole(grant)] if all(slot.label in labels for slot in grant.slots) else node
            for grant, node in zip(grants, slots, strict=True)
        ]
    if task.per == "total":
        counts = _deal(task.count, [len(node) for node in slots], grants)
        return [_spread(entry, count, node) for count, node in zip(counts, slots, strict=True)]
    return [
        _per_resource(entry, task, node, host.inventory, vertex)
        for node, host in zip(slots, hosts, strict=True)
    ]


def _deal(total: int, room: list[int], grants: Sequence[Grant]) -> list[int]:
    """Deal tasks as Flux does: round the nodes, the largest first, while they have slots."""
    if not any(room):
        return room
    rounds, left = divmod(total, sum(room))
    counts = [rounds * slots for slots in room]
    order = sorted(range(len(room)), key=lambda node: -grants[node].cores.bit_count())
    depth = 0
    while left:
        order = [node for node in order if room[node] > depth][:left]
        for node in order:
            counts[node] += 1
        left -= len(order)
        depth += 1
    return counts


def _spread(entry: int, count: int, slots: list[Slot]) -> Iterator[TaskGroup]:
    for index, slot in enumerate(slots):
        yield TaskGroup(entry, count // len(slots) + (index < count % len(slots)), slot)


def _per_resource(
    entry: int, task: Task, slots: list[Slot], inventory: Inventory, vertex: Resource
) -> Iterator[TaskGroup]:
    kind = task.resource or ""
    if kind == "node" and slots:
        cores = gpus = slices = 0
        for slot in slots:
            cores, gpus, slices = cores | slot.cores, gpus | slot.gpus, slices | slot.slices
        slots = [Slot(task.slot, cores, gpus, slices)]
    for slot in slots:
        if kind in ("socket", "numanode"):
            for domain in _domains(slot, kind, inventory):
                yield TaskGroup(entry, task.count, domain)
        else:
            held = {"node": 1, "core": slot.cores, "gpu": slot.gpus, "mig": slot.slices}
            amount = held[kind].bit_count() if kind in held else _requested(kind, vertex.children)
            yield TaskGroup(entry, task.count * amount, slot)


def _domains(slot: Slot, kind: str, inventory: Inventory) -> list[Slot]:
    """Cut a slot up by socket or NUMA node. A piece near none of its GPUs gets them all."""
    domains: dict[int, int] = {}
    for core in map(inventory.cores.__getitem__, mask_ids(slot.cores)):
        domain = core.socket if kind == "socket" else core.numa
        domains[domain] = domains.get(domain, 0) | 1 << core.id
    pieces = []
    for cores in domains.values():
        near = to_mask(gpu.id for gpu in inventory.gpus if to_mask(gpu.near_cores) & cores)
        pieces.append(slot._replace(cores=cores, gpus=slot.gpus & near or slot.gpus))
    return pieces


def _requested(kind: str, resources: Iterable[Resource]) -> int:
    return sum(
        one.count.min * (1 if one.type == kind else _requested(kind, one.children))
        for one in resources
    )


def _below(resources: Iterable[Resource]) -> Iterator[Resource]:
    for resource in resources:
        yield resource
        yield from _below(resource.children)


def _ranks(launch: Launch, counts: Sequence[int], hostfile: str) -> Sequence[Sequence[int]]:
    """Return the ranks of each node's tasks."""
    scheme, value = launch.jobspec.shell.taskmap or ("block", "")
    if scheme == "block":
        return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
    if scheme == "cyclic":
        stride = int(value or 1)
        turns = ((n // stride, node) for node, count in enumerate(counts) for n in range(count))
        nodes = [node for _, node in sorted(turns)]
    elif scheme == "manual":
        nodes = taskmap.parse(value)
    else:
        nodes = _by_hostfile(launch, hostfile, sum(counts))
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, node in enumerate(nodes):
        if node >= len(ranks):
            raise LayoutError(f"the task map names node {node}, but the job has {len(ranks)}")
        ranks[node].append(rank)
    for put, count, host in zip(map(len, ranks), counts, launch.hosts, strict=True):
        if put != count:
            raise LayoutError(f"the task map puts {put} tasks on {host.name}, which runs {count}")
    return ranks


def _by_hostfile(launch: Launch, text: str, tasks: int) -> list[int]:
    nodes = {host.name: node for node, host in enumerate(launch.hosts)}
    lines = (line.partition("#")[0] for line in text.splitlines())
    listed = (name for line in lines for word in line.split() for name in hostlist.decode(word))
    try:
        return [nodes[name] for name in islice(cycle(listed), tasks)]
    except KeyError as name:
        path = hostfile_path(launch)
        raise LayoutError(f"the hostfile {path!r} names {name}, which is not the job's") from None


def _cut(launch: Launch, layouts: Sequence[NodeTaskLayout]) -> list[NodeLaunch]:
    return [
        NodeLaunch(
            key=PartKey(launch.job, launch.attempt, grant.rank),
            jobspec=launch.jobspec,
            grant=grant,
            host=host,
            layout=tasks,
            uid=launch.uid,
            copy=launch.copy,
            url=launch.url,
            token=launch.token,
            warnings=launch.warnings,
            appends=launch.appends,
            owners=_claims_on(grant.rank, launch) if launch.owners else (),
            variables=launch.variables,
        )
        for grant, host, tasks in zip(launch.allocation.grants, launch.hosts, layouts, strict=True)
    ]


def _claims_on(rank: int, launch: Launch) -> tuple[parts.MemoryClaim, ...]:
    return tuple(
        parts.MemoryClaim(held.memory, held.exclusive, owner.job, owner.attempt)
        for owner in launch.owners
        if (held := owner.grants.get(rank))
    )
