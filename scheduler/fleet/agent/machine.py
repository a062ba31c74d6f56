"""An agent's machine: what runs its parts and watches its GPUs, and what it tells of them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from skerry.scheduler.discovery import host, sysfs
from skerry.scheduler.discovery.listing import describe
from skerry.scheduler.fleet.hub.remote_node import NodeError, digest
from skerry.scheduler.fleet.protocol import Link
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import GpuUsageMeasured, PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import Live, NodeLaunch
from skerry.scheduler.node.gpu.machine import NO_RESCAN, Machine
from skerry.scheduler.node.gpu.processes import with_gpus
from skerry.scheduler.node.launch.devices import devices_in
from skerry.scheduler.node.launch.hooks import commands
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.launch.hooks.mps import Mps
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.node.shepherd.linux import boot_id
from skerry.scheduler.options import AgentOptions

log = logging.getLogger(__name__)


class AgentMachine:
    def __init__(self, options: AgentOptions, node: Node, state: Path, runtime: Path) -> None:
        self._is_real = is_real = options.topology is None
        self._mps = Mps(state, runtime, node.inventory, is_real=is_real, enabled=options.mps)
        self.runner = LocalRunner(
            state,
            runtime,
            pinned=is_real,
            containment=options.containment,
            inventory=node.inventory,
            hooks=[self._mps.apply, commands.apply, Containers(real=is_real).apply],
            on_trouble=self._tell_health,
        )
        self._machine = Machine(
            self, self.runner, node.inventory, options, self._mps.sessions_on, watches_gpus=is_real
        )
        self.inventories: dict[str, Inventory] = {}  # all that the daemon may know, by digest
        self.drained = False
        self._properties = sorted({*node.properties, *options.properties})
        self._is_transient = options.leave
        self._link: Link | None = None
        self._introduced: dict[str, Any] = {}
        self._trouble: str | None = None  # as last logged
        self._faults: dict[str, str] = {}  # since the last undrain
        self._metered: dict[int, PartKey] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        await self._mps.open()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._machine.close()
        await self.runner.close()
        await self._mps.close()

    def introduce(self) -> dict[str, Any]:
        self._introduced = self._hardware()
        return self._introduced

    def begin_session(self, link: Link) -> None:
        self._link, gpus = link, self._machine.gpus
        if (hardware := self._hardware()) != self._introduced:
            link.send("hardware", hardware)
        for uuid, why in self._faults.items():
            link.send("gpu-drained", uuid, why)
        for gpu in self._machine.inventory.gpus if self._is_real else ():
            if gpu.uuid:
                link.send("gpu-busy", gpu.uuid, gpus.busy.get(gpu.uuid))
        link.send("warnings", gpus.warnings)
        self._tell_health()

    def end_session(self) -> None:
        self._link = None

    async def watch(self, held: Callable[[], Mapping[int, Allocation]]) -> None:
        """Returns after a first look. Before the jobs are known, they would pass for strangers."""
        if not self._tasks:
            work = self._machine.open(), self._mps.sweep(held)
            self._tasks = list(map(asyncio.create_task, work))
        await asyncio.shield(self._tasks[0])

    def part_runs(self, launch: NodeLaunch) -> None:
        grant, inventory = launch.grant, launch.host.inventory
        if self._is_real and inventory.nvidia_driver:
            sizes = dict(grant.gpu_shares)
            gpus = {one.uuid: one.gpu.id for one in devices_in(whole(grant), inventory) if one.uuid}
            shares = {uuid: sizes[gpu] for uuid, gpu in gpus.items() if gpu in sizes}
            part = self._metered[launch.key.job] = launch.key
            self._machine.gpus.job_runs(part, gpus.keys() - shares.keys(), shares, {}, 0)

    def part_ends(self, part: PartKey) -> None:
        if self._metered.get(part.job) == part:
            if reading := self._machine.gpus.job_ends(part.job):
                self.store_usage(reading)
            del self._metered[part.job]

    async def inspect(self, jobs: Collection[int]) -> list[tuple[PartKey, Live]]:
        parts = await self.runner.inspect(jobs)
        return [(key, await with_gpus(live, key.job, self._machine)) for key, live in parts.items()]

    async def rescan(self) -> None:
        if not self._is_real:
            raise NodeError(NO_RESCAN)
        await self._machine.rescan()

    async def check_up(self) -> dict[str, str]:
        self.drained = False
        self.runner.clear()
        self._faults = dict(await self._machine.check_up())
        return self._faults

    def is_drained(self) -> bool:
        return self.drained

    def drain_gpu(self, uuid: str, why: str) -> None:
        if uuid not in self._faults:
            log.warning(
                "draining GPU %s: %s", uuid, why, extra={"event": "gpu_drained", "gpu": uuid}
            )
            self._faults[uuid] = why
            self._send("gpu-drained", uuid, why)

    def set_gpu_busy(self, uuid: str, why: str | None) -> None:
        self._send("gpu-busy", uuid, why)

    def set_warnings(self, warnings: list[str]) -> None:
        self._send("warnings", warnings)

    def store_usage(self, reading: GpuUsageMeasured) -> None:
        self._send(
            "gpu-usage", self._metered[reading.job], reading.utilisation, reading.peak_memory
        )

    async def take_inventory(self, inventory: Inventory) -> None:
        self._send("hardware", self._hardware())

    def _tell_health(self) -> None:
        trouble = self.runner.trouble
        self._send("health", trouble, sorted({key.job for key in self.runner.strangers}))
        if trouble and trouble != self._trouble:
            log.warning("this node takes no jobs: %s", trouble, extra={"event": "node_unfit"})
        self._trouble = trouble

    def _send(self, *message: object) -> None:
        if self._link:
            self._link.send(*message)

    def _hardware(self) -> dict[str, Any]:
        described = describe(self._machine.inventory)
        self.inventories.setdefault(digest(described), self._machine.inventory)
        return {
            "inventory": described,
            "properties": self._properties,
            "rehearsal": not self._is_real,
            "is_transient": self._is_transient,
            "boot": boot_id(),
            "view": " ".join(
                str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net")
            ),
            "memory_pools": sysfs.memory_pools(host.Host()),
            "enforcement": {**self.runner.enforcement(), "shares": self._mps.describe()},
        }
