"""The two schedulers behind one set of verbs. Neither starts any process."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from benchmarks.rig import Daemon, cpu_seconds, scratch, serving

CORES, GPUS = 44, 4
_QUEUE_DEPTH = 1_000_000  # Its default of 32 would leave most of the queue untried.


class Skerry:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self.cpu_seconds = daemon, daemon.cpu_seconds

    def submit(self, jobspecs: Sequence[Any]) -> list[str]:
        return list(self._daemon.call("POST", "/v1/jobs/bulk", {"jobspecs": jobspecs})["ids"])

    def cancel(self, job: str) -> None:
        self._daemon.call("POST", f"/v1/jobs/{job}/cancel")

    def wait(self, job: str) -> None:
        self._daemon.wait(job)

    def has_run(self, job: str) -> bool:
        return bool(self._daemon.call("GET", f"/v1/jobs/{job}")["t_run"])

    def drain(self) -> None:
        while self._daemon.call("GET", "/v1/jobs?state=active&limit=1")["jobs"]:
            time.sleep(0.5)


class Fluxion:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout
        self.broker = int(self._replies.readline())

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.broker)

    def submit(self, jobspecs: Sequence[Any]) -> list[int]:
        return list(self._ask("submit", [_simulated(jobspec) for jobspec in jobspecs]))

    def cancel(self, job: int) -> None:
        self._ask("cancel", job)

    def wait(self, job: int) -> None:
        self._ask("wait", job)

    def has_run(self, job: int) -> bool:
        return bool(self._ask("has_run", job))

    def drain(self) -> None:
        self._ask("drain", None)

    def _ask(self, action: str, argument: object) -> Any:
        self._requests.write(orjson.dumps([action, argument]) + b"\n")
        self._requests.flush()
        return orjson.loads(self._replies.readline())


def _simulated(jobspec: Any) -> Any:
    """Return the jobspec for Flux's test executor, with a limit that it ends just within."""
    system = jobspec["attributes"]["system"]
    run = {"exec": {"test": {"run_duration": f"{system['duration']}s"}}}
    return jobspec | {"attributes": {"system": system | run | {"duration": system["duration"] + 1}}}


@contextmanager
def skerry(nodes: int, policy: str) -> Iterator[Skerry]:
    with scratch() as directory:
        node = f'[[node]]\nhosts = "n[0-{nodes - 1}]"\ncores = {CORES}\ngpus = {GPUS}\n'
        (config := directory / "cluster.toml").write_text(node)
        with serving("--config", config, "--exec", "none", "--queue-policy", policy) as daemon:
            yield Skerry(daemon)


@contextmanager
def fluxion(nodes: int, policy: str) -> Iterator[Fluxion]:
    settings = {
        "fake-resources.nnodes": nodes,
        "fake-resources.cores-per-node": CORES,
        "fake-resources.gpus-per-node": GPUS,
        "sched-fluxion-qmanager.queue-policy": policy,
        "sched-fluxion-qmanager.queue-params.queue-depth": _QUEUE_DEPTH,
        "sched-fluxion-resource.match-policy": "first",
        "sched-fluxion-resource.match-format": "rv1_nosched",
    }
    options = [f"--conf={key}={value}" for key, value in settings.items()]
    options.append(
        "-Slog-stderr-level=2"
    )  # It logs each job that a long pass takes past its limit.
    client = "flux", "python", str(Path(__file__).with_name("client.py"))
    with scratch() as directory:
        command, pipe = (
            ["flux", "start", f"-Srundir={directory}", *options, *client],
            subprocess.PIPE,
        )
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
            side = Fluxion(process)
            try:
                yield side
            finally:
                os.kill(
                    side.broker, signal.SIGKILL
                )  # It would first cancel every job, for minutes.
