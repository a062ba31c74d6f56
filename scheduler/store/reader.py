"""Queries on the store. Every one that a request can cause uses an index."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.eventlog import LogEntry, as_lines, submission_entries
from skerry.scheduler.model.job import (
    HOLD_URGENCY,
    Dependency,
    Failure,
    JobState,
    Outcome,
    Result,
    exit_code,
)
from skerry.scheduler.model.views.jobs import AttemptView
from skerry.scheduler.store import codec
from skerry.scheduler.store.codec import JobRecord, JobStatus, attributes_of
from skerry.scheduler.store.database import LARGEST_ID, SCHEMA_VERSION, migrate, scripts

# SQLite uses a partial index only for a query that repeats the index's own condition.
_ACTIVE = "state != 'INACTIVE'"
_RUNNING = "state IN ('RUN', 'CLEANUP')"
_UNCONFIRMED = f"{_ACTIVE} AND unconfirmed IS NOT NULL"
_ENDED = "state = 'INACTIVE'"
_ENDED_BADLY = f"{_ENDED} AND result != 'COMPLETED'"
_ENDED_FILTERS = {
    JobState.INACTIVE.lower(): _ENDED,
    **{result.lower(): f"{_ENDED_BADLY} AND result = '{result}'" for result in Result},
    Result.COMPLETED.lower(): f"{_ENDED} AND result = 'COMPLETED'",
}
STATE_FILTERS = {
    "active": _ACTIVE,
    "pending": f"{_ACTIVE} AND state IN ('DEPEND', 'SCHED')",
    "running": _RUNNING,
    "held": f"{_ACTIVE} AND state IN ('DEPEND', 'SCHED') AND urgency = {HOLD_URGENCY}",
    "unconfirmed": _UNCONFIRMED,
    JobState.DEPEND.lower(): f"{_ACTIVE} AND state = 'DEPEND'",
    JobState.SCHED.lower(): f"{_ACTIVE} AND state = 'SCHED'",
    JobState.RUN.lower(): f"{_RUNNING} AND state = 'RUN'",
    JobState.CLEANUP.lower(): f"{_RUNNING} AND state = 'CLEANUP'",
    **_ENDED_FILTERS,
}

# A job that has been queued again has no allocation until it runs again.
_ITS_ALLOCATION = """
    LEFT JOIN allocations ON allocations.job = jobs.id AND allocations.attempt = jobs.attempt
    AND t_run IS NOT NULL
"""
_JOB_ROWS = f"""
    SELECT {codec.JOB_COLUMNS} FROM jobs
    JOIN jobspecs ON jobspecs.id = jobs.jobspec {_ITS_ALLOCATION}
"""
_ONE_JOB = f"{_JOB_ROWS} WHERE jobs.id = ?"
# In any attempt. Only the event log says whether an earlier one got as far as starting.
_HAS_STARTED = """
    CASE WHEN started OR jobs.attempt <= (t_run IS NOT NULL) THEN started ELSE EXISTS (
        SELECT 1 FROM events
        WHERE events.job = jobs.id AND instr(CAST(lines AS TEXT), '"name":"start"')
    ) END AS has_started
"""
_BELOW = """
    WITH RECURSIVE below(id) AS (
        SELECT id FROM jobs WHERE parent = ?
        UNION ALL SELECT jobs.id FROM below JOIN jobs ON jobs.parent = below.id
    ) SELECT id FROM below
