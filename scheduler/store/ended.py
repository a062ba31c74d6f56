"""Ended jobs in the order of their ends, and their removal."""

import sqlite3
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import orjson

from skerry.scheduler.store import appends, on_end
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.grants import era_of
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.rows import IS_ACTIVE, Span, as_json
from skerry.scheduler.store.writer import Writer

# Of one transaction. Each takes about 10 ms, and appends 40 if every one is in another row.
_MOST_APPENDS = 500
_MOST_GRANTS = 2000
_MOST_TAGS = 1000
_MOST_BYTES = 4 << 20  # of jobspecs and grants, which some builds of SQLite write zeros over
_UNFINISHED = "emptied_eras"  # the name of a setting: the eras whose grants are still to go

_ENDED = """
    SELECT (SELECT max(seq) FROM appends WHERE job = jobs.id), jobs.id, t_inactive, jobspec,
    submission, tags, length(document),
    CASE WHEN node IS NULL THEN (
        SELECT length(placement) + length(record) FROM grants WHERE grants.id = jobs.grant
    ) END
    FROM json_each(?) AS each CROSS JOIN jobs ON jobs.id = each.value
    CROSS JOIN templates ON templates.id = jobspec CROSS JOIN jobspecs ON jobspecs.id = jobspec
    CROSS JOIN submissions ON submissions.id = submission WHERE state = 'INACTIVE' ORDER BY 1
"""
_AMONG = "IN (SELECT value FROM json_each(?))"
_DELETE_OWN_GRANTS = f"""
    DELETE FROM grants WHERE id IN (
        SELECT grant FROM jobs WHERE id {_AMONG} AND node IS NULL
        UNION ALL SELECT grant FROM attempts WHERE job {_AMONG} AND node IS NULL
    )
"""
# From the last backwards, which is how `GrantTable` notices.
_DELETE_GRANTS = """
    DELETE FROM grants WHERE id IN (
        SELECT id FROM grants WHERE id BETWEEN ? AND ? ORDER BY id DESC LIMIT ?
    ) AND NOT EXISTS (SELECT 1 FROM jobs WHERE id BETWEEN ? AND ?)
"""
_HAS_NO_JOB = "NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id BETWEEN own.id AND own.last)"


class EndedJob(NamedTuple):
    """What it takes to judge a job's age, and to remove the job."""

    seq: int  # its last append
    id: int
    t_inactive: float
    jobspec_id: int
    submission: int


class Stretch(NamedTuple):
    """The jobs that ended in a stretch of appends, in an order that no clock upsets."""

    jobs: list[EndedJob]  # as many as one transaction can remove
    seq: int  # the last of those appends


def count(database: Database) -> int:
    # Only without a condition can SQLite count by pages. No ended job shares its row.
    sql = f"SELECT (SELECT count(*) FROM jobs) - (SELECT count(*) FROM jobs WHERE {IS_ACTIVE})"
    return int(database.execute(sql).fetchone()[0])


def after(database: Database, seq: int) -> Stretch | None:
    """Return the stretch that follows that append, or None if nothing does."""
    if not (found := appends.after(database, seq, _MOST_APPENDS)):
        return None
    jobs, last, tags, size = list[EndedJob](), found[-1].seq, 0, 0
    candidates = as_json({append.job for append in found})
    for row in database.execute(_ENDED, (candidates,)).fetchall():
        job, (listed, document, grant) = EndedJob(*row[:5]), row[5:]
        if job.seq > last:
            break
        if not jobs or job.submission != jobs[-1].submission:
            tags += len(orjson.loads(listed or "[]"))
        if not jobs or job.jobspec_id != jobs[-1].jobspec_id:
            size += document
        size += grant or 0
        jobs.append(job)
        if tags > _MOST_TAGS or size > _MOST_BYTES:
            return Stretch(jobs, job.seq)
    return Stretch(jobs, last)


def remove(database: Database, jobs: Sequence[EndedJob]) -> Iterator[None]:
    """Delete the jobs, and what they share with the last of them. Yield between transactions."""
    ids, most = as_json([job.id for job in jobs]), _MOST_APPENDS + len(jobs)
    sql, last_appends = f"SELECT * FROM appends WHERE job {_AMONG} LIMIT ?", {j.seq for j in jobs}
    while len(own := [(job, seq) for job, seq in database.execute(sql, (ids, most))]) == most:
        # A job must keep its last append, by which it is found again after a crash.
        earlier = [append for append in own if append[1] not in last_appends]
        database.transact(partial(appends.erase, database, earlier))
        yield

    def write() -> None:
        appends.erase(database, own)
        _delete_jobs(database, jobs, ids)
        _delete_grants(database, {era_of(job.id) for job in jobs})

    database.transact(write)
    yield from finish_removal(database)


def finish_removal(database: Database) -> Iterator[None]:
    """Delete the grants that removed jobs have left, also before a crash or a failed commit."""
    while _unfinished(database):
        yield
        database.transact(partial(_delete_grants, database, set()))


def _delete_jobs(database: Database, jobs: Sequence[EndedJob], ids: str) -> None:
    def delete(keys: str, **columns: str) -> None:
        for table, column in columns.items():
            database.execute(f"DELETE FROM {table} WHERE {column} {_AMONG}", (keys,))

    def unused(table: str, keys: set[int]) -> list[sqlite3.Row]:
        sql = f"SELECT * FROM {table} AS own WHERE id {_AMONG} AND {_HAS_NO_JOB}"
        return database.execute(sql, (as_json(keys),)).fetchall()

    database.execute(_DELETE_OWN_GRANTS, (ids, ids))
    on_end.remember_results(database, ids)
    delete(ids, jobs="id", attempts="job", idempotency="first_job", on_end="job")

    gone = unused("templates", {job.jobspec_id for job in jobs})
    keys = as_json([row["id"] for row in gone])
    delete(keys, templates="id", jobspecs="id", dependencies="jobspec")

    gone = unused("submissions", {job.submission for job in jobs})
    delete(as_json([row["id"] for row in gone]), submissions="id", nesting="submission")
    spans = [(row["id"], row["last"]) for row in gone]
    database.executemany("DELETE FROM members WHERE id BETWEEN ? AND ?", spans)
    tags = [(tag, row["id"]) for row in gone for tag in orjson.loads(row["tags"] or "[]")]
    database.executemany("DELETE FROM tags WHERE tag = ? AND submission = ?", tags)


def _delete_grants(database: Database, eras: set[Span]) -> None:
    """Delete some grants of the eras that have no job left, and note those that may have more."""
    before, most = _unfinished(database), _MOST_GRANTS
    left = sorted(before | eras)
    while left and most:
        most -= database.execute(_DELETE_GRANTS, (*left[-1], most, *left[-1])).rowcount
        if most:
            left.pop()
    if left or before:
        Writer(database).set_setting(_UNFINISHED, as_json(left))


def _unfinished(database: Database) -> set[Span]:
    return set(map(tuple, orjson.loads(Reader(database).setting(_UNFINISHED) or "[]")))
