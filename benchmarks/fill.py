"""24,000 one-GPU jobs fill 6,000 four-GPU nodes, through the daemon: python -m benchmarks.fill"""

import statistics
import sys
import threading
import time
from itertools import pairwise
from typing import NamedTuple

from benchmarks.rig import GPU_NODE, Daemon, call, serving
from skerry.jobspec.builder import build

NODES = 6000
JOBS = 4 * NODES


def keep_asking(daemon: Daemon, done: threading.Event, waits: list[float]) -> None:
    connection = daemon.connect()
    while not done.wait(0.02):
        start = time.perf_counter()
        call(connection, "GET", "/v1/jobs?limit=1&state=running", None)
        waits.append(time.perf_counter() - start)
    connection.close()


def start_times(daemon: Daemon) -> list[float]:
    pages = [daemon.call("GET", "/v1/jobs?state=run&limit=1000")]
    while cursor := pages[-1]["next"]:
        pages.append(daemon.call("GET", f"/v1/jobs?state=run&limit=1000&cursor={cursor}"))
    return sorted(job["t_run"] for page in pages for job in page["jobs"])


class Filled(NamedTuple):
    rate: float
    cost: float  # of a job, in seconds of the daemon's CPU time
    longest_gap: float  # between two starts
    waits: list[float]  # of another client

    def __str__(self) -> str:
        usual, longest = 1000 * statistics.median(self.waits), 1000 * max(self.waits)
        return (
            f"{self.rate:,.0f} jobs/s, {1e6 * self.cost:.0f} µs of CPU each; "
            f"longest gap between starts {1000 * self.longest_gap:.0f} ms; "
            f"other requests took {usual:.0f} ms (at most {longest:.0f})"
        )


def fill(python: str = sys.executable) -> Filled:
    options = "--topology", GPU_NODE, "--nodes", NODES, "--exec", "none"
    with serving(*options, python=python) as daemon:
        done, waits = threading.Event(), list[float]()
        asker = threading.Thread(target=keep_asking, args=(daemon, done, waits))
        asker.start()
        start, used = time.perf_counter(), daemon.cpu_seconds()
        last = daemon.submit_copies(build(["simulate"], cores=2, gpus=1, duration=3600), JOBS)[-1]
        while daemon.call("GET", f"/v1/jobs?id={last}&state=run")["jobs"] == []:
            time.sleep(0.02)
        seconds, used = time.perf_counter() - start, daemon.cpu_seconds() - used
        done.set()
        asker.join()
        starts = start_times(daemon)
        assert len(starts) == JOBS, f"only {len(starts)} jobs run"
    gap = max(later - earlier for earlier, later in pairwise(starts))
    return Filled(JOBS / seconds, used / JOBS, gap, waits)


if __name__ == "__main__":
    for _ in range(3):
        print(fill(), flush=True)
