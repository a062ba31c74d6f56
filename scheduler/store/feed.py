"""The event logs of all jobs as one sequence, read from any point.

It merges two sequences that only grow at their ends: the jobs, which stand for each log's first
lines, and the appends. So a point in it is a point in each, and a submission needs no extra write.

Retention leaves holes. A job's appends come after its submission and it has at least one, so
whatever was deleted ahead of a cursor shows as a hole in the numbering of the appends.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Set
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import orjson
from msgspec import Struct

from skerry.jobspec import idset
from skerry.jobspec.errors import FormatError, quote
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import ForeignCursorError
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.store import appends
from skerry.scheduler.store.codec import STATUS_COLUMNS, JobStatus
from skerry.scheduler.store.database import LARGEST_ID
from skerry.scheduler.store.reader import SUBMIT_COLUMNS, Reader
from skerry.scheduler.store.rows import FIRST, IN_SPANS, LAST, WITH_SHARED, Span, as_json, as_spans

_CURSOR = re.compile(r"([0-9a-f]{1,8})" + 4 * r"-([0-9a-f]{1,16})")
_AT_ONCE = 100  # jobs or appends
_MOST_FIRST_LINES = 4000  # of one job in one page; it has one for each of its dependencies
_FIRST_NAMES = (
    "submit",
    "validate",
    "dependency-add",
    "depend",
    "priority",
)  # of a log's first lines

_LOGGED = "user, submissions.parent, name, tags"
_SUBMITTED = f"""
    SELECT {FIRST}, {LAST}, {_LOGGED}, {SUBMIT_COLUMNS} FROM {IN_SPANS} {WITH_SHARED}
    LIMIT :most
"""
_APPENDING = f"""
    SELECT jobs.id, {_LOGGED}, reason, {STATUS_COLUMNS}
    FROM json_each(:jobs) AS each CROSS JOIN jobs ON jobs.id = each.value {WITH_SHARED}
