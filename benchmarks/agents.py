"""What agents cost a daemon: python -m benchmarks.agents [CONNECTIONS]

First a swarm of connections, then one real agent beside a daemon that runs jobs itself.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.launch import latency
from benchmarks.rig import TRUE, Daemon, scratch, serving
from benchmarks.rounds import medians, report
from skerry.jobspec.builder import build

_A_PROCESS = 500
_IDLE_SECONDS = 15
_PHANTOM_JOBS = 10_000
_REAL_JOBS = 1000


def cpu_seconds(daemon: Daemon) -> float:
    """Of all its threads, ZeroMQ's too."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def timed(daemon: Daemon, what: str, jobs: int = 0) -> Iterator[None]:
    began, used = time.perf_counter(), cpu_seconds(daemon)
    yield
    seconds, used = time.perf_counter() - began, cpu_seconds(daemon) - used
    rate = f"; {jobs / seconds:,.0f} a second" if jobs else ""
    print(f"{what}: {seconds:.2f} s, with {used:.2f} s of the daemon's CPU{rate}", flush=True)


@contextmanager
def process(*arguments: object, directory: Path) -> Iterator[None]:
    sockets = dict.fromkeys(("XDG_RUNTIME_DIR", "SKERRY_SHARED_DIR"), str(directory))
    command = [sys.executable, "-m", *map(str, arguments)]
    with (
        (directory / "agents.log").open("ab") as log,
        subprocess.Popen(command, env=os.environ | sockets, stdout=log, stderr=log) as running,
    ):
        try:
            yield
        finally:
            running.terminate()


def await_nodes(daemon: Daemon, count: int) -> None:
    """By a question that costs the daemon far less than a listing."""
    question = {"jobspecs": [build(["true"], nodes=count)]}
    while not daemon.call("POST", "/v1/fit", question)["fits"]:
        time.sleep(0.2)


def measure_swarm(directory: Path, options: Sequence[object], port: int, count: int) -> None:
    with ExitStack() as stack:
        with closing(Daemon(directory, options)) as daemon:
            alone = daemon.peak_megabytes()
            with timed(daemon, f"{count:,} agents start and join"):
                for first in range(0, count, _A_PROCESS):
                    numbers = port, first, min(_A_PROCESS, count - first)
                    stack.enter_context(
                        process("benchmarks.agent_swarm", *numbers, directory=directory)
                    )
                await_nodes(daemon, count)
            used = cpu_seconds(daemon)
            time.sleep(_IDLE_SECONDS)
            print(f"idle: {(cpu_seconds(daemon) - used) / _IDLE_SECONDS:.3f} of a core")
            print(f"peak memory: {daemon.peak_megabytes():.0f} MB, from {alone:.0f} without agents")
        began = time.perf_counter()
        with closing(Daemon(directory, options)) as daemon:
            print(f"the daemon restarts: {time.perf_counter() - began:.2f} s")
            with timed(daemon, "all rejoin"):
                await_nodes(daemon, count)
            with timed(daemon, "one more starts and joins"):
                stack.enter_context(
                    process("benchmarks.agent_swarm", port, count, 1, directory=directory)
                )
                await_nodes(daemon, count + 1)
            with timed(daemon, "GET /v1/resources"):
                daemon.call("GET", "/v1/resources")
            with timed(daemon, "one job on every node"):
                daemon.wait(daemon.call("POST", "/v1/jobs", build(["true"], nodes=count))["id"])
            with timed(daemon, f"{_PHANTOM_JOBS:,} one-core jobs", _PHANTOM_JOBS):
                daemon.submit_copies(TRUE, _PHANTOM_JOBS)
                while daemon.call("GET", "/v1/jobs?state=active&limit=1")["jobs"]:
                    time.sleep(0.05)


def measure_real_agent(directory: Path, options: Sequence[object], port: int) -> None:
    agent = (
        "agent",
        "--join",
        f"127.0.0.1:{port}",
        "--name",
        "worker",
        "--state",
        directory / "agent",
    )
    with (
        serving() as own,
        closing(Daemon(directory, options)) as head,
        process("skerry.api.cli", *agent, directory=directory),
    ):
        await_nodes(head, 1)
        daemons = {"the daemon's own node": own, "through an agent": head}
        for daemon in daemons.values():
            daemon.run_copies(20)
        rates = {name: partial(each.run_copies, _REAL_JOBS) for name, each in daemons.items()}
        report("`true` jobs a second", medians(rates), "the daemon's own node")
        delays = medians({name: partial(latency, each) for name, each in daemons.items()})
        milliseconds = {name: 1000 * seconds for name, seconds in delays.items()}
        report("ms for one job, submit to finished", milliseconds, "the daemon's own node")


def main() -> None:
    os.environ["SKERRY_JOIN_TOKEN"] = os.urandom(16).hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--head", "--agents", f"127.0.0.1:{port}"
    with scratch() as directory:
        measure_swarm(directory, options, port, int(sys.argv[1]) if sys.argv[1:] else 1000)
    with scratch() as directory:
        measure_real_agent(directory, options, port)


if __name__ == "__main__":
    main()
