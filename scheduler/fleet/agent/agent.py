"""An agent: this machine as a node of a daemon elsewhere."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import keys, launch_codec
from skerry.scheduler.fleet.agent.machine import AgentMachine
from skerry.scheduler.fleet.agent.session import Uplink
from skerry.scheduler.fleet.agent.state import AgentState
from skerry.scheduler.fleet.agent.task_socket import TaskSocket
from skerry.scheduler.fleet.agent.worker import Worker
from skerry.scheduler.fleet.protocol import Link, Message, Terms
from skerry.scheduler.fleet.zmq_loop import Context
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import Halt, Lines, NodeLaunch
from skerry.scheduler.node.shepherd.protocol import NODE_LOST
from skerry.scheduler.options import AgentOptions

log = logging.getLogger(__name__)

_ENDING_SECONDS = 6.0  # a little over the usual grace
_KILLING_SECONDS = 2.0
_PARTING_SECONDS = 1.0


class AgentHome(NamedTuple):
    """Where an agent lives."""

    state: Path
    runtime: Path  # a directory that is private and local
    socket: Path  # on which tasks reach the daemon
    listener: socket.socket


class Agent:
    def __init__(
        self, options: AgentOptions, node: Node, home: AgentHome, on_join: Callable[[], None]
    ) -> None:
        self._options, self._name, self._home = options, node.name, home
        self._on_join = on_join
        self._state = AgentState(home.state)
        self._machine = AgentMachine(options, node, home.state, home.runtime)
        self._runner = self._machine.runner
        hooks = self._machine.part_runs, self._machine.part_ends, self._on_cleared
        self._worker = Worker(self._runner, home.state, *hooks)
        self._link: Link | None = None
        self._chores: set[asyncio.Task[None]] = set()

    async def run(self, secret: str) -> str:
        """Returns why it was dismissed. If cancelled it leaves jobs running, unless it `leave`s."""
        async with AsyncExitStack() as stack:
            context = stack.enter_context(Context())
            self._task_socket = stack.enter_context(
                contextlib.closing(TaskSocket(self._home.listener))
            )
            stack.push_async_callback(self._machine.close)
            self._runner.lineage = keys.lineage(secret, self._name, self._options.join)
            await self._worker.open()
            await self._machine.open()
            self._worker.give_up(self._state.given_up, f"its node {self._name} was leaving")
            uplink = Uplink(self._options.join, secret, self, context, self._state.terms)
            session = asyncio.create_task(uplink.run())
            stack.push_async_callback(_end, session)
            try:
                why = await asyncio.shield(session)
            except asyncio.CancelledError:
                if self._options.leave:
                    await self._leave(session)
                raise
            await self._end_parts(f"its node {self._name} is gone: {why}")
            for key in list(self._worker.parts):
                self._worker.forget(key)
            self._state.served = None
            self._state.save()
            return why

    def hello(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "identity": self._state.identity,
            "served": self._state.served,
            "is_root": not os.geteuid(),
            "hardware": self._machine.introduce(),
            "running": [*self._worker.running(), *self._runner.strangers],
        }

    def on_welcome(self, link: Link, daemon: str, terms: Terms) -> None:
        if (self._state.served, self._state.terms) != (daemon, terms):
            self._state.served, self._state.terms = daemon, terms
            self._state.save()
        self._link = link
        for each in self._worker, self._task_socket, self._machine:
            each.begin_session(link)
        log.info("joined the daemon", extra={"event": "joined", "node": self._name})
        self._on_join()

    def on_session_end(self) -> None:
        self._link = None
        for each in self._worker, self._task_socket, self._machine:
            each.end_session()
        for chore in self._chores:
            chore.cancel()

    def on_lease(self, until: float) -> None:
        self._runner.renew_lease(until)

    def hear(self, message: Message, data: bytes) -> None:
        match message:
            case ["launch", key, order]:
                self._worker.launch(PartKey(*key), self._launch_in(key, order, data))
            case ["forget", key]:
                self._worker.forget(PartKey(*key))
            case ["credit", size]:
                self._worker.credit(size)
            case ["pong", _, is_drained]:
                self._machine.drained = is_drained
                self._state.keep()
            case ["stop", key, how]:
                self._runner.stop(PartKey(*key), Halt(*how))
            case ["warn", key, number]:
                self._runner.warn(PartKey(*key), number)
            case ["pass", key, number, pairs]:
                self._runner.pass_barrier(PartKey(*key), number, pairs)
            case ["adopt", key, offsets, order, may_start]:
                launch = order and self._launch_in(key, order, data)
                self._worker.adopt(PartKey(*key), offsets, launch, may_start=may_start)
            case ["adopted", strangers]:
                self._worker.adopted([PartKey(*key) for key in strangers])
            case ["ask", number, *question]:
                self._start(self._answer(number, question, data))
            case _:
                assert self._task_socket.relay, "a message came without a session"
                self._task_socket.relay.hear(message, data)

    def _launch_in(
        self, key: list[int], order: launch_codec.Order, data: bytes
    ) -> NodeLaunch | SkerryError:
        url, inventories = f"unix:{self._home.socket}", self._machine.inventories
        try:
            return launch_codec.read(order, data, name=self._name, url=url, inventories=inventories)
        except SkerryError as error:
            return error

    def _on_cleared(self) -> None:
        self._start(self._get_ready())

    async def _get_ready(self) -> None:
        await self._machine.watch(self._worker.held)
        assert self._link, "a chore outlived its session"
        self._link.send("ready")

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """It ends with the session."""
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def _answer(self, number: int, question: Message, data: bytes) -> None:
        link = self._link
        answer: object = None
        assert link, "a question came without a session"
        try:
            match question:
                case ["empty", user, paths]:
                    await self._runner.empty_files(0, launch_codec.local_uid(*user), paths)
                case ["append", user, group, umask, files]:
                    lines = Lines(launch_codec.local_uid(*user), user[1], group, umask, files)
                    answer = await self._runner.append(lines)
                case ["inspect", keys]:
                    answer = await self._machine.inspect([job for job, _, _ in keys])
                case ["rescan"]:
                    await self._machine.rescan()
                case ["check-up"]:
                    answer = await self._machine.check_up()
        except SkerryError as error:
            link.send("answer", number, None, str(error))
        else:
            link.send("answer", number, answer, None)

    def _give_up(self, parts: list[PartKey], note: str) -> None:
        earlier = [key for key in self._state.given_up if key in self._worker.parts]
        self._state.given_up = list({*earlier, *parts})
        self._state.save()
        self._worker.give_up(parts, note)

    async def _end_parts(self, note: str) -> None:
        self._give_up(self._worker.running(), note)
        await self._worker.until(lambda: not self._worker.running(), _ENDING_SECONDS)
        for key in self._worker.running():  # A longer grace would overlap its next attempt.
            self._runner.kill(key, NODE_LOST, note)
        await self._worker.until(lambda: not self._worker.running(), _KILLING_SECONDS)

    async def _leave(self, session: asyncio.Task[str]) -> None:
        """Jobs that ran here end first, so that their output is complete and a retry is safe."""
        note = f"its node {self._name} is gone: it has left"
        if link := self._link:
            link.send("leaving")
            await self._end_parts(note)
            await self._worker.until(lambda: not self._worker.parts, _PARTING_SECONDS)
            link.send("leave")
            await asyncio.wait([session], timeout=_PARTING_SECONDS)
        await self._end_parts(note)  # also any that was on its way


async def _end(session: asyncio.Task[str]) -> None:
    session.cancel()
    await asyncio.gather(session, return_exceptions=True)
