"""Event streams, and calls for 100,000 jobs: python -m benchmarks.events

While a call runs, another client asks for /healthz again and again. Its longest wait is how long
the call kept the daemon from others.
"""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from multiprocessing import Manager

from benchmarks.rig import GPU_NODE, HEADERS, TRUE, Daemon, call, serving

JOBS = 100_000
SUBMISSIONS = 500


def delays_after_the_reply(daemon: Daemon) -> list[float]:
    """The 201 leaves straight after the commit, so it stands for the time of the commit."""
    delays = []
    with closing(daemon.connect()) as connection:
        connection.request("GET", "/v1/events?name=submit", headers=HEADERS)
        stream = connection.getresponse()
        for _ in range(SUBMISSIONS):
            daemon.call("POST", "/v1/jobs?urgency=0", TRUE)
            replied = time.perf_counter()
            while not stream.readline().startswith(b"data"):
                pass
            delays.append(1000 * (time.perf_counter() - replied))
    return delays


def longest_wait(port: int, started: threading.Event, over: threading.Event) -> float:
    longest = 0.0
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        while not over.wait(0.005):
            began = time.perf_counter()
            call(connection, "GET", "/healthz", None)
            longest = max(longest, time.perf_counter() - began)
            started.set()
    return longest


def report(daemon: Daemon, name: str, action: Callable[[], object]) -> None:
    with Manager() as manager, ProcessPoolExecutor(1) as pool:
        started, over = manager.Event(), manager.Event()
        bystander = pool.submit(longest_wait, daemon.port, started, over)
        started.wait()
        began = time.perf_counter()
        action()
        seconds = time.perf_counter() - began
        over.set()
        print(f"{name}: {seconds:.2f} s; others waited {1000 * bystander.result():.0f} ms at most")


def read_history(daemon: Daemon) -> None:
    history = daemon.read("/v1/events?since=start&follow=false")
    print(f"{history.count(b'data: '):,} events", end=", ")


def main() -> None:
    with serving("--exec", "none", "--topology", GPU_NODE) as daemon:
        cuts = statistics.quantiles(delays_after_the_reply(daemon), n=100)
        print(f"ms from commit to reader: median {cuts[49]:.2f}, 99th percentile {cuts[98]:.2f}")
        ids = daemon.submit_copies(TRUE, JOBS, "?urgency=0&tag=all")
        for route, body in (
            ("status", {"ids": ids}),
            ("status", {"tag": "all"}),
            ("cancel", {"ids": ids}),
            ("wait", {"tag": "all"}),
        ):
            name = f"{route} of {JOBS:,} by {next(iter(body))}"
            report(daemon, name, lambda r=route, b=body: daemon.call("POST", f"/v1/jobs/{r}", b))
        report(daemon, "from the start", lambda: read_history(daemon))


if __name__ == "__main__":
    main()
