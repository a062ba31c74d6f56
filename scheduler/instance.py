"""A daemon and all that works beside it, put together from the options and taken apart again."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from skerry.scheduler import listing
from skerry.scheduler.core import Core
from skerry.scheduler.daemon import Daemon
from skerry.scheduler.discovery.inventory import Inventory
from skerry.scheduler.holding import HoldingRunner
from skerry.scheduler.messages import NodeUndrained
from skerry.scheduler.node.containers import Containers
from skerry.scheduler.node.interface import Runner
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.node.mps import Mps
from skerry.scheduler.options import Options
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.resources import Resources
from skerry.scheduler.store.backup import Backups
from skerry.scheduler.store.identity import Mode, settle
from skerry.scheduler.store.retention import Retention
from skerry.scheduler.survey import Site
from skerry.scheduler.watch.machine import Machine


class Home(NamedTuple):
    """Where a daemon lives."""

    state: Path
    database: sqlite3.Connection
    socket: Path  # on which tasks reach it
    runtime: Path  # a directory that is private and local


class Instance:
    def __init__(self, options: Options, site: Site, home: Home) -> None:
        self.options = options
        self.state = home.state
        self.rehearsal = site.rehearsal
        self._mode = _mode_of(options, site)
        settle(home.database, self._mode)
        inventory = site.cluster.nodes[0].inventory
        uses_mps = options.mps and self._mode is Mode.REAL
        self._mps = Mps(home.state, home.runtime, inventory, enabled=uses_mps)
        self.runner = self._make_runner(home, inventory)
        resources = Resources(
            site.cluster,
            options.match_policy,
            mig_as_gpu=options.mig_as_gpu,
            mps=options.mps,
            use_busy_gpus=options.use_busy_gpus,
        )
        core = Core(Planner(resources, options.queue_policy))
        url = f"unix:{home.socket}"
        self.daemon = Daemon(home.database, core, self.runner, url=url, max_jobs=options.max_jobs)
        self.backups = Backups(home.database, home.state)
        self.machine: Machine | None = None
        if not site.rehearsal:
            self.machine = Machine(self.daemon, self.runner, options, self._mps.sessions_on)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        daemon, options = self.daemon, self.options
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.backups.close)
            stack.push_async_callback(self._mps.close)
            await self._mps.open()
            stack.push_async_callback(daemon.close)
            await daemon.open(is_local=self._mode is Mode.REAL)
            if self.machine:
                stack.push_async_callback(self.machine.close)
                await self.machine.open()
            daemon.start()
            sweeping = self._mps.sweep(lambda: daemon.core.planner.resources.held)
            stack.callback(asyncio.create_task(sweeping).cancel)
            if options.keep_for is not None or options.keep_jobs:
                limits = options.keep_for, options.keep_jobs
                retention = Retention(daemon.reader, daemon.writer, self.state, *limits)
                stack.callback(asyncio.create_task(retention.run()).cancel)
            yield

    def listing(self) -> dict[str, Any]:
        body = listing.of_planner(self.daemon.core.planner, rehearsal=self.rehearsal)
        body["enforcement"] = {**self.runner.enforcement(), "shares": self._mps.describe()}
        if self.machine:
            body["warnings"] += self.machine.gpus.warnings
            if self._mode is Mode.NONE:
                body["warnings"].append("with --exec none, jobs complete without being run")
        return body

    async def undrain(self, rank: int) -> None:
        await (self.machine.undrain() if self.machine else self.daemon.apply(NodeUndrained(rank)))

    def _make_runner(self, home: Home, inventory: Inventory) -> Runner:
        if self._mode is Mode.NONE:
            return HoldingRunner()
        return LocalRunner(
            home.state,
            home.runtime,
            pinned=not self.rehearsal,
            containment=self.options.containment,
            inventory=inventory,
            kept_limit=self.options.max_output,
            amendments=[self._mps.amend, Containers(real=not self.rehearsal).amend],
        )


def _mode_of(options: Options, site: Site) -> Mode:
    if options.exec == "none":
        return Mode.NONE
    return Mode.REHEARSAL if site.rehearsal else Mode.REAL
