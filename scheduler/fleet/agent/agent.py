"""An agent: it does to its node what the hub says, and sends the hub the node's news.

It keeps the reports of each part, and repeats them in each session until the hub has stored them.
Its state directory says who it is, whom it serves, and which parts it has given up.
"""

import asyncio
import fcntl
import logging
import os
import secrets
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import host, sysfs
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.agent.session import Connect, Route, Sessions
from skerry.scheduler.fleet.link import LARGEST_FRAME, Link, Message, encode
from skerry.scheduler.fleet.protocol import AnyRequest, Hardware, HubWork, Introduction, Timeouts
from skerry.scheduler.fleet.relay import TaskSocket
from skerry.scheduler.fleet.spool import SpoolSender, Stream
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model import events
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartNoted, Report
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import GpuUsage, Host, NodeLaunch, NodeStatus
from skerry.scheduler.node.options import AgentOptions
from skerry.scheduler.node.runtime import NodeListener, NodeRuntime
from skerry.scheduler.node.shepherd.protocol import FROZEN, NODE_LOST, NODE_UNFIT

log = logging.getLogger(__name__)

_ENDING_SECONDS = 6.0  # a little over the usual grace
_KILLING_SECONDS = 2.0
_PARTING_SECONDS = 1.0
_LARGEST_ANSWER = LARGEST_FRAME - (1 << 20)  # Other messages may share its frame.


def default_state_path(name: str) -> Path:
    return state_dir.default_path().with_name("skerry-agents") / f"node-{name}"


@contextmanager
def locked_state(state: Path) -> Iterator[None]:
    if (state / state_dir.DATABASE).exists():
        raise SkerryError(f"{state} is a daemon's state directory; choose another --state")
    with (state / "agent.lock").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "stop it, or choose another --name or --state"
            raise SkerryError(f"another agent is using {state}; {advice}") from None
        yield


class AgentState(msgspec.Struct):
    """The file agent.json."""

    identity: str
    served: str | None = None  # the daemon
    timeouts: Timeouts = msgspec.field(default_factory=Timeouts, name="terms")  # of that daemon
    given_up: list[PartKey] = []
    version: int = 1


class StateFile:
    """Holds the `state`. An unreadable file is begun anew, and no part is then started again."""

    def __init__(self, directory: Path) -> None:
        self._path, self._is_saved = directory / "agent.json", True
        try:
            self.state = msgspec.json.decode(self._path.read_bytes(), type=AgentState)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            self.state = AgentState(secrets.token_hex(12))
            self.save()

    def keep(self) -> None:
        """Save the state again if it has been cleaned away, or the disk was full."""
        with suppress(OSError):
            if not (self._is_saved and self._path.exists()):
                self.save()

    def save(self) -> None:
        """Save the state if it can. The shepherd will say what is wrong with the disk."""
        draft, self._is_saved = self._path.with_suffix(".new"), False
        with suppress(OSError):
            draft.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(self.state))
            draft.replace(self._path)
            self._is_saved = True


@dataclass(slots=True)
class _Part:
    reports: dict[object, Report] = field(default_factory=dict)  # the latest of each kind
    is_wanted: bool = False  # by the daemon, in this session
    is_successor: bool = False  # of which nothing has been reported
    given_up: PartFailed | None = None  # to be reported if that successor turns out to have begun

    @property
    def has_ended(self) -> bool:
        return PartEnded in self.reports or events.PartReturned in self.reports


