"""Changes of membership: agents join, nodes are lost, and nodes leave.

They are made one batch at a time, since a new cluster costs as much for one node as for a thousand,
and each is on disk before any agent hears of it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from skerry.scheduler.daemon.hardware import ClusterUpdater
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.fleet.hub.remote_node import RemoteNode
from skerry.scheduler.fleet.protocol import Hardware, Hello, Link
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import Event, NodeCameUp, NodeLost, NodeUndrained, NodeWentDown

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Membership:
    def __init__(
        self,
        roll: NodeRegistry,
        herald: ClusterUpdater,
        identity: str,
        welcome: Callable[[RemoteNode, Link, Hello], None],
    ) -> None:
        self._roll, self._herald = roll, herald
        self._identity = identity  # the daemon's
        self._welcome = welcome
        self._arrivals: dict[str, tuple[Link, Hello]] = {}  # by name
        self._losses: dict[RemoteNode, str] = {}  # and the note for its jobs
        self._refits: dict[RemoteNode, Hardware] = {}
        self._leaving: dict[RemoteNode, asyncio.Event] = {}
        self._has_work = asyncio.Event()
        herald.daemon.on_commit.append(self._on_commit)

    def arrive(self, link: Link, hello: Hello) -> None:
        self._arrivals[hello.name] = link, hello
        self._has_work.set()

    def arrival_of(self, name: str) -> tuple[Link, Hello] | None:
        return self._arrivals.get(name)

    def lose(self, member: RemoteNode, note: str) -> None:
        """It must have no session."""
        member.is_lost = True
        member.has_strays |= bool(member.parts)
        self._losses.setdefault(member, note)
        self._has_work.set()

    def remove(self, member: RemoteNode) -> asyncio.Event:
        """The event is set when it is gone: once no job has a grant there."""
        self._has_work.set()
        return self._leaving.setdefault(member, asyncio.Event())

    def is_leaving(self, member: RemoteNode) -> bool:
        return member in self._leaving

    def refit(self, member: RemoteNode, hardware: Hardware) -> None:
        """Raises SkerryError if no node can have such hardware."""
        self._roll.check(member.name, hardware.model_dump())
        self._refits[member] = hardware
        self._has_work.set()

    async def until_refitted(self) -> None:
        async with self._herald.changing:
            await self._refit()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            began = time.monotonic()
            try:
                async with self._herald.changing:
                    await self._refit()
                    await self._admit()
                    await self._vacate()
            except StoreError as error:
                log.error("no node joins or leaves: %s", error)
                self._has_work.set()
                await asyncio.sleep(_RETRY_SECONDS)
            # So the larger the cluster, the larger the batches.
            await asyncio.sleep(min(time.monotonic() - began, _RETRY_SECONDS))

    def _on_commit(self) -> None:
        if self._leaving and any(map(self._is_unused, self._leaving)):
            self._has_work.set()

    def _is_unused(self, member: RemoteNode) -> bool:
        return not member.parts and not self._herald.resources.holders(member.rank)

    async def _refit(self) -> None:
        refits = {member: hardware for member, hardware in self._refits.items() if member.link}
        self._roll.record(m.row._replace(hardware=each.model_dump()) for m, each in refits.items())
        self._refits.clear()
        if refits:  # Even if nothing is new, since this takes back cores that were withdrawn.
            await self._change([self._roll.node(member) for member in refits], [])

    async def _admit(self) -> None:
        batch = dict(self._arrivals)
        for name, (_, hello) in batch.items():
            member = self._roll.by_name.get(name)
            if member and not member.knows_its_parts(hello, self._identity):
                # Only the journal that a part was sent to can say that it has not started.
                for part in member.parts.values():
                    part.may_start = False
        await self._give_up_jobs()
        hellos = [hello for link, hello in batch.values() if link.is_open]
        changed = self._roll.record(self._roll.rows_for(hellos))
        if changed:
            await self._change(changed, [NodeWentDown(n.rank, "it is joining") for n in changed])
        for name, (link, hello) in batch.items():
            member = self._roll.by_name.get(name)
            if self._arrivals[name][0] is link and member not in self._losses:
                del self._arrivals[name]
                if member and link.is_open:
                    self._leaving.pop(member, None)
                    self._welcome(member, link, hello)

    async def _give_up_jobs(self) -> None:
        now, losses, holders = time.time(), dict(self._losses), self._herald.resources.holders
        # After a failed commit the core has let go already, but the parts are still there.
        in_use = [member for member in losses if member.parts or holders(member.rank)]
        await self._herald.apply([NodeLost(each.rank, now, losses[each]) for each in in_use])
        for member in losses:
            del self._losses[member]

    async def _vacate(self) -> None:
        leavers = [m for m in self._leaving if self._is_unused(m) and m not in self._losses]
        if not leavers:
            return
        # Whichever node takes its rank starts with a clean slate.
        await self._herald.apply([NodeUndrained(member.rank) for member in leavers])
        vacancies = self._roll.strike(leavers)
        gone = [self._leaving.pop(member) for member in leavers]
        try:
            await self._change(vacancies, [NodeCameUp(member.rank) for member in leavers])
        finally:
            for event in gone:
                event.set()

    async def _change(self, nodes: Sequence[Node], events: Sequence[Event]) -> None:
        await self._herald.apply([self._herald.change_of(nodes), *events])
