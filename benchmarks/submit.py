"""Submission rates, beside an empty FastAPI route and HyperQueue: python -m benchmarks.submit

The jobs go to a full node, so each is stored, queued and answered with the reason why it waits.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI, Request, Response

from benchmarks import hyperqueue_peer
from benchmarks.rig import GPU_NODE, TRUE, Daemon, distinct_jobspecs, post_rate, serving
from benchmarks.rounds import medians, report

JOBSPECS = distinct_jobspecs(10_000)
empty = FastAPI()


@empty.post("/")
async def accept(request: Request) -> Response:
    await request.body()
    return Response(b"{}", 201)


@contextmanager
def empty_route() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        options = ["--fd", str(listener.fileno()), "--log-level", "error", "--no-proxy-headers"]
        command = [sys.executable, "-m", "uvicorn", "benchmarks.submit:empty", *options]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                post_rate(listener.getsockname()[1], "/", JOBSPECS[:100])
                yield listener.getsockname()[1]
            finally:
                server.terminate()


def bulk_rate(daemon: Daemon, bulk: object) -> float:
    start = time.perf_counter()
    ids = daemon.call("POST", "/v1/jobs/bulk", bulk)["ids"]
    return len(ids) / (time.perf_counter() - start)


def main() -> None:
    with empty_route() as port, serving("--topology", GPU_NODE, "--exec", "none") as daemon:
        daemon.call("POST", "/v1/jobs", {"command": ["true"], "nodes": 1, "duration": "1d"})
        posts = {
            "an empty route": lambda: post_rate(port, "/", JOBSPECS),
            "Skerry": lambda: post_rate(daemon.port, "/v1/jobs", JOBSPECS),
        }
        report("single POSTs a second, 32 connections", medians(posts), "an empty route")
        bulks = {
            "HyperQueue": lambda: hyperqueue_peer.measure("submit", len(JOBSPECS)),
            "Skerry, distinct jobspecs": lambda: bulk_rate(daemon, {"jobspecs": JOBSPECS}),
            "Skerry, copies": lambda: bulk_rate(daemon, {"jobspec": TRUE, "copies": len(JOBSPECS)}),
        }
        report("jobs a second in one bulk request", medians(bulks), "HyperQueue")


if __name__ == "__main__":
    main()