"""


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


class Reader:
    """Answers questions about jobs from the store, as of the last commit."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    def setting(self, name: str) -> Any:
        return self._value("SELECT value FROM settings WHERE name = ?", name)

    def last_job_id(self) -> int:
        return self._value("SELECT max(id) FROM jobs") or 0

    def job(self, job: int) -> JobRecord | None:
        rows = self.db.execute(_ONE_JOB, (_clamp(job),)).fetchall()
        return codec.job_record(rows[0]) if rows else None

    def jobs(self, query: JobQuery) -> list[JobRecord]:
        """Return the jobs that pass the query, newest first."""
        # Walking the tag's own index spares a sort of all the jobs that carry it.
        has_tag = query.tag is not None
        join, key = ("JOIN tags ON tags.job = jobs.id", "tags.job") if has_tag else ("", "jobs.id")
        conditions = [f"{key} < ?"]
        values: list[object] = [LARGEST_ID if query.before is None else _clamp(query.before)]
        are_few = bool(query.states) and {"inactive", "completed"}.isdisjoint(query.states)
        # A user can have a million finished jobs: the plus keeps SQLite off that index.
        user = "+user" if are_few or query.name or query.ids else "user"
        queue = "+queue" if are_few or query.name or query.ids else "queue"
        wanted = {"name": query.name, user: query.user, queue: query.queue, "tag": query.tag}
        for column, value in wanted.items():
            if value is not None:
                conditions.append(f"{column} = ?")
                values.append(value)
        if query.parent:
            parent = "+parent" if are_few or query.name or query.tag else "parent"
            conditions.append(f"jobs.id IN ({_BELOW})" if query.tree else f"{parent} = ?")
            values.append(query.parent)
        elif query.parent == 0 and not query.tree:
            conditions.append("parent IS NULL")
        if are_few and len(query.states) > 1:
            are_ended = {name in _ENDED_FILTERS for name in query.states}
            if len(are_ended) == 1:
                conditions.append(_ENDED_BADLY if are_ended.pop() else _ACTIVE)
        if query.states:
            conditions.append(f"({' OR '.join(STATE_FILTERS[name] for name in query.states)})")
        if query.ids:
            conditions.append(f"jobs.id IN ({','.join('?' * len(query.ids))})")
            values += map(_clamp, query.ids)
        sql = f"{_JOB_ROWS} {join} WHERE {' AND '.join(conditions)} ORDER BY {key} DESC LIMIT ?"
        return list(map(codec.job_record, self.db.execute(sql, (*values, query.limit))))

    def statuses(self, ids: Iterable[int]) -> list[JobStatus]:
        """Return how these jobs stand, in the order given, without those that are not stored."""
        asked = orjson.dumps([id for id in ids if id <= LARGEST_ID]).decode()
        return self._statuses("json_each(?) AS each CROSS JOIN jobs ON jobs.id = each.value", asked)

    def statuses_of_tag(self, tag: str, after: int, limit: int) -> list[JobStatus]:
        """Return how the jobs with this tag stand, oldest first, from beyond the job `after`."""
        source = "tags CROSS JOIN jobs ON jobs.id = job WHERE tag = ? AND job > ? ORDER BY job"
        return self._statuses(f"{source} LIMIT ?", tag, after, limit)

    def warnings(self, jobs: Sequence[JobStatus]) -> dict[int, list[str]]:
        """Return the warnings of those of the jobs that have any, as few do."""
        rows = self.db.execute(
            "SELECT jobspecs.id, summary FROM json_each(?) AS each CROSS JOIN jobspecs"
            """ ON jobspecs.id = value WHERE NOT instr(CAST(summary AS TEXT), '"warnings":[]')""",
            (orjson.dumps(list({job.jobspec_id for job in jobs})).decode(),),
        )
        at_submission = {id: orjson.loads(summary)["warnings"] for id, summary in rows}
        return {
            job.id: at_submission.get(job.jobspec_id, []) + orjson.loads(job.notes or "[]")
            for job in jobs
            if job.notes or job.jobspec_id in at_submission
        }

    def ended_since(self, seq: int) -> set[int]:
        """Return the inactive jobs that have logged anything after that row of `events`."""
        sql = f"SELECT job FROM events CROSS JOIN jobs ON jobs.id = job WHERE seq > ? AND {_ENDED}"
        return {job for (job,) in self.db.execute(sql, (seq,))}

    def group_members(self, submission_id: int, most: int) -> list[int]:
        """Return the first jobs of a group."""
        # The jobs of a submission stand next to each other.
        sql = "SELECT * FROM jobs WHERE id >= ? ORDER BY id LIMIT ?"
        rows = self.db.execute(sql, (submission_id, most))
        return [row["id"] for row in rows if attributes_of(row).submission_id == submission_id]

    def active_jobs(self) -> Iterator[sqlite3.Row]:
        """Return the rows for `codec.decode_jobs`, oldest first, each with its allocation."""
        return self.db.execute(
            f"SELECT jobs.*, {_HAS_STARTED}, record, deadline FROM jobs {_ITS_ALLOCATION}"
            f" WHERE {_ACTIVE} ORDER BY jobs.id"
        )

    def has_job(self, job: int) -> bool:
        return self._value("SELECT 1 FROM jobs WHERE id = ?", _clamp(job)) is not None

    def parent_of(self, job: int) -> int:
        return self._value("SELECT parent FROM jobs WHERE id = ?", job) or 0

    def token_of(self, job: int) -> int | None:
        token: int | None = self._value("SELECT token FROM jobs WHERE id = ?", job)
        return token

    def is_unconfirmed(self, job: int) -> bool:
        return self._value(f"SELECT 1 FROM jobs WHERE id = ? AND {_UNCONFIRMED}", job) is not None

    def unconfirmed_jobs(self) -> set[int]:
        return {job for (job,) in self.db.execute(f"SELECT id FROM jobs WHERE {_UNCONFIRMED}")}

    def count_unconfirmed_tokens(self) -> int:
        return int(self._value("SELECT count(*) FROM tokens WHERE standing = 'unconfirmed'"))

    def dependencies(self, jobspec_id: int) -> list[Dependency]:
        listed = self._value("SELECT list FROM dependencies WHERE jobspec = ?", jobspec_id)
        return [Dependency(*pair) for pair in orjson.loads(listed or "[]")]

    def outcomes(self, jobs: Collection[int]) -> dict[int, Outcome]:
        """Return the outcomes of those of the jobs that have ended, and are still stored."""
        rows = self.db.execute(
            f"SELECT jobs.id, result, {_HAS_STARTED}, reason"
            " FROM json_each(?) AS asked CROSS JOIN jobs ON jobs.id = asked.value"
            " WHERE state = 'INACTIVE'",
            (orjson.dumps(list(jobs)).decode(),),
        )
        return {
            job: Outcome(Result(result), bool(has_started), reason and orjson.loads(reason))
            for job, result, has_started, reason in rows
        }

    def earlier_attempts(self, job: int) -> list[AttemptView]:
        """Return the attempts after which the job was queued again, oldest first."""
        rows = self.db.execute(
            "SELECT attempts.*, placement FROM attempts LEFT JOIN allocations USING (job, attempt)"
            " WHERE job = ? ORDER BY attempt",
            (job,),
        )
        return [
            {
                "attempt": row["attempt"],
                "t_run": row["t_run"],
                "t_end": row["t_end"],
                "result": row["result"],
                "exit_code": row["status"] and exit_code(row["status"]),
                "reason": orjson.loads(row["reason"]),
                "placement": orjson.loads(row["placement"] or "[]"),
            }
            for row in rows
        ]

    def document(self, jobspec_id: int) -> bytes:
        return bytes(self._value("SELECT document FROM jobspecs WHERE id = ?", jobspec_id))

    def summary(self, jobspec_id: int) -> bytes | None:
        summary: bytes | None = self._value("SELECT summary FROM jobspecs WHERE id = ?", jobspec_id)
        return summary

    def eventlog(self, job: int) -> bytes:
        rows = self.db.execute("SELECT lines FROM events WHERE job = ? ORDER BY seq", (job,))
        later = b"".join(lines for (lines,) in rows)
        row = self.db.execute("SELECT * FROM jobs WHERE id = ?", (job,)).fetchone()
        return as_lines(self.first_entries(row)) + later

    @staticmethod
    def first_entries(row: sqlite3.Row) -> list[LogEntry]:
        """Return the first lines of a job's event log, which follow from its row in `jobs`."""
        urgency = row["urgency"] if row["first_urgency"] is None else row["first_urgency"]
        depends = row["terms"] is not None and attributes_of(row).depends
        return submission_entries(row["t_submit"], row["uid"], urgency, depends=depends)

    def earlier_submission(self, user: str, key: str) -> tuple[bytes, list[int]] | None:
        """Return the digest of the request that first used this idempotency key, and its jobs."""
        sql = "SELECT digest, jobs FROM idempotency WHERE user = ? AND key = ?"
        row = self.db.execute(sql, (user, key)).fetchone()
        return (row["digest"], orjson.loads(row["jobs"])) if row else None

    def failures(self) -> Iterator[tuple[int, Failure]]:
        """Yield the failures that nested instances remember, each with its instance."""
        for row in self.db.execute("SELECT * FROM failures ORDER BY rowid"):
            instance, job, name, result, code, message, *flags = row
            yield instance, Failure(job, name, Result(result), code, message, *map(bool, flags))

    def recent_use(self) -> dict[str, tuple[float, float]]:
        """Return for each user a time, and their recent use as of then."""
        return {user: (at, used) for user, at, used in self.db.execute("SELECT * FROM recent_use")}

    def drains(self) -> list[tuple[str, str, str]]:
        """Return each drain's node, its GPU or "" for the whole node, and its reason."""
        return list(map(tuple, self.db.execute("SELECT node, gpu, why FROM drains")))

    def last_seq(self) -> int:
        """Return the number of the last row of `events`, also if that row has been deleted."""
        return self._value("SELECT seq FROM sqlite_sequence WHERE name = 'events'") or 0

    def _statuses(self, source: str, *values: object) -> list[JobStatus]:
        rows = self.db.execute(f"SELECT {codec.STATUS_COLUMNS} FROM {source}", values)
        rows.row_factory = None
        return list(starmap(JobStatus, rows))

    def _value(self, sql: str, *values: object) -> Any:
        row = self.db.execute(sql, values).fetchone()
        return row[0] if row else None


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Yield a reader of a database that no daemon has open, and change none of its files.

    An older format is read from a migrated copy.
    """
    # Even a reader leaves files beside a database, unless it is told that nothing changes. But
    # then it ignores the log, which a daemon that was killed has there.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with (
            closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=0)) as stored,
            closing(sqlite3.connect("", isolation_level=None)) as copy,  # in a temporary file
        ):
            stored.execute("BEGIN")  # Its lock keeps out a daemon, for which `backup` would wait.
            (version,) = stored.execute("PRAGMA user_version").fetchone()
            if not 1 <= version <= SCHEMA_VERSION:
                known = f"this Skerry reads 1 to {SCHEMA_VERSION}"
                raise StoreError(f"{path.name} has format {version}, and {known}")
            if version < SCHEMA_VERSION:
                stored.backup(copy)
                migrate(copy, path, scripts())
            stored.row_factory = copy.row_factory = sqlite3.Row
            yield Reader(stored if version == SCHEMA_VERSION else copy)
    except sqlite3.Error as error:
        raise StoreError(f"cannot read {path.name}: {error}") from None


def _clamp(job: int) -> int:
    return min(job, LARGEST_ID)
