"""Numbering a job's tasks, as its `taskmap` option says. It moves no task to another node."""

import os
import stat
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from pathlib import PurePath

from skerry.jobspec import hostlist, taskmap
from skerry.jobspec.model import Jobspec
from skerry.scheduler.node.interface import Host
from skerry.scheduler.node.layout import LayoutError

_HOSTFILE_BYTES = 1 << 22


def task_ranks(
    jobspec: Jobspec, counts: Sequence[int], hosts: Sequence[Host], cwd: str
) -> Sequence[Sequence[int]]:
    """The ranks of each node's tasks."""
    scheme, value = jobspec.shell.taskmap or ("block", "")
    if scheme == "block":
        return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
    if scheme == "cyclic":
        nodes = _cyclic(counts, int(value or 1))
    elif scheme == "manual":
        nodes = taskmap.parse(value)
    else:
        nodes = _by_hostfile(str(PurePath(cwd, value)), sum(counts), hosts)
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, node in enumerate(nodes):
        if node >= len(ranks):
            raise LayoutError(f"the task map names node {node}, but the job has {len(ranks)}")
        ranks[node].append(rank)
    for mapped, count, host in zip(ranks, counts, hosts, strict=True):
        if len(mapped) != count:
            raise LayoutError(
                f"the task map puts {len(mapped)} tasks on {host.name}, which runs {count}"
            )
    return ranks


def _cyclic(counts: Sequence[int], stride: int) -> list[int]:
    turns = ((index // stride, node) for node, count in enumerate(counts) for index in range(count))
    return [node for _, node in sorted(turns)]


def _by_hostfile(path: str, tasks: int, hosts: Sequence[Host]) -> list[int]:
    nodes = {host.name: node for node, host in enumerate(hosts)}
    lines = (line.partition("#")[0] for line in _read(path).splitlines())
    listed = (name for line in lines for word in line.split() for name in hostlist.decode(word))
    names = list(islice(cycle(listed), tasks))
    for name in names:
        if name not in nodes:
            raise LayoutError(f"the hostfile {path!r} names {name!r}, which is not the job's")
    return [nodes[name] for name in names]


def _read(path: str) -> str:
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            about = os.fstat(file.fileno())
            if not stat.S_ISREG(about.st_mode) or about.st_size > _HOSTFILE_BYTES:
                raise LayoutError(f"the hostfile {path!r} must be a regular file of at most 4 MiB")
            return file.read().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise LayoutError(f"cannot read the hostfile {path!r}: {error.strerror}") from error
