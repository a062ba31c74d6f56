"""This machine: watched as it runs, and discovered again when it changes."""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.cores import binding_of
from skerry.scheduler.discovery.hardware import Cpus
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.node.gpu.watch import GpuWatch, Owner
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.options import NodeOptions

log = logging.getLogger(__name__)

NO_RESCAN = "a rehearsal has no hardware to rescan; restart it to change it"
_RETRY_SECONDS = 10.0
_TRIES = 3  # at a rescan that nobody asked for, since the driver may be busy with the change


class Machine:
    def __init__(
        self,
        owner: Owner,
        runner: LocalRunner,
        inventory: Inventory,
        options: NodeOptions,
        mps_sessions: Callable[[str], Collection[int]],
        *,
        watches_gpus: bool = True,
    ) -> None:
        self.gpus = GpuWatch(
            owner,
            runner,
            ignored_xids=options.ignore_xids,
            mps_sessions=mps_sessions,
            on_change=self._rescan_soon,
        )
        self.inventory = inventory
        # Before Linux 6.2, turning on the cpuset controller wipes a process's mask.
        self._binding = binding_of(inventory)
        self._owner = owner
        self._options = options
        self._watches_gpus = watches_gpus
        self._scanning = asyncio.Lock()
        self._has_changed = False  # since the last scan began
        self._catching_up: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._follow(self.inventory)

    async def close(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()
        await self.gpus.close()

    async def rescan(self) -> None:
        async with self._scanning:
            await self._scan()

    async def check_up(self) -> dict[str, str]:
        """The GPUs that are still broken, and why. Before an undrain, so that no job meets one."""
        await self.gpus.look(afresh=True)
        async with self._scanning:
            if self._has_changed:
                await self._scan()
        return self.gpus.faults

    async def _follow(self, inventory: Inventory) -> None:
        if self._watches_gpus:
            await self.gpus.follow(inventory)

    async def _scan(self) -> None:
        await self.gpus.look()  # A change that it reports is about to be taken in.
        self._has_changed = False
        inventory = await self._discover()
        await self._follow(inventory)
        self.inventory = inventory
        await self._owner.take_inventory(inventory)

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
        """Not in the loop's executor, which would keep a stopping daemon waiting for the driver."""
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
    """No CPU beyond the `binding` is offered, whatever this process's mask has become."""
    host = Host()
    return discover(
        reserve_cpus=options.reserve_cpus,
        use_isolated=options.use_isolated,
        memory=options.memory,
        host=replace(host, affinity=host.affinity & binding) if binding else host,
    )


def _is_complete(inventory: Inventory) -> bool:
    failing = any(each.why.startswith(causes.FAILING) for each in inventory.excluded)
    return inventory.nvidia_driver is not None and not failing
