"""The daemon's side of its agents: their sessions, and which nodes are up.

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
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from skerry.jobspec import duration, hostlist
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.daemon.hardware import ClusterUpdater
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.heartbeat import HeartbeatClock
from skerry.scheduler.fleet.hub import reports
from skerry.scheduler.fleet.hub.membership import Membership
from skerry.scheduler.fleet.hub.neighbours import Neighbours
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.fleet.hub.remote_node import NodeError, RemoteNode
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.fleet.protocol import Hello, Link, Message
from skerry.scheduler.fleet.relay import Relay
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import ClockTicked, NodeWentDown, PartKey
from skerry.scheduler.options import Options

if TYPE_CHECKING:
    from skerry.scheduler.fleet.hub.listener import Port

log = logging.getLogger(__name__)

_SCAN_SECONDS = 120.0  # discovery may wait for several programs that hang
_LEAVING_SECONDS = 10.0  # a job's other nodes may take 5 to stop it
_LEASE = "lease_seconds"  # the setting for the longest lease that any node may hold
_NOT_ROOT = (
    "the daemon is root, and runs each job as the user who submitted it; an agent that is not "
    "root would give all of them its own account, so start it as root"
)


class Hub:
    def __init__(
        self,
        roll: NodeRegistry,
        herald: ClusterUpdater,
        dispatcher: Router,
        options: Options,
        *,
        own_is_real: bool,
    ) -> None:
        self.roll = roll
        self.let_in: Callable[[socket.socket], None] = socket.socket.close  # to the REST server
        self._herald, self._daemon = herald, herald.daemon
        self._dispatcher, self._options = dispatcher, options
        secret = self._daemon.reader.setting("job_secret")
        self._identity = hashlib.sha256(b"identity" + secret).hexdigest()[:24]
        self._registrar = Membership(roll, herald, self._identity, self._welcome)
        self._clock = HeartbeatClock(options.node_timeout)
        self._port: Port | None = None
        self._sessions: dict[Link, RemoteNode] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._to_log: dict[str, list[str]] = {}  # the nodes that have gone down, by why
        self._has_changed = asyncio.Event()
        self.neighbours = Neighbours(roll, herald, own_is_real=own_is_real)
        self._patience = options.node_timeout + options.node_grace
        self._longest_lease: float = self._daemon.reader.setting(_LEASE) or 0.0
        why = "its agent has not joined since the daemon started"
        why = why if options.agents else "the daemon has no --agents"
        for rank, member in roll.by_rank.items():
            herald.resources.set_down(rank, why, time.time())
            member.leased_until = self._longest_lease
            if not options.is_divided:
                self.neighbours.enrol(member)

    @property
    def address(self) -> tuple[str, int] | None:
        return self._port.address if self._port else None

    @contextlib.asynccontextmanager
    async def running(self, secret: Callable[[], str]) -> AsyncIterator[None]:
        if self._options.agents:
            from skerry.scheduler.fleet.hub.listener import Port

            self._port = Port(self._options.agents, secret(), self._hear, self._on_closed)
        self._tick()  # before any job starts on a core that an agent's job holds
        self._start(self._clock.run(self._tick))
        self._start(self._registrar.run())
        try:
            yield
        finally:
            for chore in self._chores:
                chore.cancel()
            for member in self._sessions.values():
                member.end_session()
            self._sessions.clear()
            if self._port:
                self._port.close()

    async def until_up(self, agents: int) -> None:
        while sum(member.is_ready for member in self._sessions.values()) < agents:
            self._has_changed.clear()
            await self._has_changed.wait()
        await self._daemon.apply(ClockTicked(time.time()))  # The core has then heard of them all.

    async def dismiss_all(self) -> None:
        """Agents kill what they run, and exit. Their nodes stay known."""
        for member in list(self._sessions.values()):
            self._dismiss(member, "the daemon's work is done")

    async def rescan(self, member: RemoteNode) -> None:
        await member.ask("rescan", seconds=_SCAN_SECONDS)
        await self._registrar.until_refitted()  # The agent has told of its hardware by now.

    async def undrain(self, member: RemoteNode) -> None:
        """A node that is down tells of its broken GPUs when it is back."""
        faults: dict[str, str] = {}
        if member.link:
            answer = await member.ask("check-up", seconds=_SCAN_SECONDS)
            faults = protocol.checked(
                TypeAdapter(dict[protocol.Word, protocol.Text]), answer, "answer"
            )
            await self._registrar.until_refitted()
        await self._herald.undrain(member.rank, faults)

    async def remove(self, member: RemoteNode) -> bool:
        """Whether it is gone yet. It stays while a job that had a part there runs elsewhere."""
        if member.link and (jobs := self._herald.resources.holders(member.rank)):
            raise NodeError(
                f"{member.name} runs {len(jobs):,} job{'s' * (len(jobs) > 1)}; drain it and wait, "
                "or cancel what runs there"
            )
        if member.leased and not member.is_lost:  # Their next attempts must wait for its lease.
            gone = self._registrar.remove(member)
        else:
            gone = self._see_off(member, "it was removed")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(gone.wait(), _LEAVING_SECONDS)
        return gone.is_set()

    def _hear(self, link: Link, message: Message, data: bytes) -> None:
        member = self._sessions.get(link)
        if member is None:
            if message[0] == "hello":
                self._on_hello(link, message)
            return
        member.heard_at = self._clock.now
        match (message[0], *protocol.details_of(message)):
            case "ping", stamp:
                link.send("pong", stamp, member.rank in self._herald.resources.drained)
            case ("ready",):
                self._on_ready(member)
            case "health", why, strangers:
                self._herald.note_strangers(member.name, strangers)
                self._on_health(member, why)
            case "hardware", hardware:
                self._registrar.refit(member, hardware)
                self._start(self._review_once_refitted(member))
            case "open", number:
                self._relay(member, number)
            case ("bye",):
                self._end_session(member, "its agent was stopped")
            case ("leaving",):
                member.is_ready = False
                self._mark_down(member, "it is leaving")
            case ("leave",):
                self._see_off(member, "it has left")
            case other:
                reports.take_in(other, data, member, self._dispatcher, self._herald)

    def _on_hello(self, link: Link, message: Message) -> None:
        assert self._port, "a hello came through no port"
        try:
            if message[1:2] != [protocol.VERSION]:
                raise NodeError(
                    f"the daemon speaks protocol {protocol.VERSION} and this agent "
                    f"{''.join(map(str, message[1:2]))[:20]}; install the same Skerry on both"
                )
            _, hello = protocol.details_of(message)
            self.roll.check(hello.name, hello.hardware.model_dump())
            if not hello.is_root and not os.geteuid():
                raise NodeError(_NOT_ROOT)
            self._make_way_for(hello)
        except SkerryError as error:
            link.send("refused", str(error))
            self._port.end(link)
            return
        if (member := self.roll.by_name.get(hello.name)) and self._may_run_unseen(member, hello):
            self._mark_down(member, "a new agent has its name, and waits for the last one's lease")
            link.send("again")
            self._port.end(link)
        else:
            self._registrar.arrive(link, hello)

    def _may_run_unseen(self, member: RemoteNode, hello: Hello) -> bool:
        """Whether leased parts may run where this agent can neither find nor kill them."""
        if member.is_lost or member.knows_its_parts(hello, self._identity):
            return False
        before = member.hardware["boot"], member.hardware.get("view")
        is_elsewhere = (hello.hardware.boot, hello.hardware.view) != before
        return is_elsewhere and not member.leased.issubset(hello.running)

    def _make_way_for(self, hello: Hello) -> None:
        assert self._port, "a hello came through no port"
        member = self.roll.by_name.get(hello.name)
        if waiting := self._registrar.arrival_of(hello.name):
            link, identity, address = waiting[0], waiting[1].identity, waiting[1].address
        elif member and member.link:
            link, identity, address = member.link, member.row.identity or "", member.row.address
        else:
            return
        if identity != hello.identity and self._port.is_connected(link):
            where = address or "the daemon's machine"
            raise NodeError(f"an agent at {where} is already {hello.name}; choose another --name")
        # Only a copy of its state directory can still be listening there.
        link.send("refused", f"another agent has joined as {hello.name} with this one's identity")
        self._port.end(link)
        if member and member.link:
            self._end_session(member, "it is joining again")

    def _welcome(self, member: RemoteNode, link: Link, hello: Hello) -> None:
        member.link, member.relay = link, Relay(link)
        member.heard_at, member.is_lost = self._clock.now, False
        self._sessions[link] = member
        self._mark_down(member, "it is ending the tasks of jobs that it lost")
        link.send("welcome", self._identity, self._options.node_timeout, self._options.node_grace)
        self._dispatcher.brief(member, list(map(PartKey._make, hello.running)))

    def _on_ready(self, member: RemoteNode) -> None:
        member.is_ready, member.has_strays, member.leased_until = True, False, 0.0
        self._review(member)
        self._has_changed.set()

    def _on_health(self, member: RemoteNode, why: str | None) -> None:
        if why != member.trouble:
            member.trouble = why
            self._tell_fitness(member)

    def _review(self, member: RemoteNode) -> None:
        if not self._options.is_divided:
            self.neighbours.enrol(member)
            self._settle(member.hardware["boot"])
        self._tell_fitness(member)

    async def _review_once_refitted(self, member: RemoteNode) -> None:
        with contextlib.suppress(StoreError):
            await self._registrar.until_refitted()
        if member.is_ready:
            self._review(member)

    def _settle(self, machine: str) -> None:
        for member, why in self.neighbours.settle(machine).items():
            if why != member.dispute:
                member.dispute = why
                self._tell_fitness(member)

    def _tell_fitness(self, member: RemoteNode) -> None:
        if member.is_ready:
            self._herald.set_fitness([member.rank], member.dispute or member.trouble)

    def _relay(self, member: RemoteNode, number: int) -> None:
        assert member.relay, f"{member.name} has a session but no relay"
        if member.relay.is_full:
            member.send("close", number)
            return
        try:
            ours, theirs = socket.socketpair()
        except OSError:  # out of files
            member.send("close", number)
            return
        self.let_in(theirs)
        member.relay.carry(number, ours)

    def _on_closed(self, link: Link, why: str) -> None:
        if member := self._sessions.get(link):
            self._to_log.setdefault(why, []).append(member.name)
            self._end_session(member, why)

    def _end_session(self, member: RemoteNode, why: str) -> None:
        if member.link and self._port:
            self._port.end(member.link)
            del self._sessions[member.link]
        member.end_session()
        self._mark_down(member, why)

    def _mark_down(self, member: RemoteNode, why: str) -> None:
        self._daemon.post(NodeWentDown(member.rank, why, time.time()))

    def _dismiss(self, member: RemoteNode, why: str) -> None:
        member.send("dismissed", why)
        self._end_session(member, why)

    def _see_off(self, member: RemoteNode, why: str) -> asyncio.Event:
        self._dismiss(member, why)
        self._herald.note_strangers(member.name, ())
        self._registrar.lose(member, f"its node {member.name} is gone: {why}")
        return self._registrar.remove(member)

    def _tick(self) -> None:
        self._count_the_silent()
        self._record_lease()
        for machine in list(self.neighbours.crowded):
            self._settle(machine)
        while self._to_log:  # One line, though a whole rack may have gone.
            why, names = self._to_log.popitem()
            fields = {"event": "agent_lost", "node": hostlist.encode(names)}
            log.warning("%s went down: %s", fields["node"], why, extra=fields)

    def _record_lease(self) -> None:
        """A daemon with a shorter grace must still wait for the leases that this one gives."""
        have_lapsed = self._clock.now > self._longest_lease
        if self._patience > self._longest_lease or (
            have_lapsed and self._patience < self._longest_lease
        ):
            with contextlib.suppress(StoreError):  # The next tick tries again.
                with self._daemon.writer.transaction():
                    self._daemon.writer.set_setting(_LEASE, self._patience)
                self._longest_lease = self._patience

    def _count_the_silent(self) -> None:
        timeout = self._options.node_timeout
        for member in self.roll.by_rank.values():
            if not (self._port or self._registrar.is_leaving(member)):  # It cannot be heard.
                continue
            silence = self._clock.now - member.heard_at
            if silence < timeout or member.is_lost or self._registrar.arrival_of(member.name):
                continue
            if member.link:
                self._on_closed(member.link, f"it has been silent for {duration.describe(timeout)}")
            if silence >= self._patience and self._clock.now >= member.leased_until:
                length = duration.describe(self._patience)
                self._registrar.lose(member, f"lost its node {member.name}, silent for {length}")
                if member.hardware["is_transient"]:
                    self._registrar.remove(member)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._on_chore_done)

    def _on_chore_done(self, chore: asyncio.Task[None]) -> None:
        self._chores.discard(chore)
        error = None if chore.cancelled() else chore.exception()
        if error and not self._daemon.crashed.done():
            self._daemon.crashed.set_exception(error)
