"""The daemon's nodes: its agents' sessions, which nodes are up, and what an admin asks of one.

    joining -> clearing stale parts -> up -> down -> lost: its jobs are given up

A node goes down when its connection closes, or after `node_timeout` of silence. It is lost
`node_grace` after that much silence, when its lease has lapsed. Its agent may begin a new session
at any time. A node in session is also down while it is unfit, or its neighbours leave it nothing.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import NamedTuple, assert_never
from weakref import WeakSet

from skerry.jobspec import duration, hostlist
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.hub.membership import Membership, NodeRegistry
from skerry.scheduler.fleet.hub.neighbours import Neighbours
from skerry.scheduler.fleet.hub.nodes import RemoteNode
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.hub.updater import ClusterUpdater, LocalListener
from skerry.scheduler.fleet.link import Link, OnFrame, OnLost, ProtocolError, decode, read_frame
from skerry.scheduler.fleet.protocol import AgentMessage, AgentNews, HeartbeatClock, Introduction
from skerry.scheduler.model.errors import NodeError, StoreError
from skerry.scheduler.model.events import ClockTicked, GpuDrained, NodeUndrained, NodeWentDown
from skerry.scheduler.model.parts import GpuUsage, NodeStatus
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.options import Options
from skerry.scheduler.store.store import Store

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 10.0  # a job's other nodes may take 5 to stop it
_LEASE = "lease_seconds"  # the setting for the longest lease that any node may hold
_NOT_ROOT = (
    "the daemon is root, and runs each job as the user who submitted it; an agent that is not "
    "root would give all of them its own account, so start it as root"
)

# Listens for agents, given what to call with each frame, and with each link that breaks and why.
Listen = Callable[[OnFrame, OnLost], contextlib.AbstractContextManager[tuple[str, int]]]


class NodeFacts(NamedTuple):
    """How one machine runs jobs."""

    rehearsal: bool
    enforcement: Enforcement  # empty until its agent has first joined
    warnings: Sequence[str]
    is_connected: bool = True


class Overview(NamedTuple):
    """What the nodes say of themselves, beyond the hardware that the core knows."""

    own: NodeFacts  # the daemon's
    agents: Mapping[int, NodeFacts] | None  # by rank; None if the daemon takes no agents
    warnings: Iterable[str]  # about no one node


class Hub:
    """Keeps the core's picture of every node true. Jobs go to the nodes through the `Router`."""

    def __init__(
        self,
        registry: NodeRegistry,
        router: Router,
        updater: ClusterUpdater,
        store: Store,
        options: Options,
    ) -> None:
        self.registry = registry
        # Nodes that have joined stay known without --agents, and their jobs wait for them.
        self._has_agents = bool(options.agents or registry.by_rank)
        self.address: tuple[str, int] | None = None  # at which agents can join
        self._neighbours = Neighbours(registry, updater, router.local)
        self._router, self._updater, self._store, self._options = router, updater, store, options
        self._identity = hashlib.sha256(b"identity" + store.job_secret).hexdigest()[:24]
        self._membership = Membership(registry, updater, self._identity, self._welcome)
        self._heartbeat = HeartbeatClock(options.node_timeout)
        self._sessions: dict[Link, RemoteNode] = {}
        self._greeted: WeakSet[Link] = WeakSet()  # Each may bring one node, once.
        self._tasks: set[asyncio.Task[None]] = set()
        self._to_log: dict[str, list[str]] = {}  # the nodes that have gone down, by why
        self._has_changed = asyncio.Event()
        self._lease = options.node_timeout + options.node_grace
        self._longest_lease: float = store.reader.setting(_LEASE) or 0.0
        for node in registry.by_rank.values():
            node.leased_until = self._longest_lease
            if not options.is_divided:
                self._neighbours.add(node)

    @property
    def rehearsal(self) -> bool:
        """Whether any node is simulated."""
        return self._router.local.runtime.role.is_rehearsal or bool(self.registry.rehearsed)

    def overview(self) -> Overview:
        runtime = self._router.local.runtime
        role, warnings = runtime.role, list(runtime.status.warnings)
        if not (role.runs_tasks or role.is_rehearsal):
            warnings.append("with --exec none, jobs complete without being run")
        own = NodeFacts(role.is_rehearsal, runtime.enforcement(), warnings)
        agents = {
            rank: NodeFacts(it.rehearsal, it.enforcement, node.status.warnings, bool(node.session))
            for rank, node in self.registry.by_rank.items()
            for it in [node.hardware]
        }
        crowding = self._neighbours.warnings.values()
        return Overview(own, agents if self._has_agents else None, crowding)

    @contextlib.asynccontextmanager
    async def running(
        self, listen: Listen | None, adopt_socket: Callable[[socket.socket], None]
    ) -> AsyncIterator[None]:
        """Watch the daemon's own node, and let agents join. Jobs must have been adopted.

        `adopt_socket` gives the REST server a connection from a task on another node.
        """
        local, self._adopt_socket = self._router.local, adopt_socket
        async with contextlib.AsyncExitStack() as stack:
            local.runtime.report_to(LocalListener(local, self._updater))
            stack.push_async_callback(local.runtime.stop_watching)
            await local.runtime.watch()
            if listen:
                self.address = stack.enter_context(listen(self._on_frame, self._on_lost))
            stack.callback(self._stop)
            if self._has_agents:
                self._tick()  # before any job starts on a core that an agent's job holds
                self._start(self._heartbeat.run(self._tick))
                self._start(self._membership.run())
            yield

    async def until_up(self, agents: int) -> None:
        """Return when so many agents are ready, and the core has heard of them all."""
        while sum(len(node.ready_ranks) for node in self._sessions.values()) < agents:
            self._has_changed.clear()
            await self._has_changed.wait()
        await self._updater.apply([ClockTicked(self._updater.clock.wall())])

    def dismiss_all(self) -> None:
        """Have all agents kill what they run, and exit. Their nodes stay known."""
        for node in list(self._sessions.values()):
            self._dismiss(node, "the daemon's work is done")

    async def rescan(self, rank: int) -> None:
        """Have the node discover its hardware again, and return once the cluster has it."""
        await self.registry.by_rank.get(rank, self._router.local).ask(protocol.Rescan())
        await self._membership.sync_hardware()

    async def undrain(self, rank: int) -> None:
        """Undrain the node and those of its GPUs that pass a check-up.

        A node that is down tells of its broken GPUs when it is back.
        """
        node = self.registry.by_rank.get(rank, self._router.local)
        if is_reachable := node.session:
            await node.ask(protocol.CheckUp())
            await self._membership.sync_hardware()
        faults = node.status.gpu_faults if is_reachable else {}
        still_broken = [GpuDrained(rank, uuid, why) for uuid, why in faults.items()]
        await self._updater.apply([NodeUndrained(rank), *still_broken])

    async def remove(self, rank: int) -> bool:
        """Take an agent's node out of the cluster, and return whether it is gone yet.

        It stays for as long as a job that had a part there runs elsewhere.
        """
        if not (node := self.registry.by_rank.get(rank)):
            name = self.registry.own.nodes[rank].name
            raise NodeError(f"{name} is the daemon's own node; drain it, or start with --head")
        if node.session and (jobs := self._updater.resources.holders(rank)):
            load = f"{node.name} runs {len(jobs):,} job{'s' * (len(jobs) > 1)}"
            raise NodeError(f"{load}; drain it and wait, or cancel what runs there")
        if node.leased and not node.is_lost:  # Their next attempts must wait for its lease.
            gone = self._membership.remove(node)
        else:
            gone = self._deregister(node, "it was removed")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(gone.wait(), _LEAVING_SECONDS)
        return gone.is_set()

    # Messages

    def _on_frame(self, link: Link, frame: bytes) -> None:
        try:
            for message, payload in read_frame(frame, protocol.FROM_AGENT):
                if node := self._sessions.get(link):
                    node.heard_at = self._heartbeat.now
                    self._on_message(node, message, payload)
                elif isinstance(message, protocol.Hello) and link not in self._greeted:
                    self._greeted.add(link)
                    self._on_hello(link, message)
                else:
                    raise ProtocolError("it has no session")
        except SkerryError as error:
            link.send(protocol.Again())
            link.close()
            self._on_lost(link, f"its agent broke the protocol: {error}")

    def _on_message(self, node: RemoteNode, message: AgentMessage, payload: bytes) -> None:
        match message:
            case protocol.Reported():
                report = message.received_at(self._updater.clock.wall())
                if node.accepts(report):
                    self._router.output.on_report(report)
            case protocol.Ping(stamp):
                node.send(protocol.Pong(stamp, node.rank in self._updater.resources.drained))
            case protocol.Ready():
                node.ready_ranks, node.has_strays, node.leased_until = [node.rank], False, 0.0
                self._review(node)
                self._has_changed.set()
            case protocol.Bye():
                self._end_session(node, "its agent was stopped")
            case protocol.Leaving():
                node.ready_ranks = ()
                self._mark_down(node, "it is leaving")
            case protocol.Leave():
                self._deregister(node, "it has left")
            case protocol.Hello():
                raise ProtocolError("it said hello twice")
            case _:
                self._on_news(node, message, payload)

    def _on_news(self, node: RemoteNode, news: AgentNews, payload: bytes) -> None:
        assert node.relay, f"{node.name} has a session but no relay"
        match news:
            case protocol.Output(part, stream, offset):
                if node.runs(part):
                    self._router.output.receive(part, stream, offset, payload)
                node.send(protocol.Credit(len(payload)))
            case protocol.Answer():
                node.on_answer(news)
            case protocol.Status(status):
                self._updater.on_status(node, status)
            case protocol.GpusUsed(part, utilisation, peak_memory):
                if part in node.parts:
                    self._updater.on_gpu_usage(part, GpuUsage(utilisation, peak_memory))
            case protocol.Rescanned(hardware):
                self._membership.change_hardware(node, hardware)
                self._start(self._review_after_rescan(node))
            case protocol.Open(number):
                node.relay.open(number, self._adopt_socket)
            case protocol.Data() | protocol.Taken() | protocol.Close():
                node.relay.receive(news, payload)
            case _:
                assert_never(news)

    # Joining

    def _on_hello(self, link: Link, hello: protocol.Hello) -> None:
        try:
            if hello.version != protocol.VERSION:
                raise NodeError(
                    f"the daemon speaks protocol {protocol.VERSION} and this agent "
                    f"{hello.version!s:.20}; install the same Skerry on both"
                )
            agent = decode(hello.introduction, protocol.INTRODUCTION, "hello")
            self.registry.check(agent.name, agent.hardware)
            if not agent.is_root and not os.geteuid():
                raise NodeError(_NOT_ROOT)
            self._make_way_for(agent)
        except SkerryError as error:
            link.send(protocol.Refused(str(error)))
            link.close()
            return
        if (node := self.registry.by_name.get(agent.name)) and self._may_run_unseen(node, agent):
            self._mark_down(node, "a new agent has its name, and waits for the last one's lease")
            link.send(protocol.Again())
            link.close()
        else:
            self._membership.arrive(link, agent)

    def _may_run_unseen(self, node: RemoteNode, agent: Introduction) -> bool:
        """Return whether leased parts may run where this agent can neither find nor kill them."""
        if node.is_lost or node.has_journal(agent, self._identity):
            return False
        old, new = node.hardware, agent.hardware
        is_elsewhere = (old.boot, old.view) != (new.boot, new.view)
        return is_elsewhere and not node.leased.issubset(agent.running)

    def _make_way_for(self, agent: Introduction) -> None:
        """End the session of whoever has the agent's name. Raises NodeError if that is a rival."""
        node = self.registry.by_name.get(agent.name)
        holder: Introduction | RemoteNode
        if waiting := self._membership.arrivals.get(agent.name):
            link, holder = waiting
        elif node and node.session:
            link, holder = node.session, node
        else:
            return
        if holder.identity != agent.identity and link.probe():
            where = holder.address or "the daemon's machine"
            raise NodeError(f"an agent at {where} is already {agent.name}; choose another --name")
        # Only a copy of its state directory can still be listening there.
        why = f"another agent has joined as {agent.name} with this one's identity"
        link.send(protocol.Refused(why))
        link.close()
        if node and node.session:
            self._end_session(node, "it is joining again")

    def _welcome(self, node: RemoteNode, link: Link, agent: Introduction) -> None:
        timeouts = protocol.Timeouts(self._options.node_timeout, self._options.node_grace)
        node.begin_session(link, protocol.Welcome(self._identity, timeouts))
        node.heard_at = self._heartbeat.now
        self._sessions[link] = node
        self._mark_down(node, "it is ending the tasks of jobs that it lost")
        node.resync(self._router.output.offsets)
        is_recorded = self._router.local.runtime.is_recorded
        strangers = [key for key in agent.running if key not in node.parts and not is_recorded(key)]
        node.send(protocol.Adopted(strangers))

    def _review(self, node: RemoteNode) -> None:
        """Bring a node that is ready up, with what its neighbours leave it."""
        if not self._options.is_divided:
            self._neighbours.add(node)
            self._neighbours.divide(node.hardware.boot)
        self._updater.update_fitness(node)

    async def _review_after_rescan(self, node: RemoteNode) -> None:
        with contextlib.suppress(StoreError):
            await self._membership.sync_hardware()
        if node.ready_ranks:
            self._review(node)

    # Going down

    def _on_lost(self, link: Link, why: str) -> None:
        if node := self._sessions.get(link):
            self._to_log.setdefault(why, []).append(node.name)
            self._end_session(node, why)

    def _end_session(self, node: RemoteNode, why: str) -> None:
        if node.session:
            del self._sessions[node.session]
        node.end_session()
        self._mark_down(node, why)

    def _mark_down(self, node: RemoteNode, why: str) -> None:
        self._updater.sink.post(NodeWentDown(node.rank, why, self._updater.clock.wall()))

    def _dismiss(self, node: RemoteNode, why: str) -> None:
        node.send(protocol.Dismissed(why))
        self._end_session(node, why)

    def _deregister(self, node: RemoteNode, why: str) -> asyncio.Event:
        self._dismiss(node, why)
        self._updater.on_status(node, NodeStatus())
        self._membership.lose(node, f"its node {node.name} is gone: {why}")
        return self._membership.remove(node)

    def _tick(self) -> None:
        self._time_out_silent_nodes()
        self._record_lease()
        for machine in list(self._neighbours.crowded):
            self._neighbours.divide(machine)
        while self._to_log:  # One line, though a whole rack may have gone.
            why, names = self._to_log.popitem()
            fields = {"event": "agent_lost", "node": hostlist.encode(names)}
            log.warning("%s went down: %s", fields["node"], why, extra=fields)

    def _record_lease(self) -> None:
        """Store the lease, since a daemon with a shorter grace must still wait for this one's."""
        have_lapsed = self._heartbeat.now > self._longest_lease
        if self._lease > self._longest_lease or (have_lapsed and self._lease < self._longest_lease):
            with contextlib.suppress(StoreError):  # The next tick tries again.
                self._store.commit(lambda: self._store.writer.set_setting(_LEASE, self._lease))
                self._longest_lease = self._lease

    def _time_out_silent_nodes(self) -> None:
        now, timeout, membership = self._heartbeat.now, self._options.node_timeout, self._membership
        for node in self.registry.by_rank.values():
            if not (self.address or node in membership.leaving):  # It cannot be heard.
                continue
            silence = now - node.heard_at
            if silence < timeout or node.is_lost or node.name in membership.arrivals:
                continue
            if node.session:
                self._on_lost(node.session, f"it has been silent for {duration.describe(timeout)}")
            if silence >= self._lease and now >= node.leased_until:
                length = duration.describe(self._lease)
                membership.lose(node, f"lost its node {node.name}, silent for {length}")
                if node.hardware.is_transient:
                    membership.remove(node)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        crashed = self._updater.sink.crashed
        if not task.cancelled() and (error := task.exception()) and not crashed.done():
            crashed.set_exception(error)

    def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for node in self._sessions.values():
            node.end_session()
        self._sessions.clear()
