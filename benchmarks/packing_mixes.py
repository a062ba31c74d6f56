"""The streams of tasks on which packing is measured, all derived from Alibaba's trace.

Those named `gpushare`, `multigpu`, `gpuspec` and `cpu` vary the proportions that Weng and others
vary, but are not their files.
"""

import random
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from benchmarks import alibaba
from benchmarks.alibaba import Task

_Mix = Callable[[list[Task], random.Random], list[Task]]


class Stream(NamedTuple):
    tasks: list[Task]
    ends: dict[int, list[int]]  # before each arrival, the earlier ones that end


def _with_part(is_in: Callable[[Task], bool], part: float, size: Callable[[Task], float]) -> _Mix:
    """Add copies of some tasks until they are that part of the whole."""

    def mix(tasks: list[Task], rng: random.Random) -> list[Task]:
        chosen = list(filter(is_in, tasks))
        own, whole = sum(map(size, chosen)), sum(map(size, tasks))
        return tasks + rng.choices(
            chosen, k=round((part * whole - own) / (1 - part) / own * len(chosen))
        )

    return mix


def _is_share(task: Task) -> bool:
    return 0 < task.gpu_total < 1


def _only_shares(tasks: list[Task], rng: random.Random) -> list[Task]:
    shares = list(filter(_is_share, tasks))
    return [rng.choice(shares) if task.gpus else task for task in tasks]


def _with_models(part: float) -> _Mix:
    """Tie that part of the GPU tasks to the model of some node that could run them."""

    def tied(task: Task, rng: random.Random) -> Task:
        while True:
            _, cores, mebibytes, gpus, model = rng.choice(alibaba.machines())
            if cores >= task.cores and mebibytes >= task.mebibytes and gpus >= task.gpus:
                return task._replace(model=model)

    return lambda tasks, rng: [
        tied(task, rng) if task.gpus and rng.random() < part else task for task in tasks
    ]


def _with_cores(times: float) -> _Mix:
    return lambda tasks, _: [
        task._replace(cores=min(ceil(task.cores * times), 96)) for task in tasks
    ]


def _memory_bound(tasks: list[Task], rng: random.Random) -> list[Task]:
    def scaled(task: Task) -> Task:
        return task._replace(mebibytes=int(task.mebibytes * rng.choice([0.5, 1, 1, 4])))

    return [scaled(task) if task.gpus < 2 and task.mebibytes < 150_000 else task for task in tasks]


def _all_different(tasks: list[Task], rng: random.Random) -> list[Task]:
    def varied(task: Task) -> Task:
        cores, mebibytes = (round(amount * rng.uniform(0.6, 1.4)) for amount in task[:2])
        share = rng.randint(50, 950) if _is_share(task) else task.thousandths
        return Task(cores or 1, mebibytes, task.gpus, share)

    return [varied(task) if task.gpus < 2 and task.cores < 64 else task for task in tasks]


def _as_is(tasks: list[Task], _: random.Random) -> list[Task]:
    return tasks


def _with_shares(part: float) -> _Mix:
    return _with_part(_is_share, part, lambda task: task.gpu_total)


def _with_wide(part: float) -> _Mix:
    return _with_part(lambda task: task.gpus > 1, part, lambda task: task.gpu_total)


def _with_no_gpu(part: float) -> _Mix:
    return _with_part(lambda task: not task.gpus, part, lambda task: 1)


def _filling(*phases: _Mix) -> Callable[[int], Stream]:
    """Nothing ends, and the mixes in turn ask for 130% of the GPUs."""
    return lambda seed: Stream(_arrivals(phases, seed, 1.3), {})


def _churning(mix: _Mix, load: float) -> Callable[[int], Stream]:
    """Tasks end, and those alive at once ask for that fraction of the GPUs."""

    def stream(seed: int) -> Stream:
        rng, tasks = random.Random(seed), _arrivals([mix], seed, 3 * load)
        ends: dict[int, list[int]] = {}
        for number in range(len(tasks)):
            life = int(rng.uniform(0.2, 1.8) * len(tasks) / 3)
            ends.setdefault(number + 1 + life, []).append(number)
        return Stream(tasks, ends)

    return stream


def _arrivals(phases: Sequence[_Mix], seed: int, load: float) -> list[Task]:
    mixes = (mix(alibaba.tasks(), random.Random(0)) for mix in phases)
    return [task for mix in mixes for task in alibaba.arrivals(mix, seed, load / len(phases))]


_MIXES = {
    "gpushare40": _with_shares(0.4),
    "gpushare60": _with_shares(0.6),
    "gpushare80": _with_shares(0.8),
    "gpushare100": _only_shares,
    "multigpu20": _with_wide(0.2),
    "multigpu35": _with_wide(0.35),
    "multigpu50": _with_wide(0.5),
    "multigpu60": _with_wide(0.6),
    "multigpu75": _with_wide(0.75),
    "gpuspec10": _with_models(0.1),
    "gpuspec33": _with_models(1 / 3),
    "gpuspec75": _with_models(0.75),
    "cpu250": _with_no_gpu(0.25),
    "cpu400": _with_no_gpu(0.4),
    "cores50": _with_cores(0.5),
    "cores130": _with_cores(1.3),
    "memory": _memory_bound,
    "different": _all_different,
}
STREAMS = {
    "default": _filling(_as_is),
    **{name: _filling(mix) for name, mix in _MIXES.items()},
    "drift": _filling(_only_shares, _MIXES["cpu250"], _MIXES["multigpu50"]),
    "churn75": _churning(_as_is, 0.75),
    "churn110": _churning(_as_is, 1.1),
    "multigpu50-churn75": _churning(_MIXES["multigpu50"], 0.75),
    **{f"{name}-churn110": _churning(mix, 1.1) for name, mix in _MIXES.items()},
}
