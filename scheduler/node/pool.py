"""All the shepherds of a node: finding those that run, and sharing launches among them.

Shepherds of the node's lineage are taken in from wherever its state was before a move or a restore.
Those of an earlier release keep their parts, and get no more.

One shepherd is enough until launches come faster than it can start them: it moves to each task's
core, and waits there behind the task. More are then started, and share the launches by core.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from functools import cached_property
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.allocation import Grant
from skerry.scheduler.model.events import PartKey, Report
from skerry.scheduler.node.client import ShepherdClient
from skerry.scheduler.node.contact import BusyError, OnSilence, Place, connect, reach_shepherd
from skerry.scheduler.node.launch.output import bring_over
from skerry.scheduler.node.shepherd import home, journal, protocol

log = logging.getLogger(__name__)

_MOST_SHEPHERDS = 6  # together they outrun the daemon
_MOST_DIRECTORIES = 4 * _MOST_SHEPHERDS  # Upgrades and moves add to them.
_TWIN_SECONDS = 1.0
_RUSH, _RUSH_SECONDS = 50, 0.5  # so many launches in so short a time call for them all


class ShepherdPool:
    """A client for each shepherd. The first lives at `first`, and the others beside it."""

    def __init__(
        self,
        first: Place,
        size: int | None,
        report: Callable[[Report], None],
        on_trouble: Callable[[], None],
    ) -> None:
        self.clients: list[ShepherdClient] = []
        self.current: list[ShepherdClient] = []  # those that get launches
        self.twins: dict[str, int] = {}  # other daemons of this lineage, by their shepherds' names
        self.renewal: protocol.Renew | None = None  # of the lease, for shepherds that come later
        self._first, self._report, self._on_trouble = first, report, on_trouble
        self._size = size or min(_MOST_SHEPHERDS, len(os.sched_getaffinity(0)))
        self._tasks: set[asyncio.Task[None]] = set()
        self._rush_ends = self._count_began = 0.0
        self._launches = 0

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def open(self, on_silence: OnSilence, *, minds_twins: bool) -> None:
        """Reach a shepherd for each directory that has had one, and all others of the lineage."""
        listening = home.listening()
        used = (n for n in range(_MOST_DIRECTORIES) if _is_in_use(self._place(n), listening))
        for _ in range(max(used, default=0) + 1):
            client = self._add_client()
            client.open(await reach_shepherd(client.place, on_silence))
        await self._take_in_lineage(on_silence, minds_twins)
        self._bring_output_over()
        if all(client.handshake.is_outdated for client in self.clients):
            await self._start_further(self._add_client(), on_silence)
        self.current = [client for client in self.clients if not client.handshake.is_outdated]
        self.current.sort(key=lambda client: not client.handshake.opened.has_instances)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        for client in self.clients:
            await client.close()

    def start_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run the work until it ends or the pool closes."""
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def broadcast(self, request: protocol.NodeRequest) -> None:
        for client in self.clients:
            client.send(request)

    def client_to_adopt(self, part: PartKey) -> ShepherdClient:
        """Return the client that has the part, or else one that cannot rule out having had it."""

        def claim(client: ShepherdClient) -> tuple[bool, ...]:
            handshake = client.handshake
            has_doubt, is_current = handshake.opened.journal_incomplete, not handshake.is_outdated
            return part in client.parts, part in handshake.parts, has_doubt, is_current

        return max(self.clients, key=claim)

    def client_to_launch(self, grant: Grant) -> ShepherdClient:
        """Count a launch, and return the client that is to start it."""
        if self._size > 1 and self._is_rushed():
            client = self.current[(grant.rank + grant.cores.bit_length()) % len(self.current)]
            if client.is_connected:
                return client
        return self.current[0]

    def _place(self, number: int) -> Place:
        name = self._first.directory.name + f"-{number + 1}" * bool(number)
        return self._first._replace(directory=self._first.directory.with_name(name))

    def _add_client(self) -> ShepherdClient:
        place = self._place(len(self.clients))
        client = ShepherdClient(self._loop, place, self._report, self._on_trouble)
        if self.renewal:
            client.send(self.renewal)
        self.clients.append(client)
        self.current.append(client)
        return client

    async def _take_in_lineage(self, on_silence: OnSilence, minds_twins: bool) -> None:
        for address in home.named(home.lineage_prefix(self._first.lineage), home.listening()):
            try:
                if connection := await connect(address, self._place(len(self.clients)), on_silence):
                    self._add_client().open(connection)
            except BusyError as error:
                if minds_twins and error.pid != os.getpid():
                    self.twins[address] = error.pid
        if self.twins:
            self._on_trouble()
            self.start_task(self._outwait_twins())

    async def _outwait_twins(self) -> None:
        while not self.twins.keys().isdisjoint(home.listening()):
            await asyncio.sleep(_TWIN_SECONDS)
        self.twins.clear()
        self._on_trouble()

    def _bring_output_over(self) -> None:
        state = self._first.directory.parent
        for client in self.clients:
            former = client.handshake.opened.former_state
            if former and Path(former) != state and Path(former).is_dir():
                for key in client.handshake.parts:
                    bring_over(key, Path(former), state)

    def _is_rushed(self) -> bool:
        self._launches += 1
        now = time.monotonic()
        if self._launches == _RUSH:
            if now - self._count_began < _RUSH_SECONDS:
                self._rush_ends = now + _RUSH_SECONDS
                if fresh := range(len(self.current), self._size):
                    self.start_task(self._grow([self._add_client() for _ in fresh]))
            self._launches, self._count_began = 0, now
        return now < self._rush_ends

    async def _grow(self, clients: list[ShepherdClient]) -> None:
        try:
            for client in clients:
                client.send(protocol.Adopted())
                await self._start_further(client, lambda _: None)
        except (SkerryError, OSError) as error:
            log.warning("cannot start another shepherd: %s", error)

    async def _start_further(self, client: ShepherdClient, on_silence: OnSilence) -> None:
        journal.lay_out(client.place.directory)
        client.open(await reach_shepherd(client.place, on_silence))


def _is_in_use(place: Place, listening: list[str]) -> bool:
    """Whether a shepherd lives at the place, or has lived there and may have started parts."""
    is_listening = bool(home.named(home.directory_prefix(place.directory), listening))
    return is_listening or journal.was_used(place.directory)
