"""How much of Alibaba's GPUs `pack` allocates, as in Weng and others, USENIX ATC 2023.

    python -m benchmarks.packing [--seeds N] [--python OTHER] [--by WAY]... [MIX...]

Tasks arrive one after another, and one that does not fit is dropped at once. A figure is the
percentage of GPU capacity that is allocated at the end, or, where tasks end too, its mean over the
last third. It is the mean of the seeds, with the least in brackets. The MIX `locality` prints
the table of packing_locality.py, as naming none does last.
"""

import argparse
import sys
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Protocol

from benchmarks import alibaba, packing_locality
from benchmarks.alibaba import Task
from benchmarks.meter import settle
from benchmarks.packing_mixes import STREAMS, Stream
from benchmarks.packing_peers import Replay, best_fit, fgd
from benchmarks.rig import Daemon
from skerry.jobspec.parser import parse
from skerry.scheduler.graph import config
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation

_FIRST_SEED = 42


class Packer(Protocol):
    def start(self, number: int, task: Task) -> bool: ...
    def end(self, number: int) -> None: ...


class Served:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._ids: dict[int, str] = {}

    def start(self, number: int, task: Task) -> bool:
        job = self._daemon.call("POST", "/v1/jobs", task.job())
        self._ids[number] = job["id"]
        if waits := job["state"] == "SCHED":
            self.end(number)
        return not waits

    def end(self, number: int) -> None:
        job = self._ids.pop(number)
        self._daemon.call("POST", f"/v1/jobs/{job}/cancel")
        self._daemon.call("GET", f"/v1/jobs/{job}?wait=60")


class Matched:
    """The daemon's matcher in this process, which gives the same figures much sooner."""

    def __init__(self, *, weighs_mix: bool = True) -> None:
        self._weighs_mix = weighs_mix
        cluster = config.apply(None, tomllib.loads(alibaba.config()), Path())
        self._matcher, self._state = Matcher(cluster), State(cluster)
        self._request = cache(lambda task: parse(task.job()).request)
        self._running: dict[int, Allocation] = {}

    def start(self, number: int, task: Task) -> bool:
        state = self._state
        mix = state.mix if self._weighs_mix else None
        if allocation := self._matcher.match(self._request(task), state, mix=mix):
            state.take(allocation)
            self._running[number] = allocation
        return allocation is not None

    def end(self, number: int) -> None:
        self._state.release(self._running.pop(number))


def allocated(stream: Stream, packer: Packer) -> float:
    running: dict[int, float] = {}
    held, history = 0.0, []
    for number, task in enumerate(stream.tasks):
        for ended in stream.ends.get(number, ()):
            if ended in running:
                packer.end(ended)
                held -= running.pop(ended)
        if packer.start(number, task):
            running[number] = task.gpu_total
            held += task.gpu_total
        history.append(held)
    return (
        100 * (fmean(history[-len(history) // 3 :]) if stream.ends else held) / alibaba.gpu_count()
    )


def _one_by_one(stream: Stream, python: str) -> float:
    with alibaba.cluster(python) as daemon:
        return allocated(stream, Served(daemon))


def _in_bulk(stream: Stream, python: str) -> float | None:
    """Submit all in one request, and let those that do not fit wait."""
    if stream.ends:
        return None
    with alibaba.cluster(python) as daemon:
        bulk = {"jobspecs": [task.job() for task in stream.tasks]}
        ids = daemon.call("POST", "/v1/jobs/bulk", bulk)["ids"]
        settle(daemon, most_seconds=600)
        running = set()
        path = first_page = "/v1/jobs?state=run&limit=1000"
        while path:
            page = daemon.call("GET", path)
            running |= {job["id"] for job in page["jobs"]}
            path = f"{first_page}&cursor={page['next']}" if page.get("next") else ""
    held = (task.gpu_total for job, task in zip(ids, stream.tasks, strict=True) if job in running)
    return 100 * sum(held) / alibaba.gpu_count()


WAYS: dict[str, Callable[[Stream, str], float | None]] = {
    "daemon": _one_by_one,
    "bulk": _in_bulk,
    "matcher": lambda stream, _: allocated(stream, Matched()),
    "order": lambda stream, _: allocated(stream, Matched(weighs_mix=False)),
    "fgd": lambda stream, _: allocated(stream, Replay(fgd(stream.tasks))),
    "best-fit": lambda stream, _: allocated(stream, Replay(best_fit(stream.tasks))),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mixes", nargs="*", metavar="MIX", help=", ".join(STREAMS))
    parser.add_argument("--by", action="append", choices=WAYS, help="by default, all but matcher")
    parser.add_argument("--seeds", type=int, default=10, help=f"how many, from {_FIRST_SEED}")
    parser.add_argument("--python", default=sys.executable, help="that of another install")
    options = parser.parse_args()
    ways = options.by or [way for way in WAYS if way != "matcher"]
    seeds = range(_FIRST_SEED, _FIRST_SEED + options.seeds)
    print(f"| Mix | {' | '.join(ways)} |\n{'|---' * (len(ways) + 1)}|")
    for mix in options.mixes or [*STREAMS, "locality"]:
        if mix == "locality":
            print()
            packing_locality.report(seeds)
            continue
        streams = list(map(STREAMS[mix], seeds))
        cells = []
        for way in ways:
            found = [
                x for stream in streams if (x := WAYS[way](stream, options.python)) is not None
            ]
            cells.append(f"{fmean(found):.2f} ({min(found):.2f})" if found else "")
        print(f"| {mix} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
