"""A real daemon to measure, and clients that cost little beside it."""

import asyncio
import http.client
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import uvloop

from skerry.jobspec.builder import build

GPU_NODE = Path(__file__).resolve().parent.parent / "examples/topologies/gpu-node.xml"
TOKEN = os.urandom(16).hex()
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
TRUE = build(["true"])
_SOCKETS = ("XDG_RUNTIME_DIR", "SKERRY_SHARED_DIR")  # kept apart from a daemon in real use


class Daemon:
    def __init__(
        self, directory: Path, options: Sequence[object], python: str = sys.executable
    ) -> None:
        self.state = directory / "state"
        command = [python, "-m", "skerry.api.cli", "serve", "--listen", "127.0.0.1:0"]
        self.process = subprocess.Popen(
            [*command, "--state", str(self.state), *map(str, options)],
            env=os.environ | {"SKERRY_TOKEN": TOKEN} | dict.fromkeys(_SOCKETS, str(directory)),
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdout
        found = (
            re.match(r"Listening on http://[\d.]+:(\d+)", line) for line in self.process.stdout
        )
        self.port = int(next(filter(None, found))[1])
        self._http = self.connect()
        self._last_used = time.monotonic()
        self.call("GET", "/healthz")

    @cached_property
    def node(self) -> str:
        return str(self.call("GET", "/v1/resources")["nodes"][0]["name"])

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def call(self, method: str, path: str, body: object = None) -> Any:
        return call(self._kept_connection(), method, path, body)

    def read(self, path: str) -> bytes:
        """A reply as it is, unparsed."""
        (connection := self._kept_connection()).request("GET", path, headers=HEADERS)
        response = connection.getresponse()
        assert response.status == 200, path
        return response.read()

    def _kept_connection(self) -> http.client.HTTPConnection:
        if time.monotonic() - self._last_used > 5:  # The daemon closes idle connections.
            self._http.close()
        self._last_used = time.monotonic()
        return self._http

    def submit(self, query: str = "", **job: object) -> str:
        """Submit a `true` job in the short form."""
        return str(self.call("POST", f"/v1/jobs{query}", {"command": ["true"]} | job)["id"])

    def submit_all(self, jobs: Iterable[dict[str, Any]], query: str = "") -> list[str]:
        bulk = {"jobspecs": [{"command": ["true"]} | job for job in jobs]}
        return list(self.call("POST", f"/v1/jobs/bulk{query}", bulk)["ids"])

    def submit_copies(self, jobspec: object, copies: int, query: str = "") -> list[str]:
        bulk = {"jobspec": jobspec, "copies": copies}
        return list(self.call("POST", f"/v1/jobs/bulk{query}", bulk)["ids"])

    def wait(self, job: str) -> None:
        ended = self.call("GET", f"/v1/jobs/{job}?wait=3600")
        assert ended["result"] == "COMPLETED", ended

    def run_copies(self, copies: int, query: str = "") -> float:
        """Jobs a second, from the start of the request to the end of the last `true` job."""
        start = time.perf_counter()
        ids = self.submit_copies(TRUE, copies, query)
        for job in reversed(ids[-2 * len(os.sched_getaffinity(0)) :]):
            self.wait(job)
        return copies / (time.perf_counter() - start)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def peak_megabytes(self) -> float:
        return self.megabytes("VmHWM")

    def close(self) -> None:
        self._http.close()
        self.process.terminate()
        self.process.communicate()


def cpu_seconds(pid: int) -> float:
    """Of all its threads. This is the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~pid << 3 | 2)


@contextmanager
def scratch() -> Iterator[Path]:
    """Under $TMPDIR, which must be on a disk for commits to cost what they should."""
    with tempfile.TemporaryDirectory(prefix="skerry-", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


@contextmanager
def serving(*options: object, python: str = sys.executable) -> Iterator[Daemon]:
    with scratch() as directory, closing(Daemon(directory, options, python)) as daemon:
        yield daemon


def call(connection: http.client.HTTPConnection, method: str, path: str, body: object) -> Any:
    data = None if body is None else orjson.dumps(body)
    connection.request(method, path, data, HEADERS)
    response = connection.getresponse()
    reply = orjson.loads(response.read())
    assert response.status < 300, reply
    return reply


def distinct_jobspecs(count: int) -> list[dict[str, Any]]:
    """About 500 bytes each. No two are equal, and there are 8 requests among them."""
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/home/sweep", "LANG": "C.UTF-8"}
    return [
        build(
            ["python", "simulate.py", "--seed", str(number)],
            cores=1 + number % 8,
            duration=3600,
            name=f"sweep-{number}",
            cwd=f"/scratch/sweep/{number}",
            environment=environment,
        )
        for number in range(count)
    ]


def post_rate(port: int, path: str, bodies: Sequence[object], connections: int = 32) -> float:
    """Replies a second, with one request at a time on each connection."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n".encode()
    requests = iter(
        [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(b), b) for b in map(orjson.dumps, bodies)]
    )

    async def post() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in requests:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(headers.partition(b"length:")[2].split()[0]))
            assert headers.startswith(b"HTTP/1.1 20"), reply
        writer.close()

    async def post_all() -> None:
        await asyncio.gather(*(post() for _ in range(connections)))

    start = time.perf_counter()
    uvloop.run(post_all())
    return len(bodies) / (time.perf_counter() - start)
