"""Requests, and exits, that bear on very many jobs."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, Daemon, serving

_JOBS = 100_000
_NODE = "--topology", GPU_NODE, "--exec", "none"
_LONG = {"command": ["true"], "duration": 3600}


def _cost(daemon: Daemon, what: str, work: Callable[[], object]) -> str:
    with metered(daemon) as cost:
        work()
        settle(daemon)
    return f"{what}: {cost}"


def _post(daemon: Daemon, path: str, **body: object) -> Callable[[], object]:
    return partial(daemon.call, "POST", f"/v1/jobs/{path}", body or None)


def _copies(daemon: Daemon, *awaited: str, query: str = "") -> Callable[[], list[str]]:
    return partial(daemon.submit_copies, _LONG | {"dependencies": awaited}, _JOBS, query)


def dependants(python: str) -> Iterator[str]:
    """100,000 jobs that depend on one, which is canceled or ends."""
    with serving(*_NODE, python=python) as daemon:
        root = daemon.submit("?urgency=0")
        yield _cost(daemon, "submitted", _copies(daemon, f"afterok:{root}"))
        with metered(daemon) as cost:
            for number in range(20):
                daemon.submit("?urgency=0", name=f"s{number}", dependencies=["singleton"])
        yield f"singletons meanwhile: {cost.each(20)}"
        yield _cost(daemon, "canceled", _post(daemon, f"{root}/cancel"))
        root = daemon.submit("?urgency=0", duration=0.01)
        _copies(daemon, f"afterok:{root}")()
        yield _cost(daemon, "released by an exit", _post(daemon, f"{root}/release"))


def cascades(python: str) -> Iterator[str]:
    """Other events that reach 100,000 jobs."""
    with serving(*_NODE, python=python) as daemon:
        root = last = daemon.submit("?urgency=0")
        for _ in range(10):
            links = [last, *(f"#{n}" for n in range(_JOBS // 10 - 1))]
            last = daemon.submit_all({"dependencies": [f"afterok:{link}"]} for link in links)[-1]
        yield _cost(daemon, "a chain fails", _post(daemon, f"{root}/cancel"))
        owner = daemon.submit(nested=True, duration=3600)
        _copies(daemon, query=f"?instance={owner}")()
        yield _cost(daemon, "their instance is canceled", _post(daemon, f"{owner}/cancel"))
        _copies(daemon, f"begin-time:{(moment := time.time() + 15)}")()
        yield _cost(daemon, "their time comes", lambda: time.sleep(max(moment - time.time(), 0)))


def changes(python: str) -> Iterator[str]:
    """One call about 100,000 jobs, of which 24,000 run."""
    with serving(*_NODE, "--nodes", 600, python=python) as daemon:
        ids = _copies(daemon, query="?tag=all")()
        settle(daemon)
        yield _cost(daemon, "/metrics", partial(daemon.read, "/metrics"))
        yield _cost(daemon, "waited for", _post(daemon, "wait", ids=ids, timeout=0))
        yield _cost(daemon, "held by ids", _post(daemon, "hold", ids=ids))
        yield _cost(daemon, "updated by tag", _post(daemon, "update", tag="all", duration=60))
        yield _cost(daemon, "released by tag", _post(daemon, "release", tag="all"))
        yield _cost(daemon, "canceled by tag", _post(daemon, "cancel", tag="all"))


def widest(python: str) -> Iterator[str]:
    """One job on 4,000 nodes."""
    with serving(*_NODE, "--nodes", 4000, python=python) as daemon:
        job = daemon.submit("?urgency=0", nodes=4000, duration=3600)
        yield _cost(daemon, "starts", _post(daemon, f"{job}/release"))
        yield _cost(daemon, "is canceled", _post(daemon, f"{job}/cancel"))


def million(python: str) -> Iterator[str]:
    """The queue grows to 1,000,000 jobs, and Python collects its garbage meanwhile."""
    with serving(*_NODE, python=python) as daemon:
        yield _cost(daemon, "submitted", lambda: [_copies(daemon)() for _ in range(10)])
        yield _cost(daemon, "/metrics", partial(daemon.read, "/metrics"))


WORK = dependants, cascades, changes, widest, million
