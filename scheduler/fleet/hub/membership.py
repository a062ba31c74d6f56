"""Changes of membership: agents join, and nodes change their hardware, are lost, and leave.

They are made one batch at a time, since a new cluster costs as much for one node as for a thousand,
and each is on disk before any agent hears of it.
"""

import asyncio
import logging
from collections.abc import Callable

from skerry.scheduler.fleet.hub.nodes import RemoteNode
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.fleet.hub.updater import ClusterUpdater
from skerry.scheduler.fleet.link import Link
from skerry.scheduler.fleet.protocol import Hardware, Introduction
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import NodeCameUp, NodeLost, NodeUndrained, NodeWentDown
from skerry.scheduler.model.parts import NodeStatus

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Membership:
    """Queues the changes, and makes them in `run`. `welcome` gets each agent that has joined."""

    def __init__(
        self,
        registry: NodeRegistry,
        updater: ClusterUpdater,
        identity: str,
        welcome: Callable[[RemoteNode, Link, Introduction], None],
    ) -> None:
        self.arrivals: dict[str, tuple[Link, Introduction]] = {}  # by name, until their welcome
        self.leaving: dict[RemoteNode, asyncio.Event] = {}
        self._registry, self._updater = registry, updater
        self._identity = identity  # the daemon's
        self._welcome = welcome
        self._losses: dict[RemoteNode, str] = {}  # and the note for its jobs
        self._rescans: dict[RemoteNode, Hardware] = {}
        self._has_work = asyncio.Event()

    def arrive(self, link: Link, agent: Introduction) -> None:
        self.arrivals[agent.name] = link, agent
        self._has_work.set()

    def lose(self, node: RemoteNode, note: str) -> None:
        """Gives up the jobs of a node that has no session."""
        node.is_lost = True
        node.has_strays |= bool(node.parts)
        self._losses.setdefault(node, note)
        self._has_work.set()

    def remove(self, node: RemoteNode) -> asyncio.Event:
        """Removes the node once no job has a grant there, and then sets the event."""
        self._has_work.set()
        return self.leaving.setdefault(node, asyncio.Event())

    def change_hardware(self, node: RemoteNode, hardware: Hardware) -> None:
        """Queues the change. Raises SkerryError if no node can have such hardware."""
        self._registry.check(node.name, hardware)
        self._rescans[node] = hardware
        self._has_work.set()

    async def sync_hardware(self) -> None:
        """Returns once the cluster has all hardware that agents have told of."""
        async with self._updater.changing:
            await self._apply_rescans()

    async def run(self) -> None:
        self._updater.sink.on_commit.append(self._on_commit)
        now = self._updater.clock.monotonic
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            began = now()
            try:
                async with self._updater.changing:
                    await self._apply_rescans()
                    await self._admit()
                    await self._vacate()
            except StoreError as error:
                log.error("no node joins or leaves: %s", error)
                self._has_work.set()
                await asyncio.sleep(_RETRY_SECONDS)
            # So the larger the cluster, the larger the batches.
            await asyncio.sleep(min(now() - began, _RETRY_SECONDS))

    def _on_commit(self) -> None:
        if self.leaving and any(map(self._is_unused, self.leaving)):
            self._has_work.set()

    def _is_unused(self, node: RemoteNode) -> bool:
        return not node.parts and not self._updater.resources.holders(node.rank)

    async def _apply_rescans(self) -> None:
        nodes = self._registry.update_hardware(e for e in self._rescans.items() if e[0].session)
        self._rescans.clear()
        if nodes:  # Even if nothing is new, since this takes back cores that were withdrawn.
            await self._updater.replace_nodes(nodes)

    async def _admit(self) -> None:
        batch, known = dict(self.arrivals), self._registry.by_name
        for name, (_, agent) in batch.items():
            if name in known and not known[name].has_journal(agent, self._identity):
                # Only the journal that a part was sent to can say that it has not started.
                for part in known[name].parts.values():
                    part.launch = None
        await self._give_up_jobs()
        if changed := self._registry.register([a for link, a in batch.values() if link.is_open]):
            downs = (NodeWentDown(node.rank, "it is joining") for node in changed)
            await self._updater.replace_nodes(changed, *downs)
        for name, (link, agent) in batch.items():
            node = known.get(name)
            if self.arrivals[name][0] is link and node not in self._losses:
                del self.arrivals[name]
                if node and link.is_open:
                    self.leaving.pop(node, None)
                    self._welcome(node, link, agent)

    async def _give_up_jobs(self) -> None:
        now, losses = self._updater.clock.wall(), dict(self._losses)
        # After a failed commit the core has let go already, but the parts are still there.
        in_use = [node for node in losses if not self._is_unused(node)]
        await self._updater.apply([NodeLost(node.rank, now, losses[node]) for node in in_use])
        for node in losses:
            del self._losses[node]

    async def _vacate(self) -> None:
        nodes = [
            node for node in self.leaving if self._is_unused(node) and node not in self._losses
        ]
        if not nodes:
            return
        # Whichever node takes its rank starts with a clean slate.
        for node in nodes:
            self._updater.on_status(node, NodeStatus())
        await self._updater.apply([NodeUndrained(node.rank) for node in nodes])
        vacancies = self._registry.deregister(nodes)
        gone = [self.leaving.pop(node) for node in nodes]
        try:
            await self._updater.replace_nodes(vacancies, *(NodeCameUp(n.rank) for n in nodes))
        finally:
            for event in gone:
                event.set()
