"""What the mix does to locality, beside `pack`'s order alone, at equal loads.

The nodes are Alibaba's with two sockets each, and NVLink between the GPUs of a socket: pairs as on
Sierra where there are four GPUs, and fours as in a DGX-1 where there are eight.
"""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

from benchmarks import alibaba
from benchmarks.alibaba import Task
from benchmarks.packing_mixes import STREAMS
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.parser import parse
from skerry.scheduler.graph import config
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory

LOADS = 50, 80, 90, 100  # percentages of the GPUs. The last stands for the end of the stream.
_NVLINK = 50_000  # MB/s


@cache
def _cluster() -> Cluster:
    text = alibaba.config().replace("\ngpus =", "\nsockets = 2\ngpus =")
    nodes = config.apply(None, tomllib.loads(text), Path()).nodes
    return Cluster.of((node.name, _linked(node.inventory)) for node in nodes)


@cache
def _linked(inventory: Inventory) -> Inventory:
    gpus = []
    for gpu in inventory.gpus:
        peers = (g.id for g in inventory.gpus if g.near_cores == gpu.near_cores and g is not gpu)
        gpus.append(replace(gpu, links=tuple((peer, _NVLINK) for peer in peers)))
    return replace(inventory, gpus=tuple(gpus))


def at_loads(tasks: Sequence[Task], *, by_mix: bool) -> Iterator[tuple[float, float]]:
    """Yield for each load the percentage of GPU jobs that have a distant core, and of the jobs of
    two or four GPUs that have two without a link.
    """
    matcher, state = Matcher(_cluster()), State(_cluster())
    request = cache(lambda task: parse(task.job()).request)
    loads, held = [load * alibaba.gpu_count() / 100 for load in LOADS], 0.0
    distant, unlinked = list[bool](), list[bool]()
    for task in tasks:
        if allocation := matcher.match(request(task), state, mix=state.mix if by_mix else None):
            state.take(allocation)
            held += task.gpu_total
            ((rank, cores, *_, slots, _),) = allocation.grants
            gpus = [state.cluster.nodes[rank].inventory.gpus[n] for n in mask_ids(slots[0].gpus)]
            if gpus:
                near = {core for gpu in gpus for core in gpu.near_cores}
                distant.append(not near.issuperset(mask_ids(cores)))
            if len(gpus) in (2, 4):
                unlinked.append(len({gpu.near_cores for gpu in gpus}) > 1)
        if held > loads[0]:
            del loads[0]
            yield 100 * fmean(distant), 100 * fmean(unlinked)
    yield from [(100 * fmean(distant), 100 * fmean(unlinked))] * len(loads)


def report(seeds: Sequence[int]) -> None:
    loads = " | ".join(f"{load}% allocated" if load < 100 else "At the end" for load in LOADS)
    print(f"| Distant cores / no NVLink, % | {loads} |\n{'|---' * (len(LOADS) + 1)}|")
    for mix in "default", "multigpu50":
        for by_mix in False, True:
            runs = [list(at_loads(STREAMS[mix](seed).tasks, by_mix=by_mix)) for seed in seeds]
            means = (map(fmean, zip(*each, strict=True)) for each in zip(*runs, strict=True))
            cells = " | ".join("{:.1f} / {:.1f}".format(*each) for each in means)
            print(f"| {mix}, {'pack' if by_mix else 'its order alone'} | {cells} |", flush=True)
