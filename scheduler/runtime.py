"""The one place where a daemon is assembled, for `skerry serve`, `skerry start` and tests alike.

    with open_home(machines, state, socket, runtime_dir) as home:  # Nobody else has the state now.
        with open_runtime(options, home) as runtime:           # Its services can be handed out.
            async with runtime.running(adopt_socket):          # Jobs run.

Each piece is given, when it is made, those that it works with. None is given the Runtime.
"""

import asyncio
import hashlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.job_tokens import JobTokens
from skerry.scheduler.daemon.launcher import Launcher
from skerry.scheduler.daemon.output_files import replace_linked_output
from skerry.scheduler.daemon.retention import Retention
from skerry.scheduler.fleet.hub.hub import Hub, Listen
from skerry.scheduler.fleet.hub.membership import NodeRegistry, preregister
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.hub.updater import ClusterUpdater
from skerry.scheduler.graph.assembly import collector_paused
from skerry.scheduler.graph.source import Machines
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import SYSTEM_CLOCK, Clock
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.node.runtime import NodeHome, NodeRole, NodeRuntime
from skerry.scheduler.options import Options
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.service.access import AccessService
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.changes import Changes
from skerry.scheduler.service.channels import ChannelService
from skerry.scheduler.service.events import EventService
from skerry.scheduler.service.job_view import JobViewer
from skerry.scheduler.service.jobs import JobService
from skerry.scheduler.service.kept_files import KeptFileService
from skerry.scheduler.service.lifetime import LifetimeService
from skerry.scheduler.service.nodes import NodeService
from skerry.scheduler.service.operations import OperationsService
from skerry.scheduler.service.page import PageService
from skerry.scheduler.service.permissions import Lookup
from skerry.scheduler.service.queues import QueueService
from skerry.scheduler.service.selections import SelectionService
from skerry.scheduler.service.signals import Signals
from skerry.scheduler.service.submissions import SubmissionService
from skerry.scheduler.service.subscriptions import Subscriptions
from skerry.scheduler.service.time_limits import LimitLocks
from skerry.scheduler.store.database import Database, open_database
from skerry.scheduler.store.store import Mode, Store
from skerry.scheduler.store.tokens import Tokens


class Home(NamedTuple):
    """Where a daemon lives."""

    machines: Machines  # its own
    state: Path
    socket: Path  # on which tasks reach it
    runtime_dir: Path  # a directory that is private and local
    database: Database


@contextmanager
def open_home(machines: Machines, state: Path, socket: Path, runtime_dir: Path) -> Iterator[Home]:
    """Lock the state directory and open its database, or raise SkerryError if it is in use."""
    with closing(open_database(state / state_dir.DATABASE)) as database:
        yield Home(machines, state, socket, runtime_dir, database)


@contextmanager
def open_runtime(
    options: Options, home: Home, clock: Clock = SYSTEM_CLOCK, runner: Runner | None = None
) -> Iterator["Runtime"]:
    """Assemble a daemon. A test may give a `runner`, in place of that of the daemon's own node."""
    mode = Mode.REHEARSAL if home.machines.rehearsal else Mode.REAL
    mode = Mode.NONE if options.exec == "none" else mode
    with closing(Store(home.database, home.runtime_dir, mode, clock)) as store:
        yield Runtime(options, home, store, clock, runner)


