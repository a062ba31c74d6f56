"""HyperQueue, if `pip install hyperqueue` was run: embedded, with no journal and no pinning.

It listens on every address, so it is measured in a child with a network namespace of its own.
That child imports nothing of Skerry: HyperQueue forks, which is slower from a larger process.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any


def measure(what: str, count: int) -> float | None:
    """`launch` and `submit` give tasks a second, and `latency` the median seconds for one."""
    if importlib.util.find_spec("hyperqueue") is None:
        return None
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    command = [*isolated, sys.executable, "-m", __name__, what, str(count)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def _job(tasks: int) -> Any:
    from hyperqueue import Job

    job = Job()
    for _ in range(tasks):
        job.program(["true"], stdout=None, stderr=None)
    return job


def _seconds_to_run(client: Any, tasks: int, poll: float) -> float:
    job, start = _job(tasks), time.perf_counter()
    submitted = client.submit(job)
    while True:  # Its own wait looks once a second. Only a finished job can be forgotten.
        try:
            client.forget(submitted)
        except Exception:
            time.sleep(poll)
        else:
            return time.perf_counter() - start


def _measure_here(what: str, count: int) -> float:
    from hyperqueue import LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with tempfile.TemporaryDirectory() as directory, LocalCluster(directory) as cluster:
        client = cluster.client()
        if what == "submit":
            job, start = _job(count), time.perf_counter()
            client.submit(job)
            return count / (time.perf_counter() - start)
        cluster.start_worker(WorkerConfig(len(os.sched_getaffinity(0))))
        _seconds_to_run(client, 20, 0.01)
        if what == "launch":
            return count / _seconds_to_run(client, count, 0.01)
        samples = []
        for _ in range(count):
            time.sleep(0.05)  # Its scheduler rests between rounds: let it be idle.
            samples.append(_seconds_to_run(client, 1, 0.0002))
        return statistics.median(samples)


if __name__ == "__main__":
    print(_measure_here(sys.argv[1], int(sys.argv[2])))
