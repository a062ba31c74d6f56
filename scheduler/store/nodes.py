"""The nodes that have joined through an agent."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson

from skerry.scheduler.store.database import Database


class StoredNode(NamedTuple):
    """A row of `nodes`."""

    name: str
    position: int  # its rank, less the number of the daemon's own nodes
    hardware: dict[str, Any]  # as its agent described it
    identity: str | None  # of its agent; None until one has joined
    address: str  # empty on the daemon's machine
    hub_address: str  # by which it reached the daemon, likewise


def load(database: Database) -> list[StoredNode]:
    rows = database.execute("SELECT name, position, inventory, address FROM nodes ORDER BY 2")
    return [
        StoredNode(name, position, about["hardware"], about["identity"], address, about["hub"])
        for name, position, blob, address in rows
        for about in [orjson.loads(blob)]
    ]


def save(database: Database, nodes: Iterable[StoredNode], *, only: bool = False) -> None:
    """Add or replace the nodes. With `only`, forget all others."""
    rows = [
        (name, position, orjson.dumps({"hardware": hardware, "identity": who, "hub": hub}), address)
        for name, position, hardware, who, address, hub in nodes
    ]

    def write() -> None:
        if only:
            database.execute("DELETE FROM nodes")
        database.executemany("REPLACE INTO nodes VALUES (?, ?, ?, ?)", rows)

    if rows or only:
        database.transact(write)


def remove(database: Database, names: Iterable[str]) -> None:
    sql, rows = "DELETE FROM nodes WHERE name = ?", [(name,) for name in names]
    database.transact(lambda: database.executemany(sql, rows))
