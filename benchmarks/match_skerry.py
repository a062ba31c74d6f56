"""Skerry's side: jobspec text in, the resources booked, and R text out.

As a program, it builds a cluster of the given size and prints its own resident bytes.
"""

import gc
import os
import sys
from pathlib import Path
from time import perf_counter, process_time

import orjson

from benchmarks.match_work import CORES, GPUS, SMALL, Outcome, Work
from skerry.jobspec import load, rset
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

_NVLINK = 75_000  # MB/s


def _machine() -> Inventory:
    """Wired like Sierra, so that `pack` has choices to make: two sockets, a linked pair on each."""
    half = CORES // 2
    cores = tuple(Core(n, (n,), n // half, n // half) for n in range(CORES))
    gpus = tuple(
        Gpu(n, "nvidia", n, near_cores=tuple(range(first, first + half)), links=((n ^ 1, _NVLINK),))
        for n in range(GPUS)
        for first in [n // 2 * half]
    )
    return Inventory(cores, gpus, (128 << 30,) * 2)


class Skerry:
    def __init__(self, nodes: int) -> None:
        machine = _machine()
        self._cluster = Cluster.of((f"node{rank}", machine) for rank in range(nodes))
        self._state = State(self._cluster)
        self._calendar = Calendar(Matcher(self._cluster, "pack"), self._state)
        self._running: dict[int, Allocation] = {}
        self._jobs = 0

    def match(self, text: bytes, reserving: bool = False) -> bytes | None:
        self._jobs = job = self._jobs + 1
        jobspec = load(text)
        request, duration = jobspec.request, jobspec.duration
        if allocation := self._calendar.match(request, 0, duration):
            self._state.take(allocation)
            self._calendar.add(job, allocation, duration)
            self._running[job] = allocation
            return self._r(allocation, 0, duration)
        if reserving and (reserved := self._calendar.reserve(job, request, 0, duration)):
            return self._r(self._calendar.allocation_of(reserved), reserved.start, reserved.end)
        return None

    def release(self, job: int) -> None:
        if allocation := self._running.pop(job, None):
            self._state.release(allocation)
            self._calendar.remove(job)

    def _r(self, allocation: Allocation, start: float, end: float) -> bytes:
        known, slots, nodes = self._cluster.nodes, 0, []
        for grant in allocation.grants:
            nodes.append(rset.RNode(grant.rank, known[grant.rank].name, grant.cores, grant.gpus))
            slots += len(grant.slots)
        return orjson.dumps(rset.encode(nodes, nslots=slots, starttime=start, expiration=end))


def run(work: Work) -> Outcome:
    skerry = Skerry(work.nodes)
    seconds, granted, cpu_seconds = [], [], 0.0
    gc.collect()  # of the previous run's cluster
    for steps, timed, reserving in work.phases:
        cpu_before = process_time()
        for step in steps:
            if isinstance(step, int):
                skerry.release(step)
                continue
            before = perf_counter()
            r = skerry.match(step, reserving)
            after = perf_counter()
            if timed:
                seconds.append(after - before)
                granted.append(r is not None)
        cpu_seconds += timed * (process_time() - cpu_before)
    return Outcome(seconds, granted, cpu_seconds)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


if __name__ == "__main__":
    loaded = Skerry(int(sys.argv[1]))
    loaded.match(SMALL["1 core"].jobspec())
    print(resident_bytes(os.getpid()))
