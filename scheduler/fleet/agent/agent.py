"""An agent: it does to its node what the hub says, and sends the hub the node's news."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import assert_never

from msgspec import Raw

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import host, sysfs
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.agent.session import Connect, Route, Sessions
from skerry.scheduler.fleet.agent.state import StateFile
from skerry.scheduler.fleet.agent.worker import Worker
from skerry.scheduler.fleet.link import LARGEST_FRAME, Link, Message, encode
from skerry.scheduler.fleet.protocol import AnyRequest, Hardware, HubWork, Introduction
from skerry.scheduler.fleet.relay import TaskSocket
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import GpuUsage, Host, NodeLaunch, NodeStatus
from skerry.scheduler.node.options import AgentOptions
from skerry.scheduler.node.runtime import NodeRuntime
from skerry.scheduler.node.shepherd.protocol import NODE_LOST

log = logging.getLogger(__name__)

_ENDING_SECONDS = 6.0  # a little over the usual grace
_KILLING_SECONDS = 2.0
_PARTING_SECONDS = 1.0
_LARGEST_ANSWER = LARGEST_FRAME - (1 << 20)  # Other messages may share its frame.


class Agent:
    """The node's `NodeListener`, and the handler of its sessions with the hub."""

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
        self._worker = Worker(runtime, clock, lambda: self._start(self._get_ready()))
        self._hosts: dict[str, Host] = {}  # by digest, with each inventory that the hub may know
        self._introduced: Hardware | None = None
        self._status = NodeStatus()  # as last logged
        self._is_drained = False
        self._link: Link | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, connect: Connect) -> str:
        """Serves until the agent is dismissed, and returns why.

        If it is cancelled it leaves jobs running, unless the node is to leave.
        """
        async with AsyncExitStack() as stack:
            stack.callback(self._task_socket.close)
            stack.push_async_callback(self._runtime.close)
            self._runtime.report_to(self)
            await self._worker.open()
            self._worker.give_up(self._state.given_up, f"its node {self._name} was leaving")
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
            for key in list(self._worker.parts):
                self._worker.forget(key)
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
            running=[*self._worker.running(), *self._runtime.runner.strangers],
        )

    def on_welcome(self, link: Link, welcome: protocol.Welcome) -> None:
        if (self._state.served, self._state.timeouts) != (welcome.daemon, welcome.timeouts):
            self._state.served, self._state.timeouts = welcome.daemon, welcome.timeouts
            self._file.save()
        self._link = link
        self._worker.begin_session(link)
        self._task_socket.begin_session(link)
        if (hardware := self._hardware()) != self._introduced:
            link.send(protocol.Rescanned(hardware))
        self.on_status(self._runtime.status)
        log.info("joined the daemon", extra={"event": "joined", "node": self._name})
        self._on_join()

    def on_session_end(self) -> None:
        self._link = None
        self._worker.end_session()
        self._task_socket.end_session()
        for task in self._tasks:
            task.cancel()

    def on_lease(self, until: float) -> None:
        self._runtime.runner.renew_lease(until)

    def on_message(self, message: HubWork, payload: bytes) -> None:
        match message:
            case protocol.Start(part, launch):
                self._worker.launch(part, self._unpack(launch, payload))
            case protocol.Forget(part):
                self._worker.forget(part)
            case protocol.Credit(size):
                self._worker.spools.credit(size)
            case protocol.Pong():
                self._is_drained = message.is_drained
                self._file.keep()
            case protocol.Order():
                message.apply(self._runtime)
            case protocol.Adopt(part, launch, offsets, gpus):
                self._worker.adopt(part, self._unpack(launch, payload), offsets, gpus)
            case protocol.Adopted(strangers):
                self._worker.adopted(strangers)
            case protocol.Ask():
                self._start(self._answer(message.number, message.request))
            case protocol.Data() | protocol.Taken() | protocol.Close():
                assert self._task_socket.relay, "a message came without a session"
                self._task_socket.relay.receive(message, payload)
            case _:
                assert_never(message)

    def _unpack(self, packed: Raw, document: bytes) -> NodeLaunch | SkerryError | None:
        try:
            launch = protocol.unpack_launch(packed, document, self._hosts)
        except SkerryError as error:
            return error
        return launch and launch._replace(url=self._task_socket.url)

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

    async def _get_ready(self) -> None:
        await self._runtime.watch()
        self._send(protocol.Ready())

    def _start(self, work: Coroutine[None, None, None]) -> None:
        """Starts a task that ends with the session."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # From the node

    def on_status(self, status: NodeStatus) -> None:
        before, self._status = self._status, status
        if status.trouble and status.trouble != before.trouble:
            log.warning(
                "this node takes no jobs: %s", status.trouble, extra={"event": "node_unfit"}
            )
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

    def _send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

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

    async def _end_parts(self, note: str) -> None:
        worker, running = self._worker, self._worker.running()
        earlier = [key for key in self._state.given_up if key in worker.parts]
        self._state.given_up = list({*earlier, *running})
        self._file.save()
        worker.give_up(running, note)
        await worker.until(lambda: not worker.running(), _ENDING_SECONDS)
        for key in worker.running():  # A longer grace would overlap its next attempt.
            self._runtime.runner.kill(key, NODE_LOST, note)
        await worker.until(lambda: not worker.running(), _KILLING_SECONDS)

    async def _leave(self, serving: asyncio.Task[str]) -> None:
        """Ends the node's jobs first, so that their output is complete and a retry is safe."""
        note = f"its node {self._name} is gone: it has left"
        if link := self._link:
            link.send(protocol.Leaving())
            await self._end_parts(note)
            await self._worker.until(lambda: not self._worker.parts, _PARTING_SECONDS)
            link.send(protocol.Leave())
            await asyncio.wait([serving], timeout=_PARTING_SECONDS)
        await self._end_parts(note)  # also any that was on its way
