"""Which nodes have an agent, at which ranks, and how nodes join, are lost and leave.

Changes are made one batch at a time, since a new cluster costs as much for one node as for a
thousand, and each is on disk before any agent hears of it.
"""

import asyncio
import ipaddress
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count

import msgspec
import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import describe, inventory_from
from skerry.scheduler.fleet.hub.nodes import RemoteNode
from skerry.scheduler.fleet.hub.updater import ClusterUpdater
from skerry.scheduler.fleet.link import Link
from skerry.scheduler.fleet.protocol import Hardware, Introduction
from skerry.scheduler.graph import assembly
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.errors import NodeError, StoreError
from skerry.scheduler.model.events import NodeCameUp, NodeLost, NodeUndrained, NodeWentDown
from skerry.scheduler.model.inventory import Core, Inventory
from skerry.scheduler.model.parts import NodeStatus
from skerry.scheduler.store import nodes as stored
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.nodes import StoredNode

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MOST_CORES_BY_GPUS = 1 << 17  # the matcher has a bucket for each pair of counts
_OnJoin = Callable[[RemoteNode, Link, Introduction], None]


def preregister(database: Database, nodes: Iterable[tuple[str, Inventory]]) -> None:
    """Make the next daemon know just these nodes, in this order, as down until they join."""
    rows = [
        StoredNode(name, position, msgspec.to_builtins(hardware), None, "", "")
        for position, (name, inventory) in enumerate(nodes)
        for hardware in [Hardware(describe(inventory), False, False, "", {})]
    ]
    stored.save(database, rows, only=True)


