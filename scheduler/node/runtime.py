"""All that runs on a compute node, for the daemon's own machine and for an agent alike.

That is a runner with its launch hooks, MPS, the watch on the GPUs, and rescans of the hardware.
Whether the hardware is real and whether tasks are run are decided here, once.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import Cpus
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.discovery.usable import binding_of
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import NodeError
from skerry.scheduler.model.events import PartEnded, PartKey, Report
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import GpuUsage, HeldGpus, Live, NodeLaunch, NodeStatus
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.gpu.watch import GpuWatch
from skerry.scheduler.node.launch.binding import devices_in
from skerry.scheduler.node.launch.hooks import commands
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.launch.hooks.mps import Mps
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.node.launch.output import KEPT_LIMIT
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.node.options import NodeOptions
from skerry.scheduler.node.runner import NullRunner, Runner

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_TRIES = 3  # at a rescan that nobody asked for, since the driver may be busy with the change


class NodeRole(NamedTuple):
    """What a machine is used for."""

    is_rehearsal: bool = False  # Its inventory is another machine's, so nothing is pinned.
    runs_tasks: bool = True  # unless with --exec none
    is_head: bool = False  # It offers nothing to jobs.


class NodeHome(NamedTuple):
    """Where a node keeps its files, and how its shepherds are found."""

    state: Path
    runtime: Path  # a directory that is private and local
    lineage: str  # see shepherd/home.py


class NodeListener:
    """Takes a node's news, other than its reports on parts. This one ignores them."""

    def on_status(self, status: NodeStatus, /) -> None:
        """Called after each change, and at each look at a GPU whose fault lasts."""

    def on_gpu_usage(self, part: PartKey, usage: GpuUsage, /) -> None:
        """Called now and then, and just before the part's end is reported."""

    async def on_inventory(self, inventory: Inventory, /) -> None:
        """Return once what a rescan has found is in effect, or on its way."""

    def is_drained(self) -> bool:
        return False


