"""From a nested instance's allocation to its first job running: python -m benchmarks.nested

The first job is a shell that writes the time to a pipe. To leave a client's start out, the script
submits it with bash's own sockets. The floor is a bash that starts that shell, with no scheduler.
"""

import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.rig import Daemon, scratch, serving
from benchmarks.rounds import medians, report
from skerry.jobspec.builder import build

SAMPLES = 10
TARGET_MS = 43  # a tenth of the 0.43 s that Flux takes to start an instance


def nested(script: str) -> dict[str, Any]:
    jobspec = build(["{{tmpdir}}/script"])
    file = {"mode": 0o100700, "data": f"#!/bin/bash\n{script}\n", "encoding": "utf-8"}
    jobspec["attributes"]["system"] |= {"nested": True, "files": {"script": file}}
    return jobspec


def posting(port: int, command: list[str]) -> str:
    body = json.dumps(build(command))
    head = f"POST /v1/jobs HTTP/1.1\\r\\nHost: localhost\\r\\nContent-Length: {len(body)}\\r\\n"
    request = shlex.quote(f"{head}Authorization: Bearer %s\\r\\n\\r\\n%s")
    return (
        f"exec 3<>/dev/tcp/127.0.0.1/{port}\n"
        f'printf {request} "$SKERRY_TOKEN" {shlex.quote(body)} >&3\n'
        "while read -r -u 3; do :; done"
    )


def since_allocation(daemon: Daemon, jobspec: dict[str, Any], pipe: Path) -> float:
    job = daemon.call("POST", "/v1/jobs", jobspec)["id"]
    running = float(pipe.read_text())
    daemon.call("POST", f"/v1/jobs/{job}/cancel")
    daemon.call("GET", f"/v1/jobs/{job}?wait=60")
    events = map(json.loads, daemon.read(f"/v1/jobs/{job}/eventlog").splitlines())
    return running - float(next(each["timestamp"] for each in events if each["name"] == "alloc"))


def without_scheduler(command: list[str], pipe: Path) -> float:
    start = time.time()
    with subprocess.Popen(["bash", "-c", f"{shlex.join(command)}; :"]):
        return float(pipe.read_text()) - start


def in_milliseconds(measure: Callable[[], float]) -> Callable[[], float]:
    return lambda: 1000 * statistics.median(measure() for _ in range(SAMPLES))


def main() -> None:
    with scratch() as directory, serving() as daemon:
        os.mkfifo(pipe := directory / "pipe")
        first = ["bash", "-c", f"LC_ALL=C; echo $EPOCHREALTIME > {pipe}"]
        bare = nested(posting(daemon.port, first))
        typed = nested(f"skerry run {shlex.join(first)}")
        cases = {
            "floor": lambda: without_scheduler(first, pipe),
            "a plain job": lambda: since_allocation(daemon, build(first), pipe),
            "nested": lambda: since_allocation(daemon, bare, pipe),
            "nested, with `skerry run`": lambda: since_allocation(daemon, typed, pipe),
        }
        figures = medians({name: in_milliseconds(case) for name, case in cases.items()})
        title = f"ms from the allocation to the first job running (nested: target {TARGET_MS})"
        report(title, figures, "floor")


if __name__ == "__main__":
    main()