"""


class Cursor(NamedTuple):
    """The last job and append that were read and, of one read in part, how many lines."""

    store: int
    job: int = 0
    job_lines: int = 0
    seq: int = 0
    seq_lines: int = 0

    def __bytes__(self) -> bytes:
        return b"%x-%x-%x-%x-%x" % self


class LoggedJob(Struct, frozen=True):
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


class _Submitted(Struct, frozen=True, gc=False):
    job: int
    row: tuple[Any, ...]  # of `_SUBMITTED`


class _Appended(Struct, frozen=True, gc=False):
    append: appends.Append
    row: tuple[Any, ...] | None  # of `_APPENDING`; None if none of its lines has a wanted name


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
        now, has_gap = self.now(), False
        first_job, first_seq = cursor.job + (not cursor.job_lines), _next_seq(cursor)
        spans, among = [(first_job, now.job)], None
        if wanted.jobs and now.seq - first_seq > _AT_ONCE + len(wanted.jobs):
            among = [job for job in wanted.jobs if job <= LARGEST_ID]
        if wanted.jobs:
            spans = idset.runs(sorted(job for job in wanted.jobs if first_job <= job <= now.job))
        appending = self._appended(first_seq - 1, now.seq, among, wanted.names)
        wants_first = not wanted.names or not wanted.names.isdisjoint(_FIRST_NAMES)
        for count, each in enumerate(_in_order(self._submitted(spans), appending)):
            if not count:  # However long the queries took to begin, a page gets somewhere.
                time_slice.renew()
            if isinstance(each, _Appended):
                has_gap |= each.append.seq > _next_seq(cursor)
                cursor = _read_append(cursor, each, wanted, sink)
            elif wants_first:
                cursor = self._read_submission(cursor, each, wanted, sink)
            else:
                cursor = Cursor(cursor.store, each.job, 0, cursor.seq, cursor.seq_lines)
            if time_slice.is_over or (cursor.job_lines and isinstance(each, _Submitted)):
                return Page(cursor, has_gap, is_last=False)
        has_gap |= now.seq >= _next_seq(cursor)
        return Page(now._replace(job=max(now.job, cursor.job)), has_gap, is_last=True)

    def _submitted(self, spans: list[Span]) -> Iterator[_Submitted]:
        while spans := [(first, last) for first, last in spans if first <= last]:
            rows = self._rows(_SUBMITTED, {"spans": as_spans(spans), "most": _AT_ONCE})
            for row in rows:
                for job in range(row[0], row[1] + 1):
                    yield _Submitted(job, row)
            if len(rows) < _AT_ONCE:
                return
            spans = [(max(first, rows[-1][1] + 1), last) for first, last in spans]

    def _appended(
        self, seq: int, last: int, among: list[int] | None, names: Set[str]
    ) -> Iterator[_Appended]:
        # Searching an append's text costs far less than parsing it, or than finding its job.
        has_name = re.compile("|".join(f'"{re.escape(name)}"' for name in names).encode()).search
        while seq < last:
            if among is None:
                found = appends.after(self._db, seq, _AT_ONCE)
            else:
                found = appends.of_jobs(self._db, among, seq, _AT_ONCE)
            if not found:
                return
            jobs = as_json({append.job for append in found if has_name(append.lines)})
            rows = {row[0]: row for row in self._rows(_APPENDING, {"jobs": jobs})}
            for append in found:
                yield _Appended(append, rows.get(append.job))
            seq = found[-1].seq

    def _rows(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        rows = self._db.execute(sql, values)
        rows.row_factory = None
        return rows.fetchall()

    def _read_submission(
        self, before: Cursor, submitted: _Submitted, wanted: Wanted, sink: Sink
    ) -> Cursor:
        (store, last, read, seq, seq_lines), row = before, submitted.row
        if wanted.accepts(job := LoggedJob(submitted.job, row[2], row[3], row[4], _tags(row[5]))):
            read = read if job.id == last else 0
            entries = list(islice(self._reader.first_entries(row[6:], read), _MOST_FIRST_LINES + 1))
            for number, entry in enumerate(entries[:_MOST_FIRST_LINES], 1):
                if not wanted.names or entry["name"] in wanted.names:
                    lines = read + number if number < len(entries) else 0
                    sink(Line(job, entry, Cursor(store, job.id, lines, seq, seq_lines)))
            if len(entries) > _MOST_FIRST_LINES:
                return Cursor(store, job.id, read + _MOST_FIRST_LINES, seq, seq_lines)
        return Cursor(store, job.id, 0, seq, seq_lines)


def _read_append(before: Cursor, appended: _Appended, wanted: Wanted, sink: Sink) -> Cursor:
    store, last, job_lines, seq, read = before
    append, row = appended.append, appended.row
    if row and wanted.accepts(job := LoggedJob(append.job, row[1], row[2], row[3], _tags(row[4]))):
        entries = appends.entries_of(append.lines)
        for entry, lines in _unread(entries, read if append.seq == seq else 0, wanted.names):
            ending = None
            if entry["name"] == "clean":
                ending = JobStatus(job.id, *row[6:]), orjson.loads(row[5] or "null")
            sink(Line(job, entry, Cursor(store, last, job_lines, append.seq, lines), ending))
    return Cursor(store, last, job_lines, append.seq, 0)


@lru_cache(maxsize=64)
def _tags(stored: str | None) -> list[str]:
    return orjson.loads(stored) if stored else []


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
    submissions: Iterator[_Submitted], appending: Iterator[_Appended]
) -> Iterator[_Submitted | _Appended]:
    """Merge them by time."""
    submitted = next(submissions, None)
    for appended in appending:
        while submitted and _comes_first(submitted, appended.append):
            yield submitted
            submitted = next(submissions, None)
        yield appended
    if submitted:
        yield submitted
        yield from submissions


def _comes_first(submitted: _Submitted, append: appends.Append) -> bool:
    """Whatever the clocks said, a job is submitted before anything is appended to its log."""
    if submitted.job <= append.job:
        return True
    t_submit: float = submitted.row[6]
    entry: LogEntry = orjson.loads(append.lines.partition(b"\n")[0])
    return t_submit <= entry["timestamp"]
