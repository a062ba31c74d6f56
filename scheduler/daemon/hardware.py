"""How news of hardware reaches the core, from the daemon's own machine and from agents alike."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from skerry.jobspec import hostlist
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.commands import Start
from skerry.scheduler.model.events import (
    Event,
    GpuDrained,
    GpuUsageMeasured,
    GpuUseChanged,
    HardwareChanged,
    NodeCameUp,
    NodeUndrained,
    NodeWentDown,
    PartKey,
)
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.job import Job
from skerry.scheduler.node.gpu.processes import GpuUsage, across_nodes
from skerry.scheduler.node.gpu.watch import GpuWatch

log = logging.getLogger(__name__)

OWN_RANK = 0
_QUIET_SECONDS = 60.0  # before the same trouble of a node is logged again


class ClusterUpdater:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.resources = daemon.core.scheduler.resources
        # Held from reading the cluster until the changed one is in place, lest a change be lost.
        self.changing = asyncio.Lock()
        self._drains_posted: set[tuple[int, str]] = set()  # that the core may not have heard yet
        self._usage: dict[int, dict[int, GpuUsage]] = {}  # of jobs on several nodes, by rank
        self._logged: dict[int, tuple[str, float]] = {}  # a node's last trouble, and when
        daemon.on_commit.append(self._drains_posted.clear)

    async def apply(self, events: Sequence[Event]) -> None:
        """In one turn, so that no job starts in between."""
        for event in events[:-1]:
            self.daemon.post(event)
        if events:
            await self.daemon.apply(events[-1])

    def change_of(self, nodes: Iterable[Node]) -> HardwareChanged:
        assert self.changing.locked(), "the cluster is changed without the lock"
        return HardwareChanged(self.daemon.cluster.with_nodes(nodes))

    async def undrain(self, rank: int, faults: Mapping[str, str]) -> None:
        still_broken = [GpuDrained(rank, uuid, why) for uuid, why in faults.items()]
        await self.apply([NodeUndrained(rank), *still_broken])

    def set_fitness(self, ranks: Sequence[int], trouble: str | None) -> None:
        for rank in ranks:
            self.daemon.post(
                NodeWentDown(rank, trouble, time.time()) if trouble else NodeCameUp(rank)
            )
        logged, at = self._logged.get(ranks[0], ("", 0.0))
        if trouble and (trouble != logged or time.monotonic() - at > _QUIET_SECONDS):
            self._logged[ranks[0]] = trouble, time.monotonic()
            names = hostlist.encode(self.daemon.cluster.nodes[rank].name for rank in ranks)
            fields = {"event": "node_unfit", "node": names}
            log.warning("no job starts on %s: %s", names, trouble, extra=fields)

    def note_strangers(self, node: str, jobs: Collection[int]) -> None:
        running = self.daemon.running_unrecorded
        for job in [job for job, where in running.items() if where == node]:
            del running[job]
        running |= dict.fromkeys(jobs, node)

    def drain_gpu(self, rank: int, uuid: str, why: str) -> None:
        """The first reason stays: later errors follow from it."""
        if (rank, uuid) in self._drains_posted or self.resources.is_gpu_drained(rank, uuid):
            return
        node = self.daemon.cluster.nodes[rank]
        for gpu in node.inventory.gpus:
            if gpu.uuid == uuid:
                fields = {"event": "gpu_drained", "node": node.name, "gpu": uuid}
                log.warning("draining GPU %s of %s: %s", gpu.id, node.name, why, extra=fields)
        self._drains_posted.add((rank, uuid))
        self.daemon.post(GpuDrained(rank, uuid, why))

    def usage_with(self, rank: int, reading: GpuUsageMeasured) -> GpuUsageMeasured:
        """The job's usage, given that of one of its nodes."""
        active = self.daemon.core.active
        job = active.get(reading.job)
        if not job or not job.allocation:
            return reading
        # An agent that has restarted measures afresh.
        if (peak := (job.usage or {}).get("peak_gpu_memory", 0)) > (reading.peak_memory or 0):
            reading = GpuUsageMeasured(reading.job, reading.utilisation, int(peak))
        if len(job.allocation.grants) == 1:
            return reading
        if job.id not in self._usage:
            self._usage = {id: by_rank for id, by_rank in self._usage.items() if id in active}
        by_rank = self._usage.setdefault(job.id, {})
        by_rank[rank] = reading.utilisation, reading.peak_memory
        return GpuUsageMeasured(job.id, *across_nodes(by_rank.values()))


class _RunningHere(Mapping[int, Allocation]):
    """The jobs with a part on the daemon's own node, nested ones too."""

    def __init__(self, active: Mapping[int, Job]) -> None:
        self._active = active

    def __getitem__(self, id: int) -> Allocation:
        job = self._active[id]
        if job.allocation and OWN_RANK in (job.open_ranks or ()):
            return job.allocation
        raise KeyError(id)

    def __iter__(self) -> Iterator[int]:
        return (id for id, job in self._active.items() if OWN_RANK in (job.open_ranks or ()))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class OwnNode:
    """Stands between the daemon and the watch on its own machine."""

    def __init__(self, herald: ClusterUpdater) -> None:
        self._herald, self._daemon = herald, herald.daemon
        self._watch: GpuWatch
        self.warnings: list[str] = []
        self.running = _RunningHere(self._daemon.core.active)

    def follow_jobs(self, watch: GpuWatch) -> None:
        """Only a machine with NVIDIA's driver pays for this."""
        self._watch = watch
        if (
            self._daemon.cluster.nodes[OWN_RANK].inventory.nvidia_driver
            and not self._daemon.launcher.observer
        ):
            self._daemon.launcher.observer = self
            for job in self.running:
                self.job_runs(self._daemon.core.table.start_of(self._daemon.core.active[job]))

    def job_runs(self, start: Start) -> None:
        job = start.job
        if OWN_RANK not in job.open_ranks:
            return
        # The record names devices by UUID, even one that is missing just now.
        record = job.record or to_record(start.allocation, start.cluster)
        name = self._daemon.cluster.nodes[OWN_RANK].name
        grant: dict[str, Any] = next((each for names, each in record["nodes"] if name in names), {})
        self._watch.job_runs(
            PartKey(job.id, job.attempt, OWN_RANK),
            [*grant.get("gpus", ()), *grant.get("mig", ())],
            dict(grant.get("shares", ())),
            job.usage or {},
            time.time() - (job.t_run or 0),
        )

    def part_ends(self, part: PartKey) -> Sequence[Event]:
        reading = self._watch.job_ends(part.job) if part.rank == OWN_RANK else None
        return [self._herald.usage_with(OWN_RANK, reading)] if reading else []

    def is_drained(self) -> bool:
        return OWN_RANK in self._herald.resources.drained

    def drain_gpu(self, uuid: str, why: str) -> None:
        self._herald.drain_gpu(OWN_RANK, uuid, why)

    def set_gpu_busy(self, uuid: str, why: str | None) -> None:
        self._daemon.post(GpuUseChanged(OWN_RANK, uuid, why))

    def set_warnings(self, warnings: list[str]) -> None:
        self.warnings = warnings

    def store_usage(self, reading: GpuUsageMeasured) -> None:
        self._daemon.post(self._herald.usage_with(OWN_RANK, reading))

    async def take_inventory(self, inventory: Inventory) -> None:
        async with self._herald.changing:
            node = replace(self._daemon.cluster.nodes[OWN_RANK], inventory=inventory)
            await self._daemon.apply(self._herald.change_of([node]))
        self.follow_jobs(self._watch)