class Runtime:
    """A daemon with its store, core, nodes and services, which it starts and stops in order."""

    def __init__(
        self, options: Options, home: Home, store: Store, clock: Clock, runner: Runner | None
    ) -> None:
        self.store, self._options, self._state, self._clock = store, options, home.state, clock
        if options.agent_nodes is not None:
            preregister(store.database, options.agent_nodes)
        with collector_paused():
            registry = NodeRegistry(store.database, home.machines.cluster)
            cluster = registry.cluster()
        core = self.core = _make_core(options, cluster, registry, clock)
        # A job that is carried over to the next allocation must be known to have run.
        core.run_ahead.is_on = options.exec != "none" and not options.carries_over
        node = _make_own_node(options, home, store, clock, runner)
        router = Router(node, registry, core.active, options.max_output, clock)
        core.run_ahead.own_ranks = router.local.ready_ranks
        job_tokens = JobTokens(store, core.active, core.table.successions.successors)
        launcher = Launcher(router, core.table, store, job_tokens, f"unix:{home.socket}")
        daemon = self.daemon = Daemon(core, store, launcher, router, options.max_jobs)
        updater = ClusterUpdater(daemon, core, clock)
        hub = self.hub = Hub(registry, router, updater, store, options)

        table, reader, tokens = core.table, store.reader, Tokens(store.database, clock)
        access = AccessService(tokens, job_tokens, store.health)
        lookup = Lookup(reader, tokens, access.owner.user.name if options.is_private else None)
        viewer, lines = JobViewer(table, store, updater.strangers), launcher.reason_lines
        signals, locks = Signals(daemon, table, router), LimitLocks()
        changes_by = partial(
            Changes, daemon, table, store, lookup, updater.strangers, signals, locks
        )
        subscriptions = Subscriptions(reader)
        daemon.on_commit.append(subscriptions.on_commit)
        self.services = Services(
            access=access,
            nodes=NodeService(daemon, table, hub, router, lookup),
            events=EventService(core, reader, clock, lookup, subscriptions),
            operations=OperationsService(table, daemon.counters, hub, store.backups, clock),
            page=PageService(table, reader, hub, clock, lookup),
            submissions=SubmissionService(daemon, table, store, lookup, viewer),
            jobs=JobService(daemon, table, store, lookup, viewer, lines, hub, changes_by),
            kept_files=KeptFileService(home.state, store.jobspecs, lookup),
            channels=ChannelService(daemon, table, router, lookup),
            selections=SelectionService(daemon, reader, lookup, subscriptions, lines, changes_by),
            queues=QueueService(table, store, lookup),
            lifetime=LifetimeService(daemon, core, clock),
        )

    @asynccontextmanager
    async def running(
        self, adopt_socket: Callable[[socket.socket], None], listen: Listen | None = None
    ) -> AsyncIterator[None]:
        """Run the daemon. `adopt_socket` serves the API on a connection that an agent relays.

        A test may give `listen`, in place of the network that agents join by.
        """
        options, state = self._options, self._state
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.store.backups.close)
            stack.push_async_callback(self.daemon.close)
            await self.daemon.open()
            listen = listen or _listen_for_agents(options, state)
            await stack.enter_async_context(self.hub.running(listen, adopt_socket))
            adopted = {job.id for job in self.core.active.values() if job.attempt}
            upkeep = [replace_linked_output(adopted, self.core.active, state)]
            if options.keep_for is not None or options.keep_jobs:
                limits = self.daemon.is_behind, options.keep_for, options.keep_jobs
                upkeep.append(Retention(self.store, self._clock, state, *limits).run())
            for work in upkeep:
                stack.callback(asyncio.create_task(work).cancel)
            self.daemon.start()
            yield


def join_token_file(options: Options, state: Path) -> Path | None:
    """Return the file that holds the agents' secret, or None if it is given in another way."""
    if options.join_token_file or not _given_join_secret(options):
        return options.join_token_file or state / state_dir.JOIN_TOKEN
    return None


def _given_join_secret(options: Options) -> str:
    return options.join_secret or os.environ.get("SKERRY_JOIN_TOKEN", "").strip()


def _listen_for_agents(options: Options, state: Path) -> Listen | None:
    if not options.agents:
        return None
    from skerry.scheduler.fleet import transport  # Only a daemon with agents loads ZeroMQ.

    file = join_token_file(options, state)
    secret = state_dir.kept_secret(file) if file else _given_join_secret(options)
    return partial(transport.listen_for_agents, options.agents, secret)


def _make_core(options: Options, cluster: Cluster, joined: NodeRegistry, clock: Clock) -> Core:
    resources = Resources(
        cluster,
        options.match_policy,
        mig_as_gpu=options.mig_as_gpu,
        mps=options.mps,
        use_busy_gpus=options.use_busy_gpus,
    )
    why = "its agent has not joined since the daemon started"
    why = why if options.agents else "the daemon has no --agents"
    for rank in joined.by_rank:
        resources.set_down(rank, why, clock.wall())
    return Core(
        BackfillScheduler(resources, options.queue_policy, options.rules),
        ends_at=options.ends_at,
        length=(options.ends_at or inf) - clock.wall(),
        carries_over=options.carries_over,
        is_private=options.is_private,
        runs_tasks=options.exec != "none",
    )


def _make_own_node(
    options: Options, home: Home, store: Store, clock: Clock, runner: Runner | None
) -> NodeRuntime:
    def is_recorded(part: PartKey) -> bool:
        job = store.reader.job(part.job)
        return job is not None and job.public["attempt"] >= part.attempt

    lineage = hashlib.sha256(b"lineage" + store.job_secret).hexdigest()[:24]
    return NodeRuntime(
        options,
        NodeRole(home.machines.rehearsal, runs_tasks=options.exec != "none", is_head=options.head),
        home.machines.cluster.nodes[0].inventory,
        NodeHome(home.state, home.runtime_dir, lineage),
        clock,
        max_output=options.max_output,
        is_recorded=is_recorded,
        runner=runner,
    )
