"""The stored lines of event logs. A step is the lines that one commit adds to one job's log.

Steps are numbered without gaps. Those of one commit share a row of `events`, and the table `steps`
finds a job's own. An erased step stays in its row, empty and of job 0, until all the others go.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import orjson
from msgspec import Struct

from skerry.scheduler.model.eventlog import LogEntry, as_lines
from skerry.scheduler.store.rows import as_json

# To read or erase one step is to handle its whole row.
_STEPS_A_ROW = 100
_SEPARATOR = b"\x1e"  # JSON cannot hold it.


class Step(Struct, frozen=True, gc=False):
    """A step, with its number."""

    seq: int
    job: int
    lines: bytes


class _Row(NamedTuple):
    """A decoded row of `events`."""

    seqs: range
    jobs: list[int]
    lines: list[bytes]


def last_seq(db: sqlite3.Connection) -> int:
    """Return the number of the last step, also if that has been erased."""
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'events'").fetchone()
    return row[0] if row else 0


def append(db: sqlite3.Connection, logged: Mapping[int, Sequence[LogEntry]]) -> None:
    """Add a step for each of these jobs, with its entries."""
    before, jobs, lines = last_seq(db), list(logged), list(map(as_lines, logged.values()))
    for start in range(0, len(jobs), _STEPS_A_ROW):
        end = min(start + _STEPS_A_ROW, len(jobs))
        listed = as_json(jobs[start:end])
        row = before + end, listed, _SEPARATOR.join(lines[start:end])
        db.execute("INSERT INTO events VALUES (?, ?, ?)", row)
        sql = "INSERT INTO steps SELECT value, ? + key FROM json_each(?)"
        db.execute(sql, (before + start + 1, listed))


def after(db: sqlite3.Connection, seq: int, enough: int) -> list[Step]:
    """Return the next steps, up to the end of the row in which there are `enough`."""
    found: list[Step] = []
    with closing(db.execute("SELECT * FROM events WHERE seq > ? ORDER BY seq", (seq,))) as rows:
        for row in rows:
            each = map(Step, *_decode(*row))
            found += [step for step in each if step.job and step.seq > seq]
            if len(found) >= enough:
                break
    return found


def jobs_after(db: sqlite3.Connection, seq: int) -> set[int]:
    """Return the jobs that have had a step since `seq`, which was the last of its commit."""
    rows = db.execute("SELECT jobs FROM events WHERE seq > ?", (seq,))
    return {job for (jobs,) in rows for job in _listed(jobs)}


def of_jobs(db: sqlite3.Connection, jobs: Collection[int], seq: int, most: int) -> list[Step]:
    """Return the next steps of these jobs after `seq`."""
    rows = db.execute(
        "SELECT seq FROM json_each(?) CROSS JOIN steps ON job = value AND seq > ?"
        " ORDER BY seq LIMIT ?",
        (as_json(list(jobs)), seq, most),
    )
    return [
        Step(row.seqs[index], row.jobs[index], row.lines[index])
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
    """Give each of these steps the lines that `change` makes of its own. None at all erase it."""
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


def erase(db: sqlite3.Connection, steps: Sequence[tuple[int, int]]) -> None:
    """Erase steps, each given as its job and its number."""
    rewrite(db, [seq for _, seq in steps], lambda _: b"")
    db.executemany("DELETE FROM steps WHERE job = ? AND seq = ?", steps)


def _rows_with(db: sqlite3.Connection, seqs: Sequence[int]) -> Iterator[tuple[_Row, list[int]]]:
    """Yield the rows that hold these steps, which are in order, each with where they are in it."""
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
