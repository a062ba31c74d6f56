"""Bulk requests in which every jobspec differs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, HEADERS, Daemon, distinct_jobspecs, serving
from skerry.jobspec.builder import build

_FULL_NODE = "--topology", GPU_NODE, "--exec", "none"
_LOGIN = {f"VARIABLE_{n}": "/some/long/path" * 2 for n in range(30)}
_KINDS: dict[str, Callable[[int], dict[str, Any]]] = {
    "short forms": lambda n: {"command": ["simulate", str(n)], "name": f"sweep-{n}"},
    "own duration": lambda n: build(["simulate", str(n)], duration=60 + n),
    "own memory": lambda n: build(["simulate", str(n)], memory=f"{10**6 + n}kB"),
    "own memory, short": lambda n: {"command": ["true"], "gpus": 1, "memory": f"{10**6 + n}kB"},
    "own environment": lambda n: build(["simulate"], environment=_LOGIN | {"SEED": str(n)}),
    "own output file": lambda n: build(
        ["simulate"], shell_options={"output": {"stdout": {"type": "file", "path": f"{n}.out"}}}
    ),
}


def _post(daemon: Daemon, path: str, body: bytes) -> str:
    """Return the status of the request, and what it cost."""
    with metered(daemon) as cost:
        (connection := daemon.connect()).request("POST", path, body, HEADERS)
        (response := connection.getresponse()).read()
    connection.close()
    return f"{response.status}, {cost}"


def accepted(python: str) -> Iterator[str]:
    """10,000 jobspecs in one request, by what differs between them."""
    lists = {kind: list(map(make, range(10_000))) for kind, make in _KINDS.items()}
    for kind, jobspecs in {"a sweep": distinct_jobspecs(10_000), **lists}.items():
        with serving(*_FULL_NODE, python=python) as daemon:
            daemon.submit(nodes=1, duration="1d")
            yield f"{kind}: {_post(daemon, '/v1/jobs/bulk', orjson.dumps({'jobspecs': jobspecs}))}"


def _large_bodies() -> Iterator[tuple[str, str, bytes]]:
    def listing(jobspecs: object) -> bytes:
        return orjson.dumps({"jobspecs": jobspecs})

    def holding(user: object) -> dict[str, Any]:
        return build(["true"]) | {"attributes": {"system": {"duration": 0}, "user": {"a": user}}}

    bulk, true, many = "/v1/jobs/bulk", {"command": ["true"]}, range(100_000)
    copies = {"jobspec": true, "copies": len(many)}
    waiting = {"jobspec": true | {"dependencies": ["begin-time:4e9", "singleton"]}}
    yield "copies with 4 tags", f"{bulk}?tag=a&tag=b&tag=c&tag=d", orjson.dumps(copies)
    yield "copies with dependencies", bulk, orjson.dumps(copies | waiting)
    yield "100,000 requests", bulk, listing(list(map(_KINDS["own memory, short"], many)))
    chain = [true | {"dependencies": [f"afterok:#{n}"]} for n in many[:-1]]
    yield "a chain of 100,000", bulk, listing([true | {"cores": 2}, *chain])
    yield "10,000 environments", bulk, listing(list(map(_KINDS["own environment"], range(10_000))))
    yield "20 of 99,000 values", bulk, listing([holding([[]] * 99_000)] * 20)
    yield "one of 16 MB", "/v1/jobs", orjson.dumps(holding("x" * 16_000_000))
    yield "one of 8,000,000 escapes", "/v1/jobs", orjson.dumps(holding('"' * 8_000_000))
    yield "1,900,000 empty jobspecs", bulk, listing([{}] * 1_900_000)
    yield "the same, cut short", bulk, listing([{}] * 1_900_000)[:-2]
    yield "1,000,000 keys", bulk, orjson.dumps({str(n): [] for n in range(1_000_000)})
    yield "1,900,000 ids", "/v1/jobs/status", orjson.dumps({"ids": ["f2"] * 1_900_000})


def large(python: str) -> Iterator[str]:
    """The largest bodies, valid or not."""
    for name, path, body in _large_bodies():
        with serving(*_FULL_NODE, python=python) as daemon:
            daemon.submit(nodes=1, duration="1d")
            yield f"{name}: {_post(daemon, path, body)}; {daemon.peak_megabytes():.0f} MB at most"


def listed(python: str) -> Iterator[str]:
    """Distinct jobspecs in one request: the memory while they wait, and once they are canceled."""
    for count in 10_000, 100_000:
        with serving(*_FULL_NODE, python=python) as daemon:
            daemon.submit(nodes=1, duration="1d")
            idle = daemon.megabytes()
            jobs = [{"command": ["simulate", str(n)], "name": f"sweep-{n}"} for n in range(count)]
            with metered(daemon) as cost:
                ids = daemon.submit_all(jobs)
                settle(daemon)
            peak, waiting = daemon.peak_megabytes(), daemon.megabytes()
            daemon.call("POST", "/v1/jobs/cancel", {"ids": ids})
            settle(daemon)
            time.sleep(0.5)  # It gives memory back once it has been quiet for a moment.
            yield (
                f"{count:,}: {cost}; {idle:.0f} MB before, {peak:.0f} at most, {waiting:.0f} while "
                f"they wait, and {daemon.megabytes():.0f} afterwards"
            )


WORK = accepted, listed, large
