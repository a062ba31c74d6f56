"""The stored lines of event logs. An append is the lines that one commit adds to one job's log.

They are numbered without gaps. Those of one commit share a row of `events`, and the table `appends`
finds a job's own. One that is erased stays in its row, empty and of job 0, until all the others go.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import orjson
from msgspec import Struct

from skerry.scheduler.model.eventlog import LogEntry, as_lines
from skerry.scheduler.store.rows import as_json

# To read or erase one append is to handle its whole row.
_APPENDS_A_ROW = 100
_SEPARATOR = b"\x1e"  # JSON cannot hold it.


class Append(Struct, frozen=True, gc=False):
    """An append, with its number."""

    seq: int
    job: int
    lines: bytes


class _Row(NamedTuple):
    """A decoded row of `events`."""

    seqs: range
    jobs: list[int]
    lines: list[bytes]


def last_seq(db: sqlite3.Connection) -> int:
    """Return the number of the last append, also if that has been erased."""
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'events'").fetchone()
    return row[0] if row else 0


def add(db: sqlite3.Connection, logged: Mapping[int, Sequence[LogEntry]]) -> None:
    """Add an append for each of these jobs, with its entries."""
    before, jobs, lines = last_seq(db), list(logged), list(map(as_lines, logged.values()))
    for start in range(0, len(jobs), _APPENDS_A_ROW):
        end = min(start + _APPENDS_A_ROW, len(jobs))
        listed = as_json(jobs[start:end])
        row = before + end, listed, _SEPARATOR.join(lines[start:end])
        db.execute("INSERT INTO events VALUES (?, ?, ?)", row)
        sql = "INSERT INTO appends SELECT value, ? + key FROM json_each(?)"
        db.execute(sql, (before + start + 1, listed))


def after(db: sqlite3.Connection, seq: int, enough: int) -> list[Append]:
    """Return the next appends, up to the end of the row in which there are `enough`."""
    found: list[Append] = []
    with closing(db.execute("SELECT * FROM events WHERE seq > ? ORDER BY seq", (seq,))) as rows:
        for row in rows:
            each = map(Append, *_decode(*row))
            found += [append for append in each if append.job and append.seq > seq]
            if len(found) >= enough:
                break
    return found


def jobs_after(db: sqlite3.Connection, seq: int) -> set[int]:
    """Return the jobs that have had an append since `seq`, which was the last of its commit."""
    rows = db.execute("SELECT jobs FROM events WHERE seq > ?", (seq,))
    return {job for (jobs,) in rows for job in _listed(jobs)}


def of_jobs(db: sqlite3.Connection, jobs: Collection[int], seq: int, most: int) -> list[Append]:
    """Return the next appends of these jobs after `seq`."""
    rows = db.execute(
        "SELECT seq FROM json_each(?) CROSS JOIN appends ON job = value AND seq > ?"
        " ORDER BY seq LIMIT ?",
        (as_json(list(jobs)), seq, most),
    )
    return [
        Append(row.seqs[index], row.jobs[index], row.lines[index])
        for row, indexes in _rows_with(db, [found for (found,) in rows])
        for index in indexes
    ]


def latest_lines(db: sqlite3.Connection, seq: int) -> bytes:
    """Return the lines of the last row, if that comes after `seq`."""
    sql = "SELECT lines FROM events WHERE seq > ? ORDER BY seq DESC LIMIT 1"
    return b"".join(lines.replace(_SEPARATOR, b"") for (lines,) in db.execute(sql, (seq,)))


def entries_of(lines: bytes) -> list[LogEntry]:
    entries: list[LogEntry] = orjson.loads(b"[%b]" % lines[:-1].replace(b"\n", b","))
    return entries


def rewrite(db: sqlite3.Connection, seqs: Iterable[int], change: Callable[[bytes], bytes]) -> None:
    """Replace the lines of these appends by what `change` makes of them. No lines erase one."""
    for row, indexes in _rows_with(db, sorted(seqs)):
        for index in indexes:
            row.lines[index] = change(row.lines[index])
            if not row.lines[index]:
                row.jobs[index] = 0
        if any(row.jobs):
            changed = as_json(row.jobs), _SEPARATOR.join(row.lines), row.seqs[-1]
            db.execute("UPDATE events SET jobs = ?, lines = ? WHERE seq = ?", changed)
        else:
            db.execute("DELETE FROM events WHERE seq = ?", (row.seqs[-1],))


def erase(db: sqlite3.Connection, appends: Sequence[tuple[int, int]]) -> None:
    """Erase appends, each given as its job and its number."""
    rewrite(db, [seq for _, seq in appends], lambda _: b"")
    db.executemany("DELETE FROM appends WHERE job = ? AND seq = ?", appends)


def _rows_with(db: sqlite3.Connection, seqs: Sequence[int]) -> Iterator[tuple[_Row, list[int]]]:
    """Yield the rows that hold these sorted appends, each with where they are in it."""
    position = 0
    while position < len(seqs):
        sql = "SELECT * FROM events WHERE seq >= ? ORDER BY seq LIMIT 1"
        row, indexes = _decode(*db.execute(sql, (seqs[position],)).fetchone()), []
        while position < len(seqs) and seqs[position] < row.seqs.stop:
            indexes.append(row.seqs.index(seqs[position]))
            position += 1
        yield row, indexes


def _decode(seq: int, jobs: int | str, lines: bytes) -> _Row:
    listed = _listed(jobs)
    return _Row(range(seq + 1 - len(listed), seq + 1), listed, lines.split(_SEPARATOR))


def _listed(jobs: int | str) -> list[int]:
    return [jobs] if isinstance(jobs, int) else list(orjson.loads(jobs))
