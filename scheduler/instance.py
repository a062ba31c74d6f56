"""A daemon, put together from its options and taken apart again."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from skerry.scheduler import listing
from skerry.scheduler.core import Core
from skerry.scheduler.daemon import Daemon
from skerry.scheduler.holding import HoldingRunner
from skerry.scheduler.node.interface import Runner
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.options import Options
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.resources import Resources
from skerry.scheduler.survey import Site


class Home(NamedTuple):
    """Where a daemon lives."""

    state: Path
    database: sqlite3.Connection
    socket: Path  # on which tasks reach it; its directory is private and local


class Instance:
    def __init__(self, options: Options, site: Site, home: Home) -> None:
        self.options = options
        self.state = home.state
        self.rehearsal = site.rehearsal
        resources = Resources(site.cluster, options.match_policy, mig_as_gpu=options.mig_as_gpu)
        core = Core(Planner(resources, options.queue_policy))
        self.runner, mode = self._choose_runner(home)
        self.daemon = Daemon(home.database, core, self.runner, url=f"unix:{home.socket}", mode=mode)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await self.daemon.open()
            yield
        finally:
            await self.daemon.close()

    def listing(self) -> dict[str, Any]:
        return listing.of_planner(self.daemon.core.planner, rehearsal=self.rehearsal)

    def _choose_runner(self, home: Home) -> tuple[Runner, str]:
        """The runner, and the name under which the store remembers its kind."""
        if self.options.exec == "none":
            return HoldingRunner(), "a run with --exec none"
        runner = LocalRunner(
            home.state,
            home.socket.parent,
            pinned=not self.rehearsal,
            kept_limit=self.options.max_output,
        )
        return runner, "a rehearsal" if self.rehearsal else "a real run"
