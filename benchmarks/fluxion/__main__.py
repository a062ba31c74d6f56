"""Untidy work beside Fluxion: python -m benchmarks.fluxion [NAME...]

It needs `flux`, with Fluxion, on PATH. Both get the same jobspecs, which ask for no memory, since
Flux's resource sets have none. A cost is the CPU time of Skerry's daemon, or of Flux's broker.
"""

import random
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.fluxion.sides import GPUS, fluxion, skerry
from benchmarks.meter import settle
from benchmarks.rounds import report
from skerry.jobspec.builder import build


def _job(duration: float, **request: Any) -> dict[str, Any]:
    return build(["true"], duration=duration, **request)


def _milliseconds_each(side: Any, count: int, work: Callable[[int], object]) -> float:
    before = side.cpu_seconds()
    for number in range(count):
        work(number)
    return 1000 * (side.cpu_seconds() - before) / count


def exits(started: Any) -> float:
    """One exit under `hybrid`, on 1,000 fragmented nodes, while 100 different wide jobs wait."""
    rng, nodes = random.Random(2), 1000
    running = [
        _job(rng.randrange(600, 7200), cores=rng.choice([10, 11, 20]), gpus=rng.randrange(2))
        for _ in range(3 * nodes)
    ]
    waiting = [
        _job(rng.randrange(600, 7200), nodes=width, tasks=width, cores=rng.randrange(12, 44))
        for width in rng.choices([1, 2, 8, 50, 250], k=100)
    ]
    with started(nodes, "hybrid") as side:
        ids = side.submit(running)
        settle(side, 600)
        side.submit(waiting)
        settle(side, 600)
        return _milliseconds_each(side, 3, lambda n: (side.cancel(ids[n]), settle(side, 600)))


def wide(started: Any) -> float:
    """A small job on 4,000 nodes, while a job of 2,000 nodes waits."""
    with started(4000, "easy") as side:
        side.submit([_job(9000, nodes=3000), _job(600, nodes=2000)])
        settle(side, 600)
        return _milliseconds_each(side, 10, lambda _: side.wait(side.submit([_job(0.01)])[0]))


def variety(started: Any) -> float:
    """A job from submission to end, on 16 nodes, when 2,000 with 160 requests are queued."""
    rng, count = random.Random(1), 2000
    jobs = [
        _job(rng.uniform(0.02, 0.1), cores=rng.randint(1, 40), gpus=rng.randint(1, GPUS))
        for _ in range(count)
    ]
    with started(16, "easy") as side:
        return _milliseconds_each(side, 1, lambda _: (side.submit(jobs), side.drain())) / count


def backfill(started: Any) -> float:
    """Wall time until a one-core job runs behind 10,000 GPU jobs, but a minute at most."""
    rng, patience = random.Random(1), 60
    jobs = [_job(rng.uniform(1, 5), cores=rng.randint(1, 8), gpus=1) for _ in range(10_000)]
    with started(16, "easy") as side:
        side.submit(jobs)
        time.sleep(3)
        start, (small,) = time.perf_counter(), side.submit([_job(0.1)])
        while not side.has_run(small) and time.perf_counter() < start + patience:
            time.sleep(0.005)
        return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    for work in exits, wide, variety, backfill:
        if work.__name__ in sys.argv or not sys.argv[1:]:
            figures = {"Skerry": work(skerry), "Fluxion": work(fluxion)}
            report(f"ms: {work.__doc__}", figures, "Skerry")
