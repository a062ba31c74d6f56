"""A daemon and all that works beside it, put together from the options and taken apart again."""

import asyncio
import hashlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.hardware import OWN_RANK, ClusterUpdater, OwnNode
from skerry.scheduler.daemon.retention import Retention
from skerry.scheduler.fleet.hub.overview import NodeFacts, Overview
from skerry.scheduler.fleet.hub.registry import NodeRegistry, replace_nodes
from skerry.scheduler.fleet.hub.remote_node import NodeError
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.hub.sessions import Hub
from skerry.scheduler.graph.bulk import collector_paused
from skerry.scheduler.graph.source import Site
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import SYSTEM_CLOCK, Clock
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import Live, Runner
from skerry.scheduler.node.gpu.machine import NO_RESCAN, Machine
from skerry.scheduler.node.gpu.processes import with_gpus
from skerry.scheduler.node.launch import output
from skerry.scheduler.node.launch.hooks import commands
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.launch.hooks.mps import Mps
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.node.runner import NullRunner
from skerry.scheduler.options import Options
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.service.access import AccessService
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.events import EventService
from skerry.scheduler.service.jobs import JobService
from skerry.scheduler.service.lookup import Lookup
from skerry.scheduler.service.nodes import NodeService
from skerry.scheduler.service.operations import OperationsService
from skerry.scheduler.service.page.service import PageService
from skerry.scheduler.service.queues import QueueService
from skerry.scheduler.service.selections import SelectionService
from skerry.scheduler.service.submissions import SubmissionService
from skerry.scheduler.service.subscriptions import Subscriptions
from skerry.scheduler.store import nodes as stored_nodes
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

    `runner` stands in for all nodes. `agent_nodes`, by name, replace those that the store knows.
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
        self._is_rehearsed = site.rehearsal
        self._mode = _mode_of(options, site)
        inventory = site.cluster.nodes[0].inventory
        has_gpus = self._mode is Mode.REAL and not options.head
        self._mps = Mps(
            home.state, home.runtime_dir, inventory, is_real=has_gpus, enabled=options.mps
        )
        local = self._local = self._make_local_runner(home, inventory)
        self._own_ranks = range(0 if options.head else len(site.cluster.nodes))
        self._trouble: str | None = None  # of those
        cluster, roll = site.cluster, None
        # Nodes that have joined stay known without --agents, and their jobs wait for them.
        if options.agents or stored_nodes.exist(store.database):
            with collector_paused():
                roll = NodeRegistry(store.database, cluster)
                cluster = cluster.with_nodes(map(roll.node, roll.by_rank.values()))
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
        dispatcher = Router(
            local, roll or NodeRegistry(store.database, cluster), core.active, home.state, options
        )
        self.runner = runner or (NullRunner() if self._mode is Mode.NONE else dispatcher)
        url = f"unix:{home.socket}"
        self.daemon = Daemon(store, core, self.runner, url=url, max_jobs=options.max_jobs)
        local.lineage = hashlib.sha256(b"lineage" + store.job_secret).hexdigest()[:24]
        self.backups = store.backups
        self._herald = ClusterUpdater(self.daemon)
        self._own_node = OwnNode(self._herald)
        self.hub: Hub | None = None
        if roll:
            self.hub = Hub(roll, self._herald, dispatcher, options, own_is_real=not site.rehearsal)
        self.join_token_file: Path | None = None  # if the secret is in one
        self.machine: Machine | None = None
        if not site.rehearsal and not options.head:
            runs_jobs, sessions = self._mode is Mode.REAL, self._mps.sessions_on
            self.machine = Machine(
                self._own_node, local, inventory, options, sessions, watches_gpus=runs_jobs
            )
        self.services = self._make_services()

    def _make_services(self) -> Services:
        daemon, tokens = self.daemon, Tokens(self.store.database)
        access = AccessService(daemon, tokens)
        private_to = access.owner.user.name if self.options.is_private else None
        lookup = Lookup(daemon.reader, tokens, private_to)
        subscriptions = Subscriptions(self.store.reader)
        daemon.on_commit.append(subscriptions.on_commit)
        return Services(
            access=access,
            nodes=NodeService(daemon, lookup, self),
            events=EventService(daemon.core, self.store.reader, self._clock, lookup, subscriptions),
            operations=OperationsService(daemon, self, self.store.backups, self._clock),
            page=PageService(daemon, self._clock, lookup, self.state, lambda: self.rehearsal),
            lookup=lookup,
            submissions=SubmissionService(daemon, lookup),
            jobs=JobService(daemon, lookup, self.state, self.inspect, lambda: self.rehearsal),
            selections=SelectionService(daemon, lookup, subscriptions),
            queues=QueueService(daemon, lookup),
        )

    @property
    def rehearsal(self) -> bool:
        """Whether any node is simulated."""
        return self._is_rehearsed or bool(self.hub and self.hub.roll.rehearsed)

    @asynccontextmanager
    async def running(self, adopt_socket: Callable[[socket.socket], None]) -> AsyncIterator[None]:
        """Run the daemon. `adopt_socket` serves the API on a connection that an agent relays."""
        daemon, options = self.daemon, self.options
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.backups.close)
            stack.push_async_callback(self._mps.close)
            await self._mps.open()
            stack.push_async_callback(daemon.close)
            await daemon.open(is_local=self._mode is Mode.REAL)
            if self.machine:
                stack.push_async_callback(self.machine.close)
                self._own_node.follow_jobs(self.machine.gpus)
                await self.machine.open()
            if self.hub:
                self.hub.let_in = adopt_socket
                await stack.enter_async_context(self.hub.running(self._join_secret))
            adopted = {job.id for job in daemon.core.active.values() if job.attempt}
            stack.callback(asyncio.create_task(self._free_former_state(adopted)).cancel)
            daemon.start()
            sweeping = self._mps.sweep(lambda: self._own_node.running)
            stack.callback(asyncio.create_task(sweeping).cancel)
            if options.keep_for is not None or options.keep_jobs:
                limits = options.keep_for, options.keep_jobs
                retention = Retention(self.store, self._clock, self.state, *limits)
                stack.callback(asyncio.create_task(retention.run()).cancel)
            yield

    def overview(self) -> Overview:
        warnings = list(self._own_node.warnings)
        if self._mode is Mode.NONE and not self._is_rehearsed:
            warnings.append("with --exec none, jobs complete without being run")
        enforcement = {**self.runner.enforcement(), "shares": self._mps.describe()}
        own = NodeFacts(self._is_rehearsed, enforcement, warnings)
        if not self.hub:
            return Overview(own, None, ())
        agents = {
            rank: NodeFacts(
                node.hardware["rehearsal"],
                node.hardware["enforcement"],
                node.warnings,
                node.link is not None,
            )
            for rank, node in self.hub.roll.by_rank.items()
        }
        return Overview(own, agents, self.hub.neighbours.warnings())

    async def inspect(self, job: int) -> dict[PartKey, Live]:
        parts = await self.runner.inspect([job])
        for key, live in parts.items():
            if self.machine and key.rank == OWN_RANK:
                parts[key] = await with_gpus(live, job, self.machine)
        return parts

    async def undrain(self, rank: int) -> None:
        if self.hub and (member := self.hub.roll.by_rank.get(rank)):
            await self.hub.undrain(member)
        else:
            self._local.clear()
            await self._herald.undrain(rank, await self.machine.check_up() if self.machine else {})

    async def rescan(self, rank: int) -> None:
        if self.hub and (member := self.hub.roll.by_rank.get(rank)):
            await self.hub.rescan(member)
        elif self.machine:
            await self.machine.rescan()
        elif not self.options.head:
            raise NodeError(NO_RESCAN)

    async def remove(self, rank: int) -> bool:
        """Whether the node is gone yet."""
        if self.hub and (member := self.hub.roll.by_rank.get(rank)):
            return await self.hub.remove(member)
        name = self.daemon.cluster.nodes[rank].name
        raise NodeError(f"{name} is the daemon's own node; drain it, or start with --head")

    async def _free_former_state(self, adopted: set[int]) -> None:
        """After a move or a restore, their output may be links into the old directory."""
        while adopted:
            await asyncio.sleep(1)
            if ended := {job for job in adopted if job not in self.daemon.core.active}:
                adopted -= ended
                await asyncio.to_thread(output.replace_links, ended, self.state)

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

    def _on_trouble(self) -> None:
        name, strangers = self.daemon.cluster.nodes[OWN_RANK].name, self._local.strangers
        self._herald.note_strangers(name, {key.job for key in strangers})
        if self._own_ranks and self._local.trouble != self._trouble:
            self._trouble = self._local.trouble
            self._herald.set_fitness(self._own_ranks, self._trouble)

    def _make_local_runner(self, home: Home, inventory: Inventory) -> LocalRunner:
        is_real = not self._is_rehearsed
        return LocalRunner(
            home.state,
            home.runtime_dir,
            pinned=is_real,
            containment="off" if self.options.head else self.options.containment,
            inventory=inventory,
            kept_limit=self.options.max_output,
            hooks=[self._mps.apply, commands.apply, Containers(real=is_real).apply],
            is_recorded=self._is_recorded,
            on_trouble=self._on_trouble,
        )


def _mode_of(options: Options, site: Site) -> Mode:
    if options.exec == "none":
        return Mode.NONE
    return Mode.REHEARSAL if site.rehearsal else Mode.REAL
