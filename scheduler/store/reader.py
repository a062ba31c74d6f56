"""Queries on the store. Every one that a request can cause uses an index."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import msgspec
import orjson
from msgspec.structs import astuple, replace

from skerry.jobspec import idset, jobid
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.eventlog import (
    KEY_FIELD,
    EventName,
    LogEntry,
    as_lines,
    submission_entries,
)
from skerry.scheduler.model.job import Dependency, Failure, Outcome, Result, exit_code
from skerry.scheduler.model.views.jobs import AttemptView
from skerry.scheduler.store import appends, codec, search
from skerry.scheduler.store.codec import STATUS_COLUMNS, JobRecord, JobStatus
from skerry.scheduler.store.database import LARGEST_ID
from skerry.scheduler.store.grants import decode_placement
from skerry.scheduler.store.migrations import SCHEMA_VERSION, migrate
from skerry.scheduler.store.rows import (
    FIRST,
    IN_SPANS,
    IS_ACTIVE,
    IS_THE_JOB,
    LAST,
    WITH_GRANT,
    WITH_SHARED,
    as_json,
    as_spans,
    run_of,
)
from skerry.scheduler.store.search import JobQuery

_APPENDS_AT_ONCE = 200  # of one event log; a few milliseconds if each is in another row

_DEPENDENCIES = msgspec.json.Decoder(list[tuple[str, int | float]])

_UNCONFIRMED = f"{IS_ACTIVE} AND unconfirmed IS NOT NULL"
_RECORD_JOINS = f"CROSS JOIN jobspecs ON jobspecs.id = jobs.jobspec {WITH_GRANT}"
_ONE_JOB = f"SELECT {codec.JOB_COLUMNS} FROM jobs {WITH_SHARED} {_RECORD_JOINS} WHERE {IS_THE_JOB}"
_JOBS_FROM = f"""
    SELECT jobs.id, {codec.JOB_COLUMNS} FROM jobs {WITH_SHARED} {_RECORD_JOINS}
    WHERE jobs.id BETWEEN ? AND ?
"""
_MORE = f"CASE WHEN more THEN {LAST} - {FIRST} ELSE 0 END"
_STATUSES = f"SELECT {FIRST}, {STATUS_COLUMNS}, {_MORE} FROM {IN_SPANS} {WITH_SHARED}"
_STATUSES_OF_TAG = f"""
    SELECT jobs.id, {STATUS_COLUMNS}, more FROM tags
    CROSS JOIN submissions ON submissions.id = submission
    CROSS JOIN jobs ON jobs.id BETWEEN max(submission, {run_of(":after")}) AND last
    WHERE tag = :tag AND jobs.id + more > :after
    AND submission >= coalesce((SELECT max(id) FROM submissions WHERE id <= :after), 0)
    ORDER BY submission, jobs.id
