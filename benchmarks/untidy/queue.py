"""Many different jobs that wait."""

import random
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, serving

_CLUSTER = "--topology", GPU_NODE, "--nodes", 16, "--exec", "none"


def _different(count: int, shortest: float, longest: float) -> list[dict[str, Any]]:
    """One-GPU jobs, each with its own amount of memory."""
    rng = random.Random(1)
    return [
        {"gpus": 1, "memory": f"{10**6 + 100 * n}kB", "duration": rng.uniform(shortest, longest)}
        for n in range(count)
    ]


def _unlike(count: int) -> list[dict[str, Any]]:
    """Jobs that lack different things: a GPU, a share of one, memory, or several nodes."""
    rng, jobs = random.Random(1), _different(count, 1, 5)
    for job in jobs:
        job |= rng.choice(
            [
                {"cores": rng.randint(1, 4)},
                {"gpus": 0, "gpu_memory": f"{rng.randint(9000, 14000)}MB"},
                {"gpus": 0, "memory": f"{rng.randint(130_000, 200_000)}MB"},
                {"nodes": (nodes := rng.randint(2, 4)), "tasks": nodes},
            ]
        )
    return jobs


def backfill(python: str) -> Iterator[str]:
    """A one-core job that fits, behind different ones that wait while others end."""
    for label, policy, waiting in (
        ("10,000", "easy", _different(10_000, 1, 5)),
        ("100,000", "easy", _different(100_000, 1, 5)),
        ("100,000 that lack different things", "easy", _unlike(100_000)),
        ("10,000 under hybrid", "hybrid", _different(10_000, 1, 5)),
        ("10,000 under conservative", "conservative", _different(10_000, 1, 5)),
        ("10,000 that lack different things, under conservative", "conservative", _unlike(10_000)),
    ):
        with serving(*_CLUSTER, "--queue-policy", policy, python=python) as daemon:
            gate = daemon.submit(nodes=16, duration=1000)
            daemon.submit_all(waiting)
            daemon.call("POST", f"/v1/jobs/{gate}/cancel")
            # This one also waits until the requests before it have been read.
            with metered(daemon) as cost:
                first = daemon.call("GET", f"/v1/jobs/{daemon.submit(duration=0.1)}?wait=20")
            wait = f"{first['t_run'] - first['t_submit']:.2f}" if first["t_run"] else "over 20"
            yield f"behind {label}: one that comes straight after them waits {wait} s; {cost}"
            time.sleep(3)
            with metered(daemon) as cost:
                small = []
                for _ in range(10):
                    small.append(daemon.submit(duration=0.1))
                    time.sleep(0.2)
                jobs = [daemon.call("GET", f"/v1/jobs/{id}?wait=1") for id in small]
            waits = [job["t_run"] - job["t_submit"] for job in jobs if job["t_run"]]
            longest = f"the slowest after {1000 * max(waits, default=0):.0f} ms"
            yield f"  later, {len(waits)} of {len(jobs)} start, {longest}; {cost}"


def variety(python: str) -> Iterator[str]:
    """What a job costs, from its submission to its end, as more different ones are queued."""
    for count in 400, 4000:
        with serving(*_CLUSTER, python=python) as daemon:
            with metered(daemon) as cost:
                daemon.submit_all(_different(count, 0.1, 0.5))
                while daemon.call("GET", "/v1/jobs?state=active&limit=1")["jobs"]:
                    time.sleep(0.5)
                settle(daemon)
            yield f"{count:,} jobs: {cost.each(count)}"


WORK = backfill, variety
