"""A daemon and all that works beside it, put together from the options and taken apart again."""

import asyncio
import hashlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.retention import Retention
from skerry.scheduler.fleet.hub.hub import Hub, Listen
from skerry.scheduler.fleet.hub.registry import NodeRegistry, replace_nodes
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.hub.updater import ClusterUpdater
from skerry.scheduler.graph.bulk import collector_paused
from skerry.scheduler.graph.source import Site
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import SYSTEM_CLOCK, Clock
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.node.launch import output
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.node.runtime import NodeHome, NodeRole, NodeRuntime
from skerry.scheduler.options import Options
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.service.access import AccessService
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.events import EventService
from skerry.scheduler.service.job_view import JobViewer
from skerry.scheduler.service.jobs import JobService
from skerry.scheduler.service.lookup import Lookup
from skerry.scheduler.service.nodes import NodeService
from skerry.scheduler.service.operations import OperationsService
from skerry.scheduler.service.page.service import PageService
from skerry.scheduler.service.queues import QueueService
from skerry.scheduler.service.selections import SelectionService
from skerry.scheduler.service.submissions import SubmissionService
from skerry.scheduler.service.subscriptions import Subscriptions
from skerry.scheduler.store.store import Mode, Store
from skerry.scheduler.store.tokens import Tokens


class Home(NamedTuple):
    """Where a daemon lives."""

    state: Path
    socket: Path  # on which tasks reach it
    runtime_dir: Path  # a directory that is private and local


@contextmanager
def open_runtime(
    options: Options,
    site: Site,
    home: Home,
    *,
    clock: Clock = SYSTEM_CLOCK,
    runner: Runner | None = None,
    agent_nodes: Sequence[tuple[str, Inventory]] | None = None,
) -> Iterator["Runtime"]:
    """Lock the state directory, and assemble a daemon on it. Nothing runs before `running`.

    `runner` stands in for that of its own node. `agent_nodes` replace those that the store knows.
    """
    with closing(Store(home.state, home.runtime_dir, _mode_of(options, site), clock)) as store:
        if agent_nodes is not None:
            replace_nodes(store.database, agent_nodes)
        yield Runtime(options, site, home, store, clock, runner)


