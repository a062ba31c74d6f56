"""Finding the jobs that pass a filter, newest first, in steps that each take a short time.

Each filter has an index. A step asks all of them for their next candidates, takes those of the one
that gets furthest back with so many, and checks the other filters on their rows.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skerry.jobspec import idset
from skerry.scheduler.model.job import HOLD_URGENCY, JobState, Result
from skerry.scheduler.store.database import LARGEST_ID
from skerry.scheduler.store.rows import (
    FIRST,
    IN_SPANS,
    LAST,
    STATE_OR_RESULT,
    URGENCY,
    WITH_SHARED,
    Span,
    as_spans,
)

_MOST_CANDIDATES = 2000  # of one step; a few milliseconds


class _States(NamedTuple):
    """What a name in the filter of states means."""

    keys: Sequence[str]  # of STATE_OR_RESULT
    condition: str = "1"

    def __str__(self) -> str:
        listed = ", ".join(f"'{key}'" for key in self.keys)
        return f"+{STATE_OR_RESULT} IN ({listed}) AND {self.condition}"


_PENDING, _RUNNING = (JobState.DEPEND, JobState.SCHED), (JobState.RUN, JobState.CLEANUP)
STATE_FILTERS = {
    "active": _States(_PENDING + _RUNNING),
    "pending": _States(_PENDING),
    "running": _States(_RUNNING),
    "held": _States(_PENDING, f"{URGENCY} = {HOLD_URGENCY}"),
    "unconfirmed": _States(_PENDING + _RUNNING, "unconfirmed IS NOT NULL"),
    **{state.lower(): _States([state]) for state in _PENDING + _RUNNING},
    JobState.INACTIVE.lower(): _States(list(Result)),
    **{result.lower(): _States([result]) for result in Result},
}


class JobQuery(NamedTuple):
    """Which jobs to list. A job must pass every filter that is set."""

    limit: int
    states: Sequence[str] = ()  # keys of STATE_FILTERS; a job passes if it is in any
    ids: Sequence[int] = ()
    name: str | None = None
    tag: str | None = None
    user: str | None = None
    before: int | None = None  # only older jobs than this one
    queue: str | None = None
    parent: int | None = None  # the owner of their instance, or 0 for the top; None for any
    tree: bool = False  # the instances below that one too


class _Filter(NamedTuple):
    """A filter on what jobs share. The plus keeps SQLite off the index when it checks a row."""

    condition: str
    candidates: str  # SQL for spans that begin at job `:top` or before, newest first


def _on_column(table: str, column: str, more: str = "") -> _Filter:
    source = f"SELECT id, last FROM {table} WHERE {column} = :{column} {more} AND id <= :top"
    return _Filter(f"+{table}.{column} = :{column}", f"{source} ORDER BY id DESC")


def _on_table(table: str, column: str) -> _Filter:
    rows = f"FROM {table} WHERE {column} = :{column} AND {table}.submission"
    last = "SELECT last FROM submissions WHERE id = submission"
    source = f"SELECT submission, ({last}) {rows} <= :top ORDER BY submission DESC"
    return _Filter(f"EXISTS (SELECT 1 {rows} = submissions.id)", source)


_FILTERS = {
    "name": _on_column("templates", "name"),
    "queue": _on_column("templates", "queue"),
    "user": _on_column("submissions", "user"),
    "parent": _on_column("submissions", "parent", "AND parent != 0"),
    "tag": _on_table("tags", "tag"),
    "owner": _on_table("nesting", "owner"),
}


class _Window(NamedTuple):
    """All of a filter's candidates from some job back to `floor`."""

    floor: int
    spans: list[Span]


def matches(
    db: sqlite3.Connection, query: JobQuery, columns: str, joins: str
) -> Iterator[list[sqlite3.Row]]:
    """Yield the rows that each step finds, newest first. The store may change between steps.

    A row has the first and the last job that it stands for, and then `columns`.
    """
    nesting = {"owner" if query.tree else "parent": query.parent or None}
    given = {"name": query.name, "queue": query.queue, "user": query.user, "tag": query.tag}
    values = {name: value for name, value in (given | nesting).items() if value is not None}
    states = [STATE_FILTERS[name] for name in query.states]
    conditions = [_FILTERS[name].condition for name in values]
    conditions.append(" OR ".join(map(str, states)) or "1")
    if query.parent == 0 and not query.tree:
        conditions.append("+submissions.parent = 0")
    sql = (
        f"SELECT {FIRST}, {LAST}, {columns} FROM {IN_SPANS} {WITH_SHARED} {joins}"
        f" WHERE ({') AND ('.join(conditions)})"
    )
    keys = {str(key) for each in states for key in each.keys}
    top = LARGEST_ID if query.before is None else min(query.before - 1, LARGEST_ID)
    size = min(query.limit, _MOST_CANDIDATES)
    while top >= 0:
        if query.ids:
            windows = [_Window(0, idset.runs(sorted({id for id in query.ids if id <= top})))]
        else:
            asked = values | {"top": top}
            windows = [_of_shared(db, _FILTERS[name], asked, top, size) for name in values]
            windows += [_of_states(db, keys, top, size)] if keys else []
        floor, spans = min(
            windows or [_of_all(db, top, size)], key=lambda w: (w.floor, len(w.spans))
        )
        rows = db.execute(sql, values | {"spans": as_spans(spans)}).fetchall()
        yield sorted(rows, key=lambda row: -row[0])
        top, size = floor - 1, min(4 * size, _MOST_CANDIDATES)


def _of_all(db: sqlite3.Connection, top: int, size: int) -> _Window:
    sql = "SELECT id FROM jobs WHERE id <= ? ORDER BY id DESC LIMIT 1 OFFSET ?"
    (floor,) = db.execute(sql, (top, size - 1)).fetchone() or (0,)
    return _Window(floor, [(floor, top)])


def _of_states(db: sqlite3.Connection, keys: set[str], top: int, size: int) -> _Window:
    found: list[Span] = []
    floor = 0
    for key in keys:
        rows = db.execute(
            f"SELECT id, min(id + more, :top) FROM jobs WHERE {STATE_OR_RESULT} = :key"
            " AND id BETWEEN :floor AND :top ORDER BY id DESC LIMIT :size",
            {"key": key, "floor": floor, "top": top, "size": size},
        )
        rows.row_factory = None
        found = sorted(found + rows.fetchall(), reverse=True)[:size]
        floor = found[-1][0] if len(found) == size else 0
    return _Window(floor, _joined(found))


def _of_shared(
    db: sqlite3.Connection, filter: _Filter, values: dict[str, str | int], top: int, size: int
) -> _Window:
    spans = []
    rows = db.execute(filter.candidates, values)
    for first, last in rows:
        end = min(last, top)
        spans.append((start := max(first, end + 1 - size), end))
        size -= end + 1 - start
        if not size:
            rows.close()
            return _Window(start, _joined(spans))
    return _Window(0, _joined(spans))


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Join those of the spans, which come newest first, that touch."""
    joined: list[Span] = []
    for first, last in spans:
        if joined and joined[-1][0] == last + 1:
            joined[-1] = first, joined[-1][1]
        else:
            joined.append((first, last))
    return joined
