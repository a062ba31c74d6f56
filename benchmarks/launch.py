"""One-core `true` jobs on this machine, beside xargs and HyperQueue: python -m benchmarks.launch"""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks import hyperqueue_peer
from benchmarks.rig import TRUE, Daemon, serving
from benchmarks.rounds import Figures, medians, report

CORES = len(os.sched_getaffinity(0))
JOBS = 1000 * min(CORES, 6)
SINGLES = 50
TICKS = os.sysconf("SC_CLK_TCK")


def xargs_rate() -> float:
    start = time.perf_counter()
    subprocess.run(["xargs", f"-P{CORES}", "-n1", "true"], input=b"x\n" * JOBS, check=True)
    return JOBS / (time.perf_counter() - start)


def distinct_rate(daemon: Daemon) -> float:
    start = time.perf_counter()
    ids = daemon.submit_all({"command": ["true", str(n)], "name": f"n{n}"} for n in range(JOBS))
    daemon.call("POST", "/v1/jobs/wait", {"ids": ids[-1000:]})
    return JOBS / (time.perf_counter() - start)


def cpu_of(daemon: Daemon) -> Figures:
    """The seconds that the daemon, its shepherds and their tasks have used so far."""
    addresses = daemon.state.glob("shepherd*/address")
    pids = [json.loads(address.read_text())["pid"] for address in addresses]
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    own, waited_for = (sum(int(s[n]) + int(s[n + 1]) for s in stats) / TICKS for n in (11, 13))
    return {"daemon": daemon.cpu_seconds(), "shepherds": own, "tasks": waited_for}


def microseconds_a_job(daemon: Daemon) -> Figures:
    before, children = cpu_of(daemon), sum(os.times()[2:4])
    daemon.run_copies(JOBS)
    used = {name: seconds - before[name] for name, seconds in cpu_of(daemon).items()}
    xargs_rate()
    used |= {"all three": sum(used.values()), "xargs": sum(os.times()[2:4]) - children}
    return {name: 1e6 * seconds / JOBS for name, seconds in used.items()}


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
            "Skerry, distinct commands": lambda: distinct_rate(contained),
        }
        report(f"jobs a second on {CORES} CPUs", medians(rates), "HyperQueue", "xargs")
        report("microseconds of CPU a job, contained", microseconds_a_job(contained), "xargs")
        latencies = {
            "HyperQueue": lambda: hyperqueue_peer.measure("latency", SINGLES),
            "Skerry, containment off": lambda: latency(plain),
            "Skerry, contained": lambda: latency(contained),
        }
        milliseconds = {name: 1000 * value for name, value in medians(latencies).items()}
        report("ms for one job, submit to finished", milliseconds, "HyperQueue")


if __name__ == "__main__":
    main()
