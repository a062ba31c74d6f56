"""The event logs of all jobs as one sequence, read from any point.

It merges two tables that only grow at their ends: `jobs`, whose rows stand for each log's first
lines, and `events`. So a point in it is a point in each, and a submission needs no extra write.

Retention leaves holes. A job's rows of `events` come after its submission and it has at least one,
so whatever was deleted ahead of a cursor shows as a hole in the numbering of those rows.
"""

import re
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Set
from contextlib import closing
from typing import NamedTuple

import orjson

from skerry.jobspec.errors import FormatError, quote
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import ForeignCursorError
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.store.codec import STATUS_COLUMNS, JobStatus
from skerry.scheduler.store.database import LARGEST_ID
from skerry.scheduler.store.reader import Reader

_CURSOR = re.compile(r"([0-9a-f]{1,8})" + 4 * r"-([0-9a-f]{1,16})")
_LEAST_ROWS = 100  # of a page that is not the last, however long its queries took to begin

_SUBMISSIONS = "SELECT * FROM jobs WHERE id >= ? {} ORDER BY id"
_STEPS = f"""
    SELECT {STATUS_COLUMNS}, seq, lines, name, tags, parent, reason
    FROM events {{}} CROSS JOIN jobs ON id = job WHERE seq >= ? {{}} ORDER BY seq
"""


class Cursor(NamedTuple):
    """The last row read of each table and, if it was read only in part, how many of its lines."""

    store: int
    job: int = 0
    job_lines: int = 0
    seq: int = 0
    seq_lines: int = 0

    def __bytes__(self) -> bytes:
        return b"%x-%x-%x-%x-%x" % self


class LoggedJob(NamedTuple):
    """The job that a line belongs to."""

    id: int
    user: str
    parent: int
    name: str
    tags: list[str]


class Wanted(NamedTuple):
    """Which lines to read."""

    accepts: Callable[[LoggedJob], bool]
    names: Set[str]  # of events; empty for all
    jobs: Set[int]  # if known, all that it accepts


class Line(NamedTuple):
    """One entry of one job's event log."""

    job: LoggedJob
    entry: LogEntry
    cursor: Cursor  # just after this line
    ending: tuple[JobStatus, Reason | None] | None = None  # with the last line of a log


class Page(NamedTuple):
    """How far a reading got."""

    cursor: Cursor  # after all that was looked at, wanted or not
    has_gap: bool
    is_last: bool  # for now


Sink = Callable[[Line], None]


class Feed:
    """Reads the sequence. `start` is the cursor before all of it."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._db = reader, reader.db
        self.start = Cursor(zlib.crc32(repr(reader.setting("epoch")).encode()))

    def now(self) -> Cursor:
        return Cursor(self.start.store, job=self._reader.last_job_id(), seq=self._reader.last_seq())

    def cursor(self, text: str) -> Cursor:
        match = _CURSOR.fullmatch(text)
        cursor = match and Cursor(*(int(part, 16) for part in match.groups()))
        if not cursor or max(cursor) >= LARGEST_ID:
            raise FormatError(f'{quote(text)} is not "now", "start" or the id of an event')
        if cursor.store != self.start.store or cursor.seq > self._reader.last_seq():
            raise ForeignCursorError(
                f"event {text} did not happen here: the daemon has another state directory, or "
                'one from a backup; begin again from "now" or "start"'
            )
        return cursor

    def read(self, cursor: Cursor, wanted: Wanted, time_slice: TimeSlice, sink: Sink) -> Page:
        """Pass on lines until the time is up. If `wanted` has jobs, a gap may be a false alarm."""
        first_job, first_seq = cursor.job + (not cursor.job_lines), _next_seq(cursor)
        now = self.now()
        of_jobs, of_steps = _SUBMISSIONS.format(""), _STEPS.format("", "")
        if wanted.jobs and now.seq - first_seq > _LEAST_ROWS + len(wanted.jobs):
            among = f"IN ({','.join(str(min(job, LARGEST_ID)) for job in wanted.jobs)})"
            of_jobs = _SUBMISSIONS.format(f"AND id {among}")
            of_steps = _STEPS.format("INDEXED BY events_by_job", f"AND job {among}")
        has_gap = False
        with (
            closing(self._db.execute(of_jobs, (first_job,))) as submissions,
            closing(self._db.execute(of_steps, (first_seq,))) as steps,
        ):
            for count, (row, is_step) in enumerate(_in_order(submissions, steps)):
                if count >= _LEAST_ROWS and time_slice.is_over:
                    return Page(cursor, has_gap, is_last=False)
                if is_step:
                    has_gap |= row["seq"] > _next_seq(cursor)
                    cursor = _read_step(cursor, row, wanted, sink)
                else:
                    cursor = _read_submission(cursor, row, wanted, sink)
        has_gap |= now.seq >= _next_seq(cursor)
        return Page(now._replace(job=max(now.job, cursor.job)), has_gap, is_last=True)


def _read_submission(before: Cursor, row: sqlite3.Row, wanted: Wanted, sink: Sink) -> Cursor:
    store, job, read, seq, seq_lines = before
    if wanted.accepts(logged := _job_of(row)):
        entries = Reader.first_entries(row)
        for entry, lines in _unread(entries, read if row["id"] == job else 0, wanted.names):
            sink(Line(logged, entry, Cursor(store, row["id"], lines, seq, seq_lines)))
    return Cursor(store, row["id"], 0, seq, seq_lines)


def _read_step(before: Cursor, row: sqlite3.Row, wanted: Wanted, sink: Sink) -> Cursor:
    store, job, job_lines, seq, read = before
    if wanted.accepts(logged := _job_of(row)):
        entries = orjson.loads(b"[%b]" % row["lines"][:-1].replace(b"\n", b","))
        for entry, lines in _unread(entries, read if row["seq"] == seq else 0, wanted.names):
            ending = _ending_of(row) if entry["name"] == "clean" else None
            sink(Line(logged, entry, Cursor(store, job, job_lines, row["seq"], lines), ending))
    return Cursor(store, job, job_lines, row["seq"], 0)


def _job_of(row: sqlite3.Row) -> LoggedJob:
    tags = orjson.loads(row["tags"]) if row["tags"] else []
    return LoggedJob(row["id"], row["user"], row["parent"] or 0, row["name"], tags)


def _ending_of(row: sqlite3.Row) -> tuple[JobStatus, Reason | None]:
    status = JobStatus(*row[: len(JobStatus.__struct_fields__)])
    return status, orjson.loads(row["reason"] or "null")


def _next_seq(cursor: Cursor) -> int:
    return cursor.seq + (not cursor.seq_lines)


def _unread(entries: list[LogEntry], read: int, names: Set[str]) -> list[tuple[LogEntry, int]]:
    """Return the wanted entries, each with how many lines are then read, or 0 if that is all."""
    return [
        (entry, number % len(entries))
        for number, entry in enumerate(entries[read:], read + 1)
        if not names or entry["name"] in names
    ]


def _in_order(
    submissions: Iterator[sqlite3.Row], steps: Iterator[sqlite3.Row]
) -> Iterator[tuple[sqlite3.Row, bool]]:
    """Merge the rows by time. Whatever the clocks said, a job is submitted before its steps."""
    submission = next(submissions, None)
    for step in steps:
        at = submission and orjson.loads(step["lines"].partition(b"\n")[0])["timestamp"]
        while submission and (submission["id"] <= step["id"] or submission["t_submit"] <= at):
            yield submission, False
            submission = next(submissions, None)
        yield step, True
    while submission:
        yield submission, False
        submission = next(submissions, None)
