"""Which nodes have an agent, at which ranks: in memory and in the store."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.listing import describe, inventory_from
from skerry.scheduler.fleet.hub.remote_node import NodeError, RemoteNode, digest
from skerry.scheduler.fleet.protocol import Hardware, Hello
from skerry.scheduler.graph import assembly
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.inventory import Core, Inventory
from skerry.scheduler.store import nodes as stored
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.nodes import StoredNode

LOOPBACK = "127.0.0.1"
_MOST_CORES_BY_GPUS = 1 << 17  # the matcher has a bucket for each pair of counts


def replace_nodes(database: Database, nodes: Iterable[tuple[str, Inventory]]) -> None:
    """Before a daemon starts: it will know just these, in this order, as down until they join."""
    about = Hardware(inventory={}, rehearsal=False, is_transient=False, boot="", enforcement={})
    rows = [
        StoredNode(name, position, dict(about, inventory=describe(inventory)), None, "", "")
        for position, (name, inventory) in enumerate(nodes)
    ]
    stored.save(database, rows, only=True)


class NodeRegistry:
    def __init__(self, database: Database, own: Cluster) -> None:
        """`own` are the daemon's own nodes, whose ranks come first."""
        self.by_rank: dict[int, RemoteNode] = {}
        self.by_name: dict[str, RemoteNode] = {}
        self.own_address = LOOPBACK  # by which agents reach the daemon's machine
        self.rehearsed: set[int] = set()
        self._database, self._own = database, own
        self._inventories: dict[str, Inventory] = {}  # by digest; alike nodes share one
        self._cores: dict[tuple[Core, ...], tuple[Core, ...]] = {}  # even if their GPUs differ
        for row in stored.load(database):
            if own.rank_of(row.name) is not None:
                raise SkerryError(
                    f"an agent has joined as {row.name}, which is now the name of the daemon's own "
                    f"node; start the daemon as it was, and run `skerry remove {row.name}`"
                )
            self.enrol(row)

    def node(self, member: RemoteNode) -> Node:
        inventory = self._inventories.get(member.digest) or self._inventory(member.hardware)
        properties = frozenset(member.hardware["properties"])
        return Node(member.name, member.rank, inventory, properties)

    def digest_for(self, member: RemoteNode, inventory: Inventory) -> str:
        """Empty if the node's hardware has changed since a grant was made from that."""
        known = self._inventories[member.digest]
        return member.digest if known is inventory or known == inventory else ""

    def check(self, name: str, hardware: Mapping[str, Any]) -> None:
        """Raises SkerryError if no such node can join."""
        assembly.name(name)
        if self._own.rank_of(name) is not None:
            raise NodeError(f"{name} is the daemon's own node; choose another --name")
        if name not in self.by_name and len(self.by_name) >= assembly.MAX_NODES:
            raise NodeError(f"the daemon has {assembly.MAX_NODES:,} nodes, which is its limit")
        assembly.properties(hardware["properties"])
        inventory = self._inventory(hardware)
        devices = max((gpu.id for gpu in inventory.gpus), default=0) + 1
        is_huge = len(inventory.cores) * devices > _MOST_CORES_BY_GPUS
        if is_huge or sum(inventory.numa_memory) > assembly.MAX_BYTES:
            raise NodeError("it claims more cores, GPUs or memory than any machine has")

    def rows_for(self, hellos: Sequence[Hello]) -> list[StoredNode]:
        """A new node takes the lowest free rank, so that nodes that come and go use up none."""
        first = len(self._own.nodes)
        free = (rank for rank in count(first) if rank not in self.by_rank)
        return [
            StoredNode(
                hello.name,
                (known.rank if (known := self.by_name.get(hello.name)) else next(free)) - first,
                hello.hardware.model_dump(),
                hello.identity,
                _beyond_loopback(hello.address),
                _beyond_loopback(hello.hub_address),
            )
            for hello in hellos
        ]

    def record(self, rows: Iterable[StoredNode]) -> list[Node]:
        """Stores them, and returns the nodes that the cluster must be given anew."""
        rows = [row for row in rows if row != self.row_of(row.name)]
        stored.save(self._database, rows)
        changed = []
        for row in rows:
            before = self.node(known) if (known := self.by_name.get(row.name)) else None
            if (node := self.node(self.enrol(row))) != before:
                changed.append(node)
        return changed

    def row_of(self, name: str) -> StoredNode | None:
        return member.row if (member := self.by_name.get(name)) else None

    def enrol(self, row: StoredNode) -> RemoteNode:
        rank = len(self._own.nodes) + row.position
        member = self.by_name.get(row.name) or RemoteNode(row, rank)
        member.row, member.digest = row, digest(row.hardware["inventory"])
        self.by_name[row.name] = self.by_rank[rank] = member
        (self.rehearsed.add if row.hardware["rehearsal"] else self.rehearsed.discard)(rank)
        self.own_address = row.hub_address or self.own_address
        return member

    def strike(self, members: Sequence[RemoteNode]) -> list[Node]:
        """Forgets them, and returns what is to stand in their places."""
        stored.remove(self._database, [member.name for member in members])
        for member in members:
            del self.by_name[member.name], self.by_rank[member.rank]
            self.rehearsed.discard(member.rank)
        in_use = {member.digest for member in self.by_rank.values()}
        self._inventories = {key: each for key, each in self._inventories.items() if key in in_use}
        return [Node.vacancy(member.rank) for member in members]

    def _inventory(self, hardware: Mapping[str, Any]) -> Inventory:
        key = digest(hardware["inventory"])
        if key not in self._inventories:
            inventory = inventory_from(hardware["inventory"])
            cores = self._cores.setdefault(inventory.cores, inventory.cores)
            self._inventories[key] = replace(inventory, cores=cores)
        return self._inventories[key]


def _beyond_loopback(address: str) -> str:
    """Empty for the daemon's own machine, which other nodes know by another address."""
    return "" if ipaddress.ip_address(address).is_loopback else address
