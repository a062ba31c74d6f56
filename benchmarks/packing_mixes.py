"""The streams of tasks on which packing is measured, all derived from Alibaba's trace.

The first six follow the proportions of Weng and others' variants, but are not their files.
"""

import random
from collections.abc import Callable, Sequence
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


def _with_models(tasks: list[Task], rng: random.Random) -> list[Task]:
    """Tie a third of the GPU tasks to the model of some node that could run them."""

    def tied(task: Task) -> Task:
        while True:
            _, cores, mebibytes, gpus, model = rng.choice(alibaba.machines())
            if cores >= task.cores and mebibytes >= task.mebibytes and gpus >= task.gpus:
                return task._replace(model=model)

    return [tied(task) if task.gpus and rng.random() < 1 / 3 else task for task in tasks]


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


_MANY_SHARES = _with_part(_is_share, 0.6, lambda task: task.gpu_total)
_MANY_WIDE = _with_part(lambda task: task.gpus > 1, 0.5, lambda task: task.gpu_total)
_MANY_CPU = _with_part(lambda task: not task.gpus, 0.25, lambda task: 1)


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


STREAMS = {
    "default": _filling(_as_is),
    "gpushare60": _filling(_MANY_SHARES),
    "gpushare100": _filling(_only_shares),
    "multigpu50": _filling(_MANY_WIDE),
    "gpuspec33": _filling(_with_models),
    "cpu250": _filling(_MANY_CPU),
    "memory": _filling(_memory_bound),
    "different": _filling(_all_different),
    "drift": _filling(_only_shares, _MANY_CPU, _MANY_WIDE),
    "churn75": _churning(_as_is, 0.75),
    "churn110": _churning(_as_is, 1.1),
    "multigpu-churn75": _churning(_MANY_WIDE, 0.75),
    "multigpu-churn110": _churning(_MANY_WIDE, 1.1),
}