class NodeRuntime:
    """One machine. `is_recorded` tells stale parts from strangers. A test may give a `runner`."""

    def __init__(
        self,
        options: NodeOptions,
        role: NodeRole,
        inventory: Inventory,
        home: NodeHome,
        clock: Clock,
        *,
        max_output: int = KEPT_LIMIT,
        is_recorded: Callable[[PartKey], bool] = lambda _: True,
        runner: Runner | None = None,
    ) -> None:
        self.role, self.inventory, self.state = role, inventory, home.state
        self.is_recorded = is_recorded
        self._options = options
        is_real = not role.is_rehearsal
        self._has_gpus = is_real and role.runs_tasks and not role.is_head
        state, runtime, lineage = home
        self._mps = Mps(state, runtime, inventory, is_real=self._has_gpus, enabled=options.mps)
        if not runner and role.runs_tasks:
            runner = LocalRunner(
                state,
                runtime,
                lineage=lineage,
                pinned=is_real,
                containment="off" if role.is_head else options.containment,
                inventory=inventory,
                kept_limit=max_output,
                hooks=[self._mps.apply, commands.apply, Containers(real=is_real).apply],
                is_recorded=is_recorded,
                on_trouble=self._publish,
            )
        self.runner = runner or NullRunner()
        self._gpus = GpuWatch(
            self.runner,
            ignored_xids=options.ignore_xids,
            mps_sessions=self._mps.sessions_on,
            is_drained=lambda: self._listener.is_drained(),
            on_status=self._publish,
            on_usage=lambda part, usage: self._listener.on_gpu_usage(part, usage),
            on_layout_change=self._rescan_soon,
        )
        # Before Linux 6.2, turning on the cpuset controller wipes a process's mask.
        self._binding = binding_of(inventory)
        self._listener = NodeListener()
        self._watching: list[asyncio.Task[None]] = []
        self._scanning = asyncio.Lock()
        self._has_changed = False  # since the last scan began
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def status(self) -> NodeStatus:
        runner, gpus = self.runner, self._gpus
        faults, busy = dict(gpus.drains), dict(gpus.busy)
        strangers = tuple(sorted({key.job for key in runner.strangers}))
        return NodeStatus(runner.trouble, strangers, faults, busy, gpus.warnings)

    def enforcement(self) -> Enforcement:
        return {**self.runner.enforcement(), "shares": self._mps.describe()}

    def report_to(self, listener: NodeListener) -> None:
        """Give the listener the node's status now, and all news from now on."""
        self._listener = listener
        self._publish()

    async def open(self, report: Callable[[Report], None], *, waits: bool = False) -> None:
        """Open MPS and the runner. See `Runner.open`."""
        self._report = report
        await self._mps.open()
        await self.runner.open(self._on_report if self._has_gpus else report, waits=waits)

    async def watch(self) -> None:
        """Begin to watch the GPUs, if it has not, and return after a first look at them.

        The node's parts must be known by now, or they would pass for other programs.
        """
        if not self._watching:
            work = self._follow(self.inventory), self._mps.sweep(self._gpus.sharing_jobs)
            self._watching = list(map(asyncio.create_task, work))
        await asyncio.shield(self._watching[0])

    async def stop_watching(self) -> None:
        """Close the driver, after a last word on each part's use of the GPUs."""
        for task in filter(None, (*self._watching, self._catching_up)):
            task.cancel()
        await self._gpus.close()

    async def close(self) -> None:
        """Leave jobs running."""
        await self.stop_watching()
        await self.runner.close()
        await self._mps.close()

    def launch(self, launch: NodeLaunch) -> None:
        if self._has_gpus and (gpus := held_gpus(launch)):
            self.watch_part(launch.key, gpus)  # first, or MPS would take the job for gone
        self.runner.launch(launch)

    def watch_part(self, part: PartKey, gpus: HeldGpus | None) -> None:
        """Account the use of those GPUs to the part, until it ends. Harmless if repeated."""
        if gpus and self._has_gpus:
            self._gpus.add_part(part, gpus)

    def spare(self, strangers: Collection[PartKey]) -> None:
        """Let those parts finish as strangers, of which nothing more is reported."""
        for part in strangers:
            self._gpus.remove_part(part)
        self.runner.spare(strangers)

    def forget(self, part: PartKey) -> None:
        if self._gpus.meters:
            self._gpus.remove_part(part)
        self.runner.forget(part)

    async def inspect(self, job: int) -> dict[PartKey, Live]:
        """Return the job's running parts, with what they do on the GPUs."""
        parts = await self.runner.inspect([job])
        if not (parts and self._has_gpus):
            return parts
        uses, usage = await self._gpus.inspect(job)
        return {key: live._replace(gpu_uses=uses, gpu_usage=usage) for key, live in parts.items()}

    async def rescan(self) -> None:
        """Discover the hardware again, and tell the listener."""
        if self.role.is_head:
            return
        if self.role.is_rehearsal:
            raise NodeError("a rehearsal has no hardware to rescan; restart it to change it")
        async with self._scanning:
            await self._scan()

    async def check_up(self) -> None:
        """Prepare for an undrain, and leave in the status only the faults that last."""
        self.runner.clear()
        await self._gpus.look(afresh=True)
        async with self._scanning:
            if self._has_changed:
                await self._scan()
        self._gpus.drains = dict(self._gpus.faults)
        self._publish()

    def _publish(self) -> None:
        self._listener.on_status(self.status)

    def _on_report(self, report: Report) -> None:
        if self._gpus.meters and isinstance(report, PartEnded):
            self._gpus.remove_part(report.part)
        self._report(report)

    async def _follow(self, inventory: Inventory) -> None:
        if self._has_gpus:
            await self._gpus.follow(inventory)

    async def _scan(self) -> None:
        await self._gpus.look()  # A change that it reports is about to be taken in.
        self._has_changed = False
        inventory = await self._discover()
        await self._follow(inventory)
        self.inventory = inventory
        await self._listener.on_inventory(inventory)

    def _rescan_soon(self) -> None:
        self._has_changed = True
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        failures = 0
        while self._has_changed and failures < _TRIES:
            async with self._scanning:
                if not self._has_changed:
                    return
                log.warning("the GPUs have changed; rescanning")
                try:
                    await self._scan()
                    if _is_complete(self.inventory):
                        continue
                except SkerryError as error:
                    log.error("the rescan failed: %s", error)
            failures += 1
            self._has_changed = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _discover(self) -> Inventory:
        # Not in the loop's executor, which would keep a stopping daemon waiting for the driver.
        found: Future[Inventory] = Future()
        found.set_running_or_notify_cancel()

        def work() -> None:
            try:
                found.set_result(discover_with(self._options, self._binding))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(found)


def discover_with(options: NodeOptions, binding: Cpus | None = None) -> Inventory:
    """Discover this machine. No CPU beyond the `binding` is offered, whatever the mask is now."""
    host = Host()
    return discover(
        reserve_cpus=options.reserve_cpus,
        use_isolated=options.use_isolated,
        memory=options.memory,
        host=replace(host, affinity=host.affinity & binding) if binding else host,
    )


def held_gpus(launch: NodeLaunch) -> HeldGpus | None:
    """Return the GPUs and slices of the launch's grant, if any has a UUID."""
    grant = launch.grant
    if not (grant.gpus or grant.slices or grant.gpu_shares):
        return None
    sizes, devices = dict(grant.gpu_shares), devices_in(whole(grant), launch.host.inventory)
    gpus = {device.uuid: device.gpu.id for device in devices if device.uuid}
    shares = {uuid: sizes[gpu] for uuid, gpu in gpus.items() if gpu in sizes}
    return HeldGpus([uuid for uuid in gpus if uuid not in shares], shares) if gpus else None


def _is_complete(inventory: Inventory) -> bool:
    failing = any(each.why.startswith(causes.FAILING) for each in inventory.excluded)
    return inventory.nvidia_driver is not None and not failing
