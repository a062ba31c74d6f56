"""Reservations for wide jobs, on nodes that small ones have fragmented."""

import random
from collections.abc import Iterator
from typing import Any

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, scratch, serving
from skerry.jobspec.builder import build

_NODES, _WAITING, _EXITS = 1000, 100, 3


def _running(rng: random.Random) -> dict[str, Any]:
    memory, duration = f"{rng.randrange(1, 40)}GB", rng.randrange(600, 7200)
    cores, gpus = rng.choice([10, 11, 20]), rng.choice([0, 1])
    return {"cores": cores, "gpus": gpus, "memory": memory, "duration": duration}


def _waiting(rng: random.Random) -> dict[str, Any]:
    nodes = rng.choice([1, 2, 8, _NODES // 20, _NODES // 4])
    size = {"cores": rng.randrange(12, 44), "gpus": rng.randrange(3)}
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


def wide(python: str) -> Iterator[str]:
    """Small jobs, one by one on 4,000 nodes, before and while a job of 2,000 nodes waits."""
    small, count = build(["true"], duration=0.01), 100
    with scratch() as directory:
        (config := directory / "cluster.toml").write_text('[[node]]\nhosts="n[0-3999]"\ncores=8\n')
        with serving("--config", config, "--exec", "none", python=python) as daemon:
            for label, nodes in ("nothing waits", 3000), ("one waits", 2000):
                daemon.call("POST", "/v1/jobs", build(["true"], nodes=nodes, duration=9000))
                settle(daemon)
                with metered(daemon) as cost:
                    for _ in range(count):
                        daemon.wait(daemon.call("POST", "/v1/jobs", small)["id"])
                yield f"{label}: {cost.each(count)}"


WORK = exits, wide