"""
# What the first lines of a job's event log follow from.
SUBMIT_COLUMNS = "t_submit, uid, submissions.urgency, jobspec, terms"
Submitted = tuple[float, int, int, int, bytes | None]
STAGED = "staged"  # the name of a setting


class Reader:
    """Answers questions about jobs from the store, as of the last commit."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    @property
    def revision(self) -> int:
        """A number that grows whenever anything is written."""
        return self.db.total_changes

    def setting(self, name: str) -> Any:
        return self._value("SELECT value FROM settings WHERE name = ?", name)

    def staged_ids(self) -> range:
        """Return the ids whose jobspecs may be stored, although their jobs are not."""
        return range(*map(int, (self.setting(STAGED) or "0").split()))

    def last_job_id(self) -> int:
        return self._value("SELECT last FROM submissions ORDER BY id DESC LIMIT 1") or 0

    def job(self, job: int) -> JobRecord | None:
        rows = self.db.execute(_ONE_JOB, {"job": _clamp(job)}).fetchall()
        return self._record(job, rows[0][:]) if rows else None

    def jobs_from(self, job: int, most: int) -> dict[int, JobRecord]:
        """Return a job that is no copy, and those with the next ids, in one query."""
        rows = self.db.execute(_JOBS_FROM, (job, job + most - 1))
        rows.row_factory = None
        return {row[0]: self._record(row[0], row[1:]) for row in rows.fetchall()}

    def jobs(self, query: JobQuery) -> list[JobRecord]:
        """Return the jobs that pass the query, newest first. Only one by ids is surely quick."""
        return list(islice(filter(None, self._search(query)), query.limit))

    async def find(self, query: JobQuery, time_slice: TimeSlice) -> list[JobRecord]:
        """Return what `jobs` does, each as it stood when it was found."""
        found = []
        for job in self._search(query):
            if job:
                found.append(job)
                if len(found) == query.limit:
                    break
            if time_slice.is_over:
                await time_slice.pause()
        return found

    def _search(self, query: JobQuery) -> Iterator[JobRecord | None]:
        """Yield the jobs that pass the query, and None after each step of the search."""
        for rows in search.matches(self.db, query, codec.JOB_COLUMNS, _RECORD_JOINS):
            for row in rows:
                first, last = row[:2]
                yield (job := self._record(last, row[2:]))
                for id in range(last - 1, first - 1, -1):
                    yield replace(job, id=id, public=job.public | {"id": jobid.encode(id)})
            yield None

    def _record(self, job: int, row: Sequence[Any]) -> JobRecord:
        grant, node, rank, placement = row[-4:]
        if grant is not None and node is None:
            placement = self._value("SELECT placement FROM grants WHERE id = ?", grant)
        return codec.job_record(job, row, decode_placement(placement, node, rank))

    def statuses(self, ids: Iterable[int]) -> list[JobStatus]:
        """Return how these jobs stand, in the order given, without those that are not stored."""
        asked = [id for id in ids if id <= LARGEST_ID]
        ordered = sorted(set(asked))
        found = self._statuses(_STATUSES, {"spans": as_spans(idset.runs(ordered))}, 0, len(asked))
        if ordered == asked:
            return found
        by_id = {job.id: job for job in found}
        return [by_id[id] for id in asked if id in by_id]

    def statuses_of_tag(self, tag: str, after: int, limit: int) -> list[JobStatus]:
        """Return how the jobs with this tag stand, oldest first, from beyond the job `after`."""
        return self._statuses(_STATUSES_OF_TAG, {"tag": tag, "after": after}, after, limit)

    def warnings(self, jobs: Sequence[JobStatus]) -> dict[int, list[str]]:
        """Return the warnings of those of the jobs that have any, as few do."""
        rows = self.db.execute(
            "SELECT jobspecs.id, summary FROM json_each(?) AS each CROSS JOIN jobspecs"
            """ ON jobspecs.id = value WHERE NOT instr(CAST(summary AS TEXT), '"warnings":[]')""",
            (as_json({job.jobspec_id for job in jobs}),),
        )
        at_submission = {id: orjson.loads(summary)["warnings"] for id, summary in rows}
        return {
            job.id: at_submission.get(job.jobspec_id, []) + job.notes
            for job in jobs
            if (job.rarities and job.notes) or job.jobspec_id in at_submission
        }

    def ended_since(self, seq: int) -> set[int]:
        """Return the inactive jobs that have had an append since that one."""
        rows = self.db.execute(
            "SELECT value FROM json_each(?) CROSS JOIN jobs ON jobs.id = value"
            " WHERE state = 'INACTIVE'",
            (as_json(appends.jobs_after(self.db, seq)),),
        )
        return {job for (job,) in rows}

    def group_members(self, submission_id: int, most: int) -> list[int]:
        """Return the first jobs of a group."""
        # The jobs of a submission stand next to each other.
        rows = self.db.execute(
            f"SELECT {FIRST}, {LAST}, {codec.ATTRIBUTE_COLUMNS} FROM {IN_SPANS} {WITH_SHARED}",
            {"spans": as_spans([(submission_id, submission_id + most - 1)])},
        )
        ours = [r for r in rows if codec.decode_attributes(*r[2:]).submission_id == submission_id]
        return [job for first, last, *_ in ours for job in range(first, last + 1)]

    def active_jobs(self) -> Iterator[sqlite3.Row]:
        """Return the rows for `codec.decode_jobs`, oldest first."""
        return self.db.execute(
            f"SELECT {codec.ACTIVE_COLUMNS} FROM jobs {WITH_SHARED} {WITH_GRANT}"
            f" WHERE jobs.id IN (SELECT id FROM jobs WHERE {IS_ACTIVE}) ORDER BY jobs.id"
        )

    def numbering(self) -> Callable[[int], int]:
        """Return a function that gives the number of an array's member, fastest in their order."""
        first, numbers = 0, list[int]()

        def number_of(job: int) -> int:
            nonlocal first, numbers
            if not 0 <= job - first < len(numbers):
                sql = "SELECT id, numbers FROM members WHERE id <= ? ORDER BY id DESC LIMIT 1"
                first, stored = self.db.execute(sql, (job,)).fetchone()
                numbers = orjson.loads(stored)
            return numbers[job - first]

        return number_of

    def has_job(self, job: int) -> bool:
        return self._shared("1", job) is not None

    def parent_of(self, job: int) -> int:
        return self._shared("parent", job) or 0

    def token_of(self, job: int) -> int | None:
        return self._shared("token", job)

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
            "SELECT jobs.id, result, has_started, reason"
            " FROM json_each(?) AS asked CROSS JOIN jobs ON jobs.id = asked.value"
            " WHERE state = 'INACTIVE'",
            (as_json(list(jobs)),),
        )
        return {
            job: Outcome(Result(result), bool(has_started), reason and orjson.loads(reason))
            for job, result, has_started, reason in rows
        }

    def earlier_attempts(self, job: int) -> list[AttemptView]:
        """Return the attempts after which the job was queued again, oldest first."""
        rows = self.db.execute(
            "SELECT attempts.*, placement FROM attempts LEFT JOIN grants ON grants.id = grant"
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
                "placement": decode_placement(row["placement"], row["node"], row["rank"]),
            }
            for row in rows
        ]

    def document(self, jobspec_id: int) -> bytes:
        return bytes(self._value("SELECT document FROM jobspecs WHERE id = ?", jobspec_id))

    def summary(self, jobspec_id: int) -> bytes | None:
        summary: bytes | None = self._value("SELECT summary FROM jobspecs WHERE id = ?", jobspec_id)
        return summary

    def eventlog(self, job: int) -> bytes:
        return b"".join(self._eventlog(job))

    async def read_eventlog(self, job: int) -> bytes:
        """Return what `eventlog` does. Other requests are answered meanwhile."""
        return b"".join([piece async for piece in TimeSlice().paced(self._eventlog(job))])

    def _eventlog(self, job: int) -> Iterator[bytes]:
        """Yield a job's event log in pieces, between which the store may change."""
        sql = f"SELECT {SUBMIT_COLUMNS} FROM jobs {WITH_SHARED} WHERE {IS_THE_JOB}"
        first = self.first_entries(self.db.execute(sql, {"job": job}).fetchone())
        while lines := as_lines(islice(first, _APPENDS_AT_ONCE)):
            yield lines
        seq = 0
        while found := appends.of_jobs(self.db, [job], seq, _APPENDS_AT_ONCE):
            yield b"".join(append.lines for append in found)
            if len(found) < _APPENDS_AT_ONCE:
                return
            seq = found[-1].seq

    def met_dependencies(self, job: int) -> set[str]:
        """Return the descriptions of the dependencies that a job's event log has as met."""
        return self._logged(job, "dependency-remove", "description")

    def has_logged_key(self, job: int, key: str) -> bool:
        """Return whether a request with that idempotency key has added to the job's time limit."""
        return key in self._logged(job, "memo", KEY_FIELD)

    def _logged(self, job: int, name: EventName, field: str) -> set[str]:
        lines = b"".join(append.lines for append in appends.of_jobs(self.db, [job], 0, most=-1))
        return {str(e["context"][field]) for e in appends.entries_of(lines) if e["name"] == name}

    def first_entries(self, submitted: Submitted, start: int = 0) -> Iterator[LogEntry]:
        """Yield the first lines of a job's event log, from that one on. They are not stored."""
        t_submit, uid, urgency, jobspec_id, terms = submitted
        depends = codec.decode_attributes("", 0, None, terms).depends
        yield from (usual := submission_entries(t_submit, uid, urgency, depends=depends))[start:]
        sql = "SELECT list FROM dependencies WHERE jobspec = ? AND NOT is_logged"
        if depends and (listed := self._value(sql, jobspec_id)):
            distinct = dict.fromkeys(_DEPENDENCIES.decode(listed))
            for each in islice(distinct, max(start - len(usual), 0), None):
                context = {"description": Dependency(*each).description}
                yield {"timestamp": t_submit, "name": "dependency-add", "context": context}

    def earlier_submission(self, user: str, key: str) -> tuple[bytes, list[int]] | None:
        """Return the digest of the request that first used this idempotency key, and its jobs."""
        sql = "SELECT digest, first_job, count FROM idempotency WHERE user = ? AND key = ?"
        if not (row := self.db.execute(sql, (user, key)).fetchone()):
            return None
        digest, first, count = row
        return digest, list(range(first, first + count))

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
        return appends.last_seq(self.db)

    def _statuses(
        self, sql: str, values: dict[str, str | int], after: int, most: int
    ) -> list[JobStatus]:
        """Return a status for each job beyond `after` that the rows stand for."""
        found: list[JobStatus] = []
        with closing(self.db.execute(sql, values)) as rows:
            rows.row_factory = None
            for job in starmap(JobStatus, rows):
                if job.more:
                    ids = range(max(job.id, after + 1), job.id + job.more + 1)[: most - len(found)]
                    same = astuple(job)[1:-1]
                    found += [JobStatus(id, *same) for id in ids]
                else:
                    found.append(job)
                if len(found) == most:
                    break
        return found

    def _shared(self, column: str, job: int) -> int | None:
        sql = f"SELECT {column} FROM jobs {WITH_SHARED} WHERE {IS_THE_JOB}"
        row = self.db.execute(sql, {"job": _clamp(job)}).fetchone()
        return row[0] if row else None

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
                migrate(copy, f"a copy of {path.name}")
            stored.row_factory = copy.row_factory = sqlite3.Row
            yield Reader(stored if version == SCHEMA_VERSION else copy)
    except sqlite3.Error as error:
        raise StoreError(f"cannot read {path.name}: {error}") from None


def _clamp(job: int) -> int:
    return min(job, LARGEST_ID)
