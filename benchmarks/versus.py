"""This checkout beside another install of Skerry: python -m benchmarks.versus OTHER/bin/python

Each round starts new daemons, and the two take turns at each kind of work.
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import orjson

from benchmarks import fill, launch
from benchmarks.rig import GPU_NODE, HEADERS, distinct_jobspecs, post_rate, serving
from benchmarks.rounds import medians, report

JOBSPECS = distinct_jobspecs(5000)


def launch_rate(python: str, *options: str) -> float:
    with serving(*options, python=python) as daemon:
        daemon.run_copies(200)
        return daemon.run_copies(launch.JOBS)


def fill_rate(python: str) -> float:
    return fill.fill(python).rate


def submit_rate(python: str) -> float:
    with serving("--topology", GPU_NODE, "--exec", "none", python=python) as daemon:
        daemon.call("POST", "/v1/jobs", {"command": ["true"], "nodes": 1, "duration": "1d"})
        return post_rate(daemon.port, "/v1/jobs", JOBSPECS)


def bulk_rate(python: str) -> float:
    """From the first byte sent to the last received, without the client's work on JSON."""
    jobspecs = distinct_jobspecs(10_000)
    body = orjson.dumps({"jobspecs": jobspecs})
    with serving("--topology", GPU_NODE, "--exec", "none", python=python) as daemon:
        daemon.submit(nodes=1, duration="1d")
        with closing(daemon.connect()) as connection:
            start = time.perf_counter()
            connection.request("POST", "/v1/jobs/bulk", body, HEADERS)
            reply = connection.getresponse().read()
            seconds = time.perf_counter() - start
    assert len(orjson.loads(reply)["ids"]) == len(jobspecs)
    return len(jobspecs) / seconds


WORK: dict[str, Callable[[str], float]] = {
    "launches": launch_rate,
    "launches, containment off": lambda python: launch_rate(python, "--containment", "off"),
    "jobs that fill a cluster": fill_rate,
    "single submissions": submit_rate,
    "distinct jobspecs in bulk": bulk_rate,
}

if __name__ == "__main__":
    sides = {"the other": sys.argv[1], "this checkout": sys.executable}
    for title, rate in WORK.items():
        cases = {side: partial(rate, python) for side, python in sides.items()}
        report(f"{title}, a second", medians(cases), "the other")