class NodeRegistry:
    """The nodes that have joined and not left. Their ranks follow those of the daemon's `own`."""

    def __init__(self, database: Database, own: Cluster) -> None:
        self.own = own
        self.by_rank: dict[int, RemoteNode] = {}
        self.by_name: dict[str, RemoteNode] = {}
        self.own_address = "127.0.0.1"  # by which agents reach the daemon's machine
        self.rehearsed: set[int] = set()
        self._database = database
        self._rows: dict[str, StoredNode] = {}  # by name
        self._inventories: dict[str, Inventory] = {}  # by digest; alike nodes share one
        self._cores: dict[tuple[Core, ...], tuple[Core, ...]] = {}  # even if their GPUs differ
        for row in stored.load(database):
            if own.rank_of(row.name) is not None:
                raise SkerryError(
                    f"an agent has joined as {row.name}, which is now the name of the daemon's own "
                    f"node; start the daemon as it was, and run `skerry remove {row.name}`"
                )
            self._load(row)

    def cluster(self) -> Cluster:
        """Return the daemon's own nodes and all that have joined."""
        joined = [_vertex(node) for node in self.by_rank.values()]
        return self.own.with_nodes(joined) if joined else self.own

    def check(self, name: str, hardware: Hardware) -> None:
        """Raise SkerryError if no such node can join."""
        assembly.name(name)
        if self.own.rank_of(name) is not None:
            raise NodeError(f"{name} is the daemon's own node; choose another --name")
        if name not in self.by_name and len(self.by_name) >= assembly.MAX_NODES:
            raise NodeError(f"the daemon has {assembly.MAX_NODES:,} nodes, which is its limit")
        assembly.properties(hardware.properties)
        try:
            inventory = self._inventory(hardware)
        except orjson.JSONEncodeError as error:
            raise NodeError(f"its inventory cannot be stored: {error}") from None
        devices = max((gpu.id for gpu in inventory.gpus), default=0) + 1
        is_huge = len(inventory.cores) * devices > _MOST_CORES_BY_GPUS
        if is_huge or sum(inventory.numa_memory) > assembly.MAX_BYTES:
            raise NodeError("it claims more cores, GPUs or memory than any machine has")

    def register(self, agents: Sequence[Introduction]) -> list[Node]:
        """Store the agents' nodes, and return those that the cluster must be given anew.

        A new node takes the lowest free rank, so that nodes that come and go use up none.
        """
        first = len(self.own.nodes)
        free = (rank for rank in count(first) if rank not in self.by_rank)
        before = {a.name: _vertex(node) for a in agents if (node := self.by_name.get(a.name))}
        nodes = self._save(
            StoredNode(
                agent.name,
                (before[agent.name].rank if agent.name in before else next(free)) - first,
                msgspec.to_builtins(agent.hardware),
                agent.identity,
                _beyond_loopback(agent.address),
                _beyond_loopback(agent.hub_address),
            )
            for agent in agents
        )
        return [node for node in nodes if node != before.get(node.name)]

    def update_hardware(self, changes: Iterable[tuple[RemoteNode, Hardware]]) -> list[Node]:
        """Store the nodes' hardware, and return them as the cluster is to have them."""
        return self._save(
            self._rows[node.name]._replace(hardware=msgspec.to_builtins(hardware))
            for node, hardware in changes
        )

    def deregister(self, nodes: Sequence[RemoteNode]) -> list[Node]:
        """Forget the nodes, and return what is to stand in their places."""
        stored.remove(self._database, [node.name for node in nodes])
        for node in nodes:
            del self.by_name[node.name], self.by_rank[node.rank], self._rows[node.name]
            self.rehearsed.discard(node.rank)
        self._inventories = {each.hardware.digest: each.inventory for each in self.by_rank.values()}
        return [Node.vacancy(node.rank) for node in nodes]

    def _save(self, rows: Iterable[StoredNode]) -> list[Node]:
        rows = list(rows)
        changed = [row for row in rows if row != self._rows.get(row.name)]
        stored.save(self._database, changed)
        for row in changed:
            self._load(row)
        return [_vertex(self.by_name[row.name]) for row in rows]

    def _load(self, row: StoredNode) -> None:
        rank, hardware = len(self.own.nodes) + row.position, msgspec.convert(row.hardware, Hardware)
        inventory = self._inventory(hardware)
        node = self.by_name.get(row.name) or RemoteNode(row.name, rank, hardware, inventory)
        node.hardware, node.inventory = hardware, inventory
        node.identity, node.address = row.identity, row.address
        self.by_name[row.name] = self.by_rank[rank] = node
        self._rows[row.name] = row
        (self.rehearsed.add if hardware.rehearsal else self.rehearsed.discard)(rank)
        self.own_address = row.hub_address or self.own_address

    def _inventory(self, hardware: Hardware) -> Inventory:
        if (digest := hardware.digest) not in self._inventories:
            inventory = inventory_from(hardware.inventory)
            cores = self._cores.setdefault(inventory.cores, inventory.cores)
            self._inventories[digest] = replace(inventory, cores=cores)
        return self._inventories[digest]


def _vertex(node: RemoteNode) -> Node:
    return Node(node.name, node.rank, node.inventory, frozenset(node.hardware.properties))


def _beyond_loopback(address: str) -> str:
    """Return "" for the daemon's own machine, which other nodes know by another address."""
    return "" if ipaddress.ip_address(address).is_loopback else address


class Membership:
    """Queues the changes, and makes them in `run`. `welcome` gets each agent that has joined."""

    def __init__(
        self, registry: NodeRegistry, updater: ClusterUpdater, identity: str, welcome: _OnJoin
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
        """Give up the jobs of a node that has no session."""
        node.is_lost = True
        node.has_strays |= bool(node.parts)
        self._losses.setdefault(node, note)
        self._has_work.set()

    def remove(self, node: RemoteNode) -> asyncio.Event:
        """Remove the node once no job has a grant there, and then set the event."""
        self._has_work.set()
        return self.leaving.setdefault(node, asyncio.Event())

    def change_hardware(self, node: RemoteNode, hardware: Hardware) -> None:
        """Queue the change. Raises SkerryError if no node can have such hardware."""
        self._registry.check(node.name, hardware)
        self._rescans[node] = hardware
        self._has_work.set()

    async def sync_hardware(self) -> None:
        """Return once the cluster has all hardware that agents have told of."""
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
                    part.launch, part.is_successor = None, False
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
        nodes = [node for node in filter(self._is_unused, self.leaving) if node not in self._losses]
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
