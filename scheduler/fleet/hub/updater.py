"""Turns news of nodes into events for the core, from the daemon's machine and from agents alike."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from skerry.jobspec import hostlist
from skerry.scheduler.core.core import Core
from skerry.scheduler.fleet.hub.nodes import OWN_RANK, LocalNode, NodeHandle
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.model import events
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import GpuUsage, NodeStatus
from skerry.scheduler.node.runtime import NodeListener

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0  # before the same trouble of a node is logged again
_MANY_NODES = 1000  # Their index takes some 10 ms to build.


class EventSink(Protocol):
    """The daemon, as the hub sees it."""

    on_commit: list[Callable[[], None]]  # each is called after every commit
    crashed: asyncio.Future[None]  # An exception that is set here stops the daemon.

    def post(self, event: events.Event) -> None:
        """Queue the event for the core's next turn."""

    async def apply(self, event: events.Event) -> None:
        """Post the event, and return once its effects are on disk."""


class ClusterUpdater:
    """Reads the core, and changes it only by events."""

    def __init__(self, sink: EventSink, core: Core, clock: Clock) -> None:
        self.sink, self.clock = sink, clock
        self.resources = core.scheduler.view.resources
        self.strangers: dict[int, str] = {}  # the node of each job that runs unknown to the store
        # Held from reading the cluster until the changed one is in place, lest a change be lost.
        self.changing = asyncio.Lock()
        self._jobs, self._prepare_for = core.active, core.prepare_for
        self._drains_posted: set[tuple[int, str]] = set()  # that the core may not have heard yet
        self._usage: dict[int, dict[int, GpuUsage]] = {}  # of jobs on several nodes, by rank
        self._logged: dict[int, tuple[str, float]] = {}  # a node's last trouble, and when
        sink.on_commit.append(self._drains_posted.clear)

    async def apply(self, batch: Sequence[events.Event]) -> None:
        """Apply the events in one turn, so that no job starts in between."""
        for event in batch[:-1]:
            self.sink.post(event)
        if batch:
            await self.sink.apply(batch[-1])

    async def replace_nodes(self, nodes: Iterable[Node], *then: events.Event) -> None:
        """Put each node in the place of that of its rank. The caller holds `changing`."""
        assert self.changing.locked(), "the cluster is changed without the lock"
        cluster = self.resources.cluster.with_nodes(nodes)
        if len(cluster.nodes) > _MANY_NODES:
            await asyncio.to_thread(ClusterIndex.of, cluster)
        async for _ in TimeSlice().paced(self._prepare_for(cluster)):
            pass
        await self.apply([events.HardwareChanged(cluster), *then])

    def on_status(self, node: NodeHandle, status: NodeStatus) -> None:
        """Tell the core what is new in the node's status."""
        before, node.status = node.status, status
        for job in before.strangers:
            if self.strangers.get(job) == node.name:
                del self.strangers[job]
        self.strangers |= dict.fromkeys(status.strangers, node.name)
        for uuid, why in status.gpu_faults.items():
            self._drain_gpu(node.rank, uuid, why)
        for uuid in before.busy_gpus.keys() | status.busy_gpus.keys():
            if (why_busy := status.busy_gpus.get(uuid)) != before.busy_gpus.get(uuid):
                self.sink.post(events.GpuUseChanged(node.rank, uuid, why_busy))
        if status.trouble != before.trouble:
            self.update_fitness(node)

    def update_fitness(self, node: NodeHandle) -> None:
        """Bring a node that is ready up, or take it down with the reason."""
        ranks, why, now = node.ready_ranks, node.dispute or node.status.trouble, self.clock.wall()
        for rank in ranks:
            self.sink.post(events.NodeWentDown(rank, why, now) if why else events.NodeCameUp(rank))
        logged, at = self._logged.get(node.rank, ("", 0.0))
        if ranks and why and (why != logged or self.clock.monotonic() - at > _QUIET_SECONDS):
            self._logged[node.rank] = why, self.clock.monotonic()
            names = hostlist.encode(self.resources.cluster.nodes[rank].name for rank in ranks)
            fields = {"event": "node_unfit", "node": names}
            log.warning("no job starts on %s: %s", names, why, extra=fields)

    def on_gpu_usage(self, part: events.PartKey, usage: GpuUsage) -> None:
        """Tell the core the job's usage, given that of one of its parts."""
        job = self._jobs.get(part.job)
        if not job or not job.allocation:
            return
        # An agent that has restarted measures afresh.
        if (peak := (job.usage or {}).get("peak_gpu_memory", 0)) > (usage.peak_memory or 0):
            usage = usage._replace(peak_memory=int(peak))
        if len(job.allocation.grants) > 1:
            if job.id not in self._usage:
                self._usage = {id: each for id, each in self._usage.items() if id in self._jobs}
            by_rank = self._usage.setdefault(job.id, {})
            by_rank[part.rank] = usage
            usage = GpuUsage.across(by_rank.values())
        self.sink.post(events.GpuUsageMeasured(job.id, *usage))

    def _drain_gpu(self, rank: int, uuid: str, why: str) -> None:
        # The first reason stays: later errors follow from it.
        if (rank, uuid) in self._drains_posted or self.resources.is_gpu_drained(rank, uuid):
            return
        node = self.resources.cluster.nodes[rank]
        for gpu in node.inventory.gpus:
            if gpu.uuid == uuid:
                fields = {"event": "gpu_drained", "node": node.name, "gpu": uuid}
                log.warning("draining GPU %s of %s: %s", gpu.id, node.name, why, extra=fields)
                self._drains_posted.add((rank, uuid))
                self.sink.post(events.GpuDrained(rank, uuid, why))


@dataclass
class LocalListener(NodeListener):
    """Takes the news of the daemon's own node, which needs no session."""

    node: LocalNode
    updater: ClusterUpdater

    def on_status(self, status: NodeStatus) -> None:
        self.updater.on_status(self.node, status)

    def on_gpu_usage(self, part: events.PartKey, usage: GpuUsage) -> None:
        self.updater.on_gpu_usage(part, usage)

    def is_drained(self) -> bool:
        return OWN_RANK in self.updater.resources.drained

    async def on_inventory(self, inventory: Inventory) -> None:
        async with self.updater.changing:
            node = self.updater.resources.cluster.nodes[OWN_RANK]
            await self.updater.replace_nodes([replace(node, inventory=inventory)])
