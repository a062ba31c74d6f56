"""Saying why jobs wait, and the other reads that grow with the queue or the cluster."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks import alibaba
from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, Daemon, serving

_SAMPLE, _PAGE = 300, 1000
_NODES, _WAITING = 11_000, 100_000
_PATHS = (
    *(f"/v1/resources?format={format}" for format in ("json", "text", "R", "jgf")),
    *("/v1/instance", "/v1/queues", "/ui/map", "/ui/timeline?seconds=3600"),
    f"/v1/jobs?state=running&limit={_PAGE}",
)


def _listed_and_fitted(daemon: Daemon, jobs: list[dict[str, Any]]) -> Iterator[str]:
    with metered(daemon) as cost:
        listed = daemon.call("GET", f"/v1/jobs?state=sched&limit={_PAGE}")["jobs"]
    yield f"a list of {dict(Counter(job['reason']['code'] for job in listed))}: {cost}"
    with metered(daemon) as cost:
        jobspecs = [{"command": ["true"]} | job for job in jobs[:_PAGE]]
        results = daemon.call("POST", "/v1/fit", {"jobspecs": jobspecs})["results"]
    yield f"a fit of {dict(Counter(each['status'] for each in results))}: {cost}"


def reasons(python: str) -> Iterator[str]:
    """Alibaba's cluster: single submissions that start and that wait; then a list, and a fit."""
    tasks = alibaba.arrivals(alibaba.tasks(), seed=42, load=1.4)
    different = [task._replace(mebibytes=task.mebibytes + n % 997) for n, task in enumerate(tasks)]
    for label, each in ("as recorded", tasks), ("with memory of their own", different):
        jobs, done = [task.job() for task in each], 0
        with alibaba.cluster(python) as daemon:
            for first in 4000, len(jobs) - _SAMPLE:
                daemon.submit_all(jobs[done:first])
                settle(daemon)
                done = first + _SAMPLE
                with metered(daemon) as cost:
                    replies = [daemon.call("POST", "/v1/jobs", job) for job in jobs[first:done]]
                waiting = sum(reply["state"] == "SCHED" for reply in replies)
                yield f"{_SAMPLE} {label}, of which {waiting} wait: {cost.each(_SAMPLE)}"
            yield from _listed_and_fitted(daemon, jobs)


def _any_job(rng: random.Random, least_cores: int, most_cores: int) -> dict[str, Any]:
    job = {"cores": rng.randint(least_cores, most_cores), "gpus": rng.choice([0, 1, 1, 2])}
    return job | {
        "memory": f"{rng.randrange(1000, 60_000)}MB",
        "duration": rng.randrange(600, 9000),
    }


def reads(python: str) -> Iterator[str]:
    """Every large read, on 11,000 fragmented nodes, while 100,000 different jobs wait."""
    rng = random.Random(1)
    with serving(
        "--topology", GPU_NODE, "--nodes", _NODES, "--exec", "none", python=python
    ) as daemon:
        ids = daemon.submit_all(_any_job(rng, 9, 14) | {"gpus": 1} for _ in range(3 * _NODES))
        settle(daemon)
        daemon.call("POST", "/v1/jobs/cancel", {"ids": ids[::5]})
        settle(daemon)
        with metered(daemon) as cost:
            reply = daemon.call("POST", "/v1/jobs", {"command": ["true"], "nodes": _NODES // 2})
        yield f"a wide job, which is {reply['reason']['code']}: {cost}"
        ids = daemon.submit_all(_any_job(rng, 38, 40) | {"duration": 0} for _ in range(_WAITING))
        settle(daemon)
        yield from _listed_and_fitted(daemon, [_any_job(rng, 1, 30) for _ in range(_PAGE)])
        with metered(daemon) as cost:
            daemon.call("POST", "/v1/jobs/status", {"ids": ids})
        yield f"the status of {len(ids):,}: {cost}"
        for path in _PATHS:
            with metered(daemon) as cost:
                size = len(daemon.read(path))
            yield f"{path}, {size / 1e6:.1f} MB: {cost}"


WORK = reasons, reads
