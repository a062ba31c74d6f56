"""One-core `true` jobs on this machine, beside xargs and HyperQueue: python -m benchmarks.launch"""

import os
import statistics
import subprocess
import time

from benchmarks import hyperqueue_peer
from benchmarks.rig import TRUE, Daemon, serving
from benchmarks.rounds import medians, report

CORES = len(os.sched_getaffinity(0))
JOBS = 1000 * min(CORES, 6)
SINGLES = 50


def xargs_rate() -> float:
    start = time.perf_counter()
    subprocess.run(["xargs", f"-P{CORES}", "-n1", "true"], input=b"x\n" * JOBS, check=True)
    return JOBS / (time.perf_counter() - start)


def latency(daemon: Daemon) -> float:
    samples = []
    for _ in range(SINGLES):
        time.sleep(0.05)
        start = time.perf_counter()
        daemon.wait(daemon.call("POST", "/v1/jobs", TRUE)["id"])
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def main() -> None:
    with serving("--containment", "off") as plain, serving() as contained:
        for kind, state in contained.call("GET", "/v1/resources")["enforcement"].items():
            print(f"contained {kind}: {state['how']}")
        plain.run_copies(20)
        contained.run_copies(20)
        rates = {
            "xargs": xargs_rate,
            "HyperQueue": lambda: hyperqueue_peer.measure("launch", JOBS),
            "Skerry, containment off": lambda: plain.run_copies(JOBS),
            "Skerry, contained": lambda: contained.run_copies(JOBS),
        }
        report(f"jobs a second on {CORES} CPUs", medians(rates), "HyperQueue", "xargs")
        latencies = {
            "HyperQueue": lambda: hyperqueue_peer.measure("latency", SINGLES),
            "Skerry, containment off": lambda: latency(plain),
            "Skerry, contained": lambda: latency(contained),
        }
        milliseconds = {name: 1000 * value for name, value in medians(latencies).items()}
        report("ms for one job, submit to finished", milliseconds, "HyperQueue")


if __name__ == "__main__":
    main()