class Agent(NodeListener):
    """Runs a node's parts, as the `SessionHandler` of its sessions with the hub."""

    def __init__(
        self,
        options: AgentOptions,
        node: Node,
        runtime: NodeRuntime,
        task_socket: TaskSocket,
        clock: Clock,
        on_join: Callable[[], None] = lambda: None,
    ) -> None:
        self._name, self._leaves = node.name, options.leave
        self._properties = sorted({*node.properties, *options.properties})
        self._runtime, self._task_socket = runtime, task_socket
        self._clock, self._on_join = clock, on_join
        self._file = StateFile(runtime.state)
        self._state = self._file.state
        self._runner, self._spools = runtime.runner, SpoolSender(runtime.state, self._send_output)
        self._parts: dict[PartKey, _Part] = {}  # until they are forgotten
        self._has_changed = asyncio.Event()  # when a part ends or is forgotten
        self._hosts: dict[str, Host] = {}  # by digest, with each inventory that the hub may know
        self._introduced: Hardware | None = None
        self._status = NodeStatus()  # as last logged
        self._document = b""  # the jobspec of the last start
        self._is_drained = False
        self._link: Link | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, connect: Connect) -> str:
        """Serve until the agent is dismissed, and return why.

        If it is cancelled it leaves jobs running, unless the node is to leave.
        """
        async with AsyncExitStack() as stack:
            stack.callback(self._task_socket.close)
            stack.push_async_callback(self._runtime.close)
            self._runtime.report_to(self)
            await self._runtime.open(self._on_report, waits=True)
            for key in self._runner.inherited():
                self._inherit(key)
            self._give_up(self._state.given_up, f"its node {self._name} was leaving")
            sessions = Sessions(connect, self, self._state.timeouts, self._clock)
            serving = asyncio.create_task(sessions.run())
            stack.push_async_callback(lambda: asyncio.gather(serving, return_exceptions=True))
            stack.callback(serving.cancel)
            try:
                why = await asyncio.shield(serving)
            except asyncio.CancelledError:
                if self._leaves:
                    await self._leave(serving)
                raise
            await self._end_parts(f"its node {self._name} is gone: {why}")
            for key in list(self._parts):
                self._forget(key)
            self._state.served = None
            self._file.save()
            return why

    # From the hub

    def introduce(self, route: Route) -> Introduction:
        self._introduced = self._hardware()
        return Introduction(
            name=self._name,
            identity=self._state.identity,
            served=self._state.served,
            is_root=not os.geteuid(),
            address=route.own,
            hub_address=route.hub,
            hardware=self._introduced,
            running=[*self._running(), *self._runner.strangers],
        )

    def on_welcome(self, link: Link, welcome: protocol.Welcome) -> None:
        if (self._state.served, self._state.timeouts) != (welcome.daemon, welcome.timeouts):
            self._state.served, self._state.timeouts = welcome.daemon, welcome.timeouts
            self._file.save()
        self._link = link
        self._task_socket.begin_session(link)
        if (hardware := self._hardware()) != self._introduced:
            link.send(protocol.Rescanned(hardware))
        self.on_status(self._runtime.status)
        log.info("joined the daemon", extra={"event": "joined", "node": self._name})
        self._on_join()

    def on_session_end(self) -> None:
        self._link = None
        self._spools.reset()
        self._task_socket.end_session()
        for part in self._parts.values():
            part.is_wanted = False
        for task in self._tasks:
            task.cancel()

    def on_lease(self, until: float) -> None:
        self._runner.renew_lease(until)

    def on_message(self, message: HubWork, payload: bytes) -> None:
        match message:
            case protocol.Start(key, packed, after):
                self._want(key, (0, 0, 0)).is_successor = after is not None
                self._document = payload or self._document
                launch = self._unpack(key, packed, self._document)
                if launch and after:
                    self._runner.hand_over(launch, after)
                elif launch:
                    self._runtime.launch(launch)
            case protocol.Forget(key):
                self._forget(key)
            case protocol.Credit(size):
                self._spools.credit(size)
            case protocol.Pong():
                self._is_drained = message.is_drained
                self._file.keep()
            case protocol.Order():
                message.apply(self._runtime)
            case protocol.Adopt():
                self._adopt(message, payload)
            case protocol.Adopted(strangers):
                self._on_adopted(strangers)
            case protocol.Ask():
                self._start(self._answer(message.number, message.request))
            case _:
                self._relay(message, payload)

    def _relay(self, message: protocol.PutThrough | protocol.Relayed, payload: bytes) -> None:
        relay = self._task_socket.relay
        assert relay, "a message came without a session"
        if isinstance(message, protocol.PutThrough):
            relay.open(message.number, partial(self._runner.put_through, message.call))
        else:
            relay.receive(message, payload)

    async def _answer(self, number: int, request: AnyRequest) -> None:
        try:
            if isinstance(request, protocol.Errand):
                request.user.local_uid()
            elif isinstance(request, protocol.CheckUp):  # The next pong may be seconds away.
                self._is_drained = False
            answer = encode(await request.run(self._runtime))
            if len(answer) > _LARGEST_ANSWER:  # The hub would hang up, and ask again for ever.
                raise SkerryError("its answer is too large to send")
            self._send(protocol.Answer(number, answer))
        except SkerryError as error:
            self._send(protocol.Answer(number, encode(None), str(error)))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        """Start a task that ends with the session."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Parts

    def _running(self) -> list[PartKey]:
        return [key for key, part in self._parts.items() if not part.has_ended]

    def _inherit(self, key: PartKey) -> None:
        self._parts.setdefault(key, _Part())
        self._runner.adopt(key, None, None)

    def _want(self, key: PartKey, offsets: Sequence[int]) -> _Part:
        part = self._parts.setdefault(key, _Part())
        part.is_wanted = True
        self._spools.follow(key, offsets)
        return part

    def _unpack(self, key: PartKey, packed: msgspec.Raw, document: bytes) -> NodeLaunch | None:
        """Return the part's launch, if there is one. Fails a part that must not run here."""
        try:
            launch = protocol.unpack_launch(packed, document, self._hosts)
        except SkerryError as error:
            now, is_stale = self._clock.wall(), isinstance(error, protocol.StaleGrantError)
            self._on_report(PartFailed(key, now, NODE_UNFIT if is_stale else "exec", str(error)))
            self._on_report(PartEnded(key, now, None))
            return None
        return launch and replace(launch, url=self._task_socket.url)

    def _adopt(self, message: protocol.Adopt, document: bytes) -> None:
        """Repeat the part's reports. One that never began here is started, if it has a launch."""
        key = message.part
        is_known, part = key in self._parts, self._want(key, message.offsets)
        for report in list(part.reports.values()):
            self._send_report(report)
        launch = None if is_known else self._unpack(key, message.launch, document)
        if not part.has_ended:
            self._runtime.watch_part(key, message.gpus)
            if not is_known and message.is_successor:
                part.is_successor = True
                self._runner.reclaim(key)
            elif not is_known:
                self._runner.adopt(key, launch, None)

    def _on_adopted(self, strangers: Collection[PartKey]) -> None:
        """Kill every part that is neither wanted nor one of those strangers."""
        for key in self._runner.strangers - set(strangers):
            self._inherit(key)
        spared = set(self._running()).intersection(strangers)
        for key in spared:
            del self._parts[key]
        self._runtime.spare(spared)
        self._runner.adopted()
        self._spools.discard_all_but(self._parts)
        stale = {key: part for key, part in self._parts.items() if not part.is_wanted}
        for key in stale:
            self._runner.stop(key)
        self._start(self._get_ready(stale))

    async def _get_ready(self, stale: dict[PartKey, _Part]) -> None:
        for key, part in stale.items():
            while not part.has_ended:
                await self._next_change()
            self._forget(key)
        await self._runtime.watch()
        self._send(protocol.Ready())

    def _forget(self, key: PartKey) -> None:
        self._parts.pop(key, None)
        self._runtime.forget(key)
        self._spools.discard(key)
        self._has_changed.set()

    async def _next_change(self) -> None:
        self._has_changed.clear()
        await self._has_changed.wait()

    # From the node

    def _on_report(self, report: Report) -> None:
        part = self._parts.get(report.part)
        if not part or (isinstance(report, PartFailed) and PartFailed in part.reports):
            return
        failure, part.given_up, part.is_successor = part.given_up, None, False
        if failure and not isinstance(report, events.PartReturned):
            self._on_report(failure)
        part.reports[report if isinstance(report, PartNoted) else type(report)] = report
        if isinstance(report, PartNoted) and report.note == FROZEN:
            job = jobid.encode(report.part.job)
            log.warning("%s: %s", job, report.note, extra={"event": "cut_off", "job": job})
        if isinstance(report, PartEnded):
            part.reports.pop(events.PartAtBarrier, None)
            self._has_changed.set()
        self._send_report(report)
        if isinstance(report, events.PartReturned):  # If the hub asks again, so is the shepherd.
            self._forget(report.part)

    def _send_report(self, report: Report) -> None:
        def send() -> None:
            self._send(protocol.Reported.of(report, self._clock.wall()))

        if not self._parts[report.part].is_wanted:
            return
        if isinstance(report, PartEnded):
            self._spools.finish(report.part, send)
        else:
            send()

    def _send_output(self, key: PartKey, stream: Stream, offset: int, data: bytes) -> None:
        self._send(protocol.Output(key, stream, offset), data)

    def on_status(self, status: NodeStatus) -> None:
        before, self._status = self._status, status
        if status.trouble and status.trouble != before.trouble:
            fields = {"event": "node_unfit"}
            log.warning("this node takes no jobs: %s", status.trouble, extra=fields)
        for uuid in status.gpu_faults.keys() - before.gpu_faults.keys():
            fields = {"event": "gpu_drained", "gpu": uuid}
            log.warning("draining GPU %s: %s", uuid, status.gpu_faults[uuid], extra=fields)
        self._send(protocol.Status(status))

    def on_gpu_usage(self, part: PartKey, usage: GpuUsage) -> None:
        self._send(protocol.GpusUsed(part, *usage))

    async def on_inventory(self, inventory: Inventory) -> None:
        self._send(protocol.Rescanned(self._hardware()))

    def is_drained(self) -> bool:
        return self._is_drained

    def _send(self, message: Message, payload: bytes = b"") -> None:
        if self._link:
            self._link.send(message, payload)

    def _hardware(self) -> Hardware:
        inventory = self._runtime.inventory
        hardware = Hardware(
            inventory=describe(inventory),
            rehearsal=self._runtime.role.is_rehearsal,
            is_transient=self._leaves,
            boot=self._clock.boot_id(),
            enforcement=self._runtime.enforcement(),
            properties=self._properties,
            view=" ".join(str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net")),
            memory_pools=sysfs.memory_pools(host.Host()),
        )
        self._hosts.setdefault(hardware.digest, Host(self._name, inventory))
        return hardware

    # Leaving

    def _give_up(self, keys: Collection[PartKey], note: str) -> None:
        """Stop those parts, which fail however their tasks take the signal."""
        for key in keys:
            if part := self._parts.get(key):
                failure = PartFailed(key, self._clock.wall(), NODE_LOST, note)
                if part.is_successor:
                    part.given_up = failure
                elif PartFailed not in part.reports:
                    part.reports = {PartFailed: failure} | part.reports
                    self._send_report(failure)
                self._runner.stop(key)

    async def _until_none(self, parts: Callable[[], Collection[PartKey]], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while parts():
                    await self._next_change()

    async def _end_parts(self, note: str) -> None:
        running = self._running()
        self._state.given_up = list({*running, *self._parts.keys() & self._state.given_up})
        self._file.save()
        self._give_up(running, note)
        await self._until_none(self._running, _ENDING_SECONDS)
        for key in self._running():  # A longer grace would overlap its next attempt.
            self._runner.kill(key, NODE_LOST, note)
        await self._until_none(self._running, _KILLING_SECONDS)

    async def _leave(self, serving: asyncio.Task[str]) -> None:
        """End the node's jobs first, so that their output is complete and a retry is safe."""
        note = f"its node {self._name} is gone: it has left"
        if link := self._link:
            link.send(protocol.Leaving())
            await self._end_parts(note)
            await self._until_none(self._parts.keys, _PARTING_SECONDS)
            link.send(protocol.Leave())
            await asyncio.wait([serving], timeout=_PARTING_SECONDS)
        await self._end_parts(note)  # also any that was on its way
