"""Numbering a job's tasks, as its `taskmap` option says. It moves no task to another node."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from pathlib import PurePath

from skerry.jobspec import hostlist, taskmap
from skerry.scheduler.model.parts import Host, Launch
from skerry.scheduler.node.accounts import working_directory
from skerry.scheduler.node.launch.layout import LayoutError


def hostfile_path(launch: Launch) -> str | None:
    """The file whose text `task_ranks` needs. The daemon must not open it itself."""
    option = launch.jobspec.shell.taskmap
    if not option or option[0] != "hostfile":
        return None
    return str(PurePath(working_directory(launch.jobspec, launch.uid), option[1]))


def task_ranks(launch: Launch, counts: Sequence[int], hostfile: str) -> Sequence[Sequence[int]]:
    """The ranks of each node's tasks."""
    scheme, value = launch.jobspec.shell.taskmap or ("block", "")
    if scheme == "block":
        return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
    if scheme == "cyclic":
        nodes = _cyclic(counts, int(value or 1))
    elif scheme == "manual":
        nodes = taskmap.parse(value)
    else:
        nodes = _by_hostfile(hostfile_path(launch), hostfile, sum(counts), launch.hosts)
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, node in enumerate(nodes):
        if node >= len(ranks):
            raise LayoutError(f"the task map names node {node}, but the job has {len(ranks)}")
        ranks[node].append(rank)
    for mapped, count, host in zip(ranks, counts, launch.hosts, strict=True):
        if len(mapped) != count:
            raise LayoutError(
                f"the task map puts {len(mapped)} tasks on {host.name}, which runs {count}"
            )
    return ranks


def _cyclic(counts: Sequence[int], stride: int) -> list[int]:
    turns = ((index // stride, node) for node, count in enumerate(counts) for index in range(count))
    return [node for _, node in sorted(turns)]


def _by_hostfile(path: str | None, text: str, tasks: int, hosts: Sequence[Host]) -> list[int]:
    nodes = {host.name: node for node, host in enumerate(hosts)}
    lines = (line.partition("#")[0] for line in text.splitlines())
    listed = (name for line in lines for word in line.split() for name in hostlist.decode(word))
    names = list(islice(cycle(listed), tasks))
    for name in names:
        if name not in nodes:
            raise LayoutError(f"the hostfile {path!r} names {name!r}, which is not the job's")
    return [nodes[name] for name in names]
