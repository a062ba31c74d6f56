"""Reservations for wide jobs, on nodes that small ones have fragmented."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, Daemon, serving

_NODES, _WAITING, _EXITS, _SMALL = 1000, 100, 3, 100


def _running(rng: random.Random) -> dict[str, Any]:
    memory, duration = f"{rng.randrange(1, 40)}GB", rng.randrange(600, 7200)
    cores, gpus = rng.choice([9, 10, 18]), rng.choice([0, 1])
    return {"cores": cores, "gpus": gpus, "memory": memory, "duration": duration}


def _waiting(rng: random.Random) -> dict[str, Any]:
    nodes = rng.choice([1, 2, 8, _NODES // 20, _NODES // 4])
    size = {"cores": rng.randrange(12, 41), "gpus": rng.randrange(3)}
    memory, duration = f"{rng.randrange(10, 200)}GB", rng.randrange(600, 7200)
    return {"nodes": nodes, "tasks": nodes, "memory": memory, "duration": duration} | size


def exits(python: str) -> Iterator[str]:
    """One exit on 1,000 full nodes, while 100 different jobs of up to 250 nodes wait."""
    cluster = "--topology", GPU_NODE, "--nodes", _NODES, "--exec", "none"
    for policy in "easy", "hybrid", "conservative":
        rng = random.Random(2)
        with serving(*cluster, "--queue-policy", policy, python=python) as daemon:
            running = daemon.submit_all(_running(rng) for _ in range(3 * _NODES))
            daemon.submit_all(_waiting(rng) for _ in range(_WAITING))
            settle(daemon)
            with metered(daemon) as cost:
                for job in running[:_EXITS]:
                    daemon.call("POST", f"/v1/jobs/{job}/cancel")
                    settle(daemon)
            yield f"{policy}: {cost.each(_EXITS)}"


def _small_jobs(daemon: Daemon, limit: int) -> str:
    """Keep four one-core jobs running, and replace the oldest."""
    small = {"cores": 1} | ({"duration": limit} if limit else {})
    running = deque(daemon.submit_all([small] * 4))
    with metered(daemon) as cost:
        for _ in range(_SMALL):
            running += daemon.submit_all([small])
            daemon.call("POST", f"/v1/jobs/{running.popleft()}/cancel")
    for job in running:
        daemon.call("POST", f"/v1/jobs/{job}/cancel")
    return cost.each(_SMALL)


def wide(python: str) -> Iterator[str]:
    """Small jobs on fragmented nodes, before and while a job waits for half of those."""
    for nodes, has_limits in (4000, True), (4000, False), (11_000, True):
        rng, unlimited = random.Random(2), {} if has_limits else {"duration": 0}
        with serving(
            "--topology", GPU_NODE, "--nodes", nodes, "--exec", "none", python=python
        ) as daemon:
            daemon.submit_all(_running(rng) | unlimited for _ in range(nodes * 5 // 2))
            settle(daemon)
            yield f"{nodes} nodes, {'with' if has_limits else 'without'} time limits"
            yield f"  nothing waits: {_small_jobs(daemon, 60)}"
            with metered(daemon) as cost:
                daemon.submit_all([{"nodes": nodes // 2, "tasks": nodes // 2, "cores": 36}])
                settle(daemon)
            yield f"  the wide job: {cost}"
            for label, limit in ("short", 60), ("long", 90_000), ("endless", 0):
                yield f"  {label} ones behind it: {_small_jobs(daemon, limit)}"


WORK = exits, wide
