"""Plain replays of best fit and of fragmentation gradient descent (FGD), as peers for `pack`.

Both grant whole cores and never exceed a node's memory. Ties go to the first node.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import exp

from benchmarks import alibaba
from benchmarks.alibaba import Task

_Gpus = tuple[int, ...]  # the free thousandths of each
# A node's model, its free cores and GPUs, and the same with the task on it -> the higher the better
Score = Callable[[str, int, _Gpus, int, _Gpus], float]


def best_fit(_: Sequence[Task]) -> Score:
    """The node with the least left, as fractions of the largest node's cores and GPUs."""
    return lambda model, cores, gpus, cores_left, left: -cores_left / 128 - sum(left) / 8000


def fgd(tasks: Sequence[Task]) -> Score:
    """The node whose fragmentation grows least, for the commonest classes of all the tasks."""
    classes: list[tuple[Task, int]] = []
    total = 0
    for task, count in Counter(task._replace(mebibytes=0) for task in tasks).most_common():
        if total < 0.95 * len(tasks):
            classes.append((task, count))
            total += count

    @cache
    def fragmentation(model: str, cores: int, gpus: _Gpus) -> float:
        fragments = 0
        for task, count in classes:
            usable = [free for free in gpus if free >= task.thousandths]
            fits = 0 < task.gpus <= len(usable) and task.cores <= cores
            is_host = fits and task.model in (None, model)
            fragments += count * (sum(gpus) - is_host * sum(usable))
        return fragments / total / 1000

    def score(model: str, cores: int, gpus: _Gpus, cores_left: int, left: _Gpus) -> float:
        growth = fragmentation(model, cores_left, left) - fragmentation(model, cores, gpus)
        return int(100 / (1 + exp(growth)))

    return score


class Replay:
    def __init__(self, score: Score) -> None:
        self._score = score
        self._best = cache(self._best_on)
        self._nodes = [
            (node.cores, node.mebibytes, (1000,) * node.gpus, node.model)
            for node in alibaba.machines()
        ]
        self._running: dict[int, tuple[Task, int, _Gpus]] = {}

    def start(self, number: int, task: Task) -> bool:
        best, chosen, wants = -1e9, None, task._replace(mebibytes=0)
        for rank, (cores, mebibytes, gpus, model) in enumerate(self._nodes):
            if cores >= task.cores and mebibytes >= task.mebibytes:
                found = self._best(wants, model, cores, gpus)
                if found and found[0] > best:
                    best, chosen = found[0], (task, rank, found[1])
        if chosen:
            self._running[number] = chosen
            self._add(*chosen, -1)
        return chosen is not None

    def end(self, number: int) -> None:
        self._add(*self._running.pop(number), 1)

    def _add(self, task: Task, rank: int, own: _Gpus, sign: int) -> None:
        cores, mebibytes, gpus, model = self._nodes[rank]
        gpus = tuple(free + sign * task.thousandths * (n in own) for n, free in enumerate(gpus))
        self._nodes[rank] = (
            cores + sign * task.cores,
            mebibytes + sign * task.mebibytes,
            gpus,
            model,
        )

    def _best_on(
        self, task: Task, model: str, cores: int, gpus: _Gpus
    ) -> tuple[float, _Gpus] | None:
        def score(own: _Gpus) -> tuple[float, _Gpus]:
            left = tuple(
                sorted(free - task.thousandths * (n in own) for n, free in enumerate(gpus))
            )
            return self._score(model, cores, tuple(sorted(gpus)), cores - task.cores, left), own

        scores = map(score, _choices(task, gpus)) if task.model in (None, model) else ()
        return max(scores, key=lambda each: each[0], default=None)


def _choices(task: Task, gpus: _Gpus) -> Iterator[_Gpus]:
    """Yield the sets of GPUs that the task could take, the fullest first."""
    usable = sorted((free, n) for n, free in enumerate(gpus) if free >= task.thousandths)
    if task.gpus == 1:
        yield from ((n,) for n in dict(usable).values())
    elif len(usable) >= task.gpus:
        yield tuple(n for _, n in usable[: task.gpus])
