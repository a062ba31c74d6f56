"""What attempts were granted, stored once for all that got the same part of some node.

A grant has the names that the hardware had, so an ended job's placement outlasts any change to it.
Only the jobs of one era, which were submitted in the same quarter of an hour or so, share grants.
So these can go with the last of those jobs, and a start need not count their uses.
"""

import sqlite3
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import orjson

from skerry.scheduler.model.views.jobs import PlacementView
from skerry.scheduler.queue.size import Size
from skerry.scheduler.store.rows import Span

_ERA_BITS = 44  # The rest of a job's id counts stretches of 2**20 milliseconds.
_MOST_REMEMBERED = 4096


class StoredGrant(NamedTuple):
    """A row of `grants`, without its id."""

    nslots: int
    cores: int
    gpus: float
    placement: bytes
    record: bytes


# A grant, and the name and rank of its node. If it has several, it names them itself: ("", "").
Placed = tuple[StoredGrant, str, int | str]
Place = tuple[int | str, str, int | str]  # the same, with the id of the grant
NO_PLACE: Place = "", "", ""
Attempt = tuple[int, int]  # a job, and the number of its attempt


def encode(
    nslots: int, record: dict[str, Any], placement: Sequence[PlacementView], size: Size
) -> Placed:
    node, rank = "", None
    if len(placement) == 1 and [names for names, _ in record["nodes"]] == [[placement[0]["node"]]]:
        node, rank = placement[0]["node"], placement[0]["rank"]
        placement = [placement[0] | {"node": "", "rank": 0}]
        record = record | {"nodes": [[[], record["nodes"][0][1]]]}
    documents = msgspec.json.encode(_folded(placement)), msgspec.json.encode(record)
    return (
        StoredGrant(nslots, size.cores, size.gpus, *documents),
        node,
        "" if rank is None else rank,
    )


def _folded(placement: Sequence[PlacementView]) -> list[object]:
    """Return the entries, with only the node of each that is otherwise like the one before it."""
    folded: list[object] = [*placement[:1]]
    for before, entry in pairwise(placement):
        where = {"node": entry["node"], "rank": entry["rank"]}
        folded.append(where if {**before, **where} == entry else entry)
    return folded


def decode_placement(stored: bytes | None, node: str | None, rank: int) -> list[PlacementView]:
    if stored is None:
        return []
    placement: list[PlacementView] = orjson.loads(stored)
    for position in range(1, len(placement)):
        if "cores" not in placement[position]:
            placement[position] = placement[position - 1] | placement[position]
    if node is not None:
        placement[0]["node"], placement[0]["rank"] = node, rank
    return placement


def decode_record(stored: bytes, node: str | None) -> dict[str, Any]:
    record: dict[str, Any] = orjson.loads(stored)
    if node is not None:
        record["nodes"][0][0].append(node)
    return record


def era_of(job: int) -> Span:
    """Return the ids of the jobs that may share grants with this one. Those have such ids too."""
    first = job >> _ERA_BITS << _ERA_BITS
    return first, first + (1 << _ERA_BITS) - 1


class GrantTable:
    """Gives grants their ids, and adds those that it does not know to be stored."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._ids: dict[tuple[int, StoredGrant], int] = {}  # by era
        self._last: dict[int, int] = {}  # the last id that each era was given

    def intern(self, placed: dict[Attempt, Placed]) -> dict[Attempt, Place]:
        if len(self._ids) + len(self._last) > _MOST_REMEMBERED:
            self._ids, self._last = {}, {}
        for era in {job >> _ERA_BITS for job, _ in placed}:
            self._check(era)
        ids, last, new, interned = self._ids, self._last, [], dict[Attempt, Place]()
        for attempt, (grant, node, rank) in placed.items():
            era = attempt[0] >> _ERA_BITS
            if (id := ids.get((era, grant))) is None:
                id = last[era] = last[era] + 1
                new.append((id, *grant))
                if node:  # The others are deleted with their job.
                    ids[era, grant] = id
            interned[attempt] = id, node, rank
        if new:
            self._db.executemany("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?)", new)
        return interned

    def _check(self, era: int) -> None:
        """Forget an era's grants if a failed commit, or retention, has taken the last away."""
        sql = "SELECT coalesce(max(id), ?) FROM grants WHERE id BETWEEN ? AND ?"
        first, last = era_of(era << _ERA_BITS)
        (stored,) = self._db.execute(sql, (first - 1, first, last)).fetchone()
        if self._last.get(era, stored) != stored:
            self._ids = {key: id for key, id in self._ids.items() if key[0] != era}
        self._last[era] = stored