class Runtime:
    def __init__(
        self,
        options: Options,
        site: Site,
        home: Home,
        store: Store,
        clock: Clock,
        runner: Runner | None,
    ) -> None:
        self.store, self._clock = store, clock
        self.options = options
        self.state = home.state
        self._mode = _mode_of(options, site)
        with collector_paused():
            registry = NodeRegistry(store.database, site.cluster)
            cluster = registry.cluster()
        resources = Resources(
            cluster,
            options.match_policy,
            mig_as_gpu=options.mig_as_gpu,
            mps=options.mps,
            use_busy_gpus=options.use_busy_gpus,
        )
        planner = BackfillScheduler(resources, options.queue_policy, options.rules)
        length = (options.ends_at or inf) - clock.wall()
        core = Core(
            planner,
            ends_at=options.ends_at,
            length=length,
            carries_over=options.carries_over,
            is_private=options.is_private,
        )
        lineage = hashlib.sha256(b"lineage" + store.job_secret).hexdigest()[:24]
        node = NodeRuntime(
            options,
            NodeRole(site.rehearsal, runs_tasks=options.exec != "none", is_head=options.head),
            site.cluster.nodes[0].inventory,
            NodeHome(home.state, home.runtime_dir, lineage),
            clock,
            max_output=options.max_output,
            is_recorded=self._is_recorded,
            runner=runner,
        )
        self.router = Router(node, registry, core.active, options.max_output, clock)
        url = f"unix:{home.socket}"
        self.daemon = Daemon(store, core, self.router, url=url, max_jobs=options.max_jobs)
        self.hub = Hub(
            registry, self.router, ClusterUpdater(self.daemon, core, clock), store, options
        )
        self.backups = store.backups
        self.join_token_file: Path | None = None  # if the secret is in one
        self.services = self._make_services()

    def _make_services(self) -> Services:
        daemon, tokens = self.daemon, Tokens(self.store.database)
        access = AccessService(tokens, daemon.job_tokens, self.store.health)
        private_to = access.owner.user.name if self.options.is_private else None
        lookup = Lookup(self.store.reader, tokens, private_to)
        subscriptions = Subscriptions(self.store.reader)
        daemon.on_commit.append(subscriptions.on_commit)
        table, store, clock = daemon.core.table, self.store, self._clock
        viewer = JobViewer(table, store, daemon.running_unrecorded)
        lines = daemon.launcher.reason_lines
        return Services(
            access=access,
            nodes=NodeService(daemon, table, self.hub, lookup),
            events=EventService(daemon.core, store.reader, clock, lookup, subscriptions),
            operations=OperationsService(table, daemon.counters, self.hub, store.backups, clock),
            page=PageService(table, store.reader, self.hub, clock, lookup, self.state),
            lookup=lookup,
            submissions=SubmissionService(daemon, table, store, lookup, viewer),
            jobs=JobService(
                daemon,
                table,
                store,
                clock,
                lookup,
                viewer,
                lines,
                self.hub,
                self.router,
                self.state,
            ),
            selections=SelectionService(daemon, store.reader, clock, lookup, subscriptions, lines),
            queues=QueueService(table, store, lookup),
        )

    @property
    def rehearsal(self) -> bool:
        """Whether any node is simulated."""
        return self.hub.rehearsal

    @asynccontextmanager
    async def running(
        self, adopt_socket: Callable[[socket.socket], None], listen: Listen | None = None
    ) -> AsyncIterator[None]:
        """Run the daemon. `adopt_socket` serves the API on a connection that an agent relays.

        `listen` stands in for the network that agents join by.
        """
        daemon, options = self.daemon, self.options
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.backups.close)
            stack.push_async_callback(daemon.close)
            await daemon.open(is_local=self._mode is Mode.REAL)
            listen = listen or self._listen_for_agents()
            await stack.enter_async_context(self.hub.running(listen, adopt_socket))
            adopted = {job.id for job in daemon.core.active.values() if job.attempt}
            stack.callback(asyncio.create_task(self._free_former_state(adopted)).cancel)
            daemon.start()
            if options.keep_for is not None or options.keep_jobs:
                limits = options.keep_for, options.keep_jobs
                retention = Retention(self.store, self._clock, self.state, *limits)
                stack.callback(asyncio.create_task(retention.run()).cancel)
            yield

    async def _free_former_state(self, adopted: set[int]) -> None:
        """After a move or a restore, their output may be links into the old directory."""
        while adopted:
            await asyncio.sleep(1)
            if ended := {job for job in adopted if job not in self.daemon.core.active}:
                adopted -= ended
                await asyncio.to_thread(output.replace_links, ended, self.state)

    def _listen_for_agents(self) -> Listen | None:
        if not self.options.agents:
            return None
        from skerry.scheduler.fleet import transport  # Only a daemon with agents loads ZeroMQ.

        return partial(transport.listen_for_agents, self.options.agents, self._join_secret())

    def _join_secret(self) -> str:
        options = self.options
        given = options.join_secret or os.environ.get("SKERRY_JOIN_TOKEN", "").strip()
        if given and not options.join_token_file:
            return given
        self.join_token_file = options.join_token_file or self.state / state_dir.JOIN_TOKEN
        return state_dir.kept_secret(self.join_token_file)

    def _is_recorded(self, part: PartKey) -> bool:
        job = self.daemon.reader.job(part.job)
        return job is not None and job.attempt >= part.attempt


def _mode_of(options: Options, site: Site) -> Mode:
    if options.exec == "none":
        return Mode.NONE
    return Mode.REHEARSAL if site.rehearsal else Mode.REAL
