"""How many jobs stand, a slice at a time. These queries read only what says so."""

import sqlite3
from collections.abc import Sequence

import orjson

from skerry.scheduler.store.database import LARGEST_ID

# Few jobs have warnings, and only of those is the summary fetched.
WARNING_COLUMNS = """notes, (
    SELECT summary FROM jobspecs
    WHERE jobspecs.id = jobs.jobspec AND NOT instr(CAST(summary AS TEXT), '"warnings":[]')
) AS warned"""
_COLUMNS = f"jobs.id, state, result, status, user, jobs.parent, {WARNING_COLUMNS}"


def of_ids(db: sqlite3.Connection, ids: Sequence[int]) -> list[sqlite3.Row]:
    """In the order given, without those that are not in the store."""
    return db.execute(
        f"SELECT {_COLUMNS} FROM json_each(?) AS asked CROSS JOIN jobs ON jobs.id = asked.value",
        (orjson.dumps([id for id in ids if id <= LARGEST_ID]).decode(),),
    ).fetchall()


def of_tag(db: sqlite3.Connection, tag: str, after: int, limit: int) -> list[sqlite3.Row]:
    """Oldest first."""
    return db.execute(
        f"SELECT {_COLUMNS} FROM tags CROSS JOIN jobs ON jobs.id = tags.job"
        " WHERE tag = ? AND tags.job > ? ORDER BY tags.job LIMIT ?",
        (tag, after, limit),
    ).fetchall()


def warnings_of(row: sqlite3.Row) -> list[str]:
    """Of a row with WARNING_COLUMNS."""
    at_submission = orjson.loads(row["warned"])["warnings"] if row["warned"] else []
    return [*at_submission, *orjson.loads(row["notes"] or "[]")]


def ended_since(db: sqlite3.Connection, seq: int) -> set[int]:
    """The inactive jobs that have logged anything after that row of `events`."""
    rows = db.execute(
        "SELECT job FROM events CROSS JOIN jobs ON jobs.id = events.job"
        " WHERE seq > ? AND state = 'INACTIVE'",
        (seq,),
    )
    return {job for (job,) in rows}
