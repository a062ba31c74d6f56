"""Changes to the store. Each method must be called inside `transaction`."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import orjson

from skerry.jobspec import idset
from skerry.scheduler import lifecycle
from skerry.scheduler.job import Job
from skerry.scheduler.messages import LogEntry, Record
from skerry.scheduler.store.database import transaction
from skerry.scheduler.submission import Submission

_INSERT = (
    "INSERT INTO jobs (id, copy, jobspec, kind, duration, name, user, uid, urgency, tags, t_submit)"
)
_ADD_JOB = f"{_INSERT} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# Copies have consecutive ids. SQLite makes their rows faster than they can be bound one by one.
_ADD_COPIES = f"{_INSERT} SELECT ? + key, value, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM json_each(?)"


class Writer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._db)

    def set_setting(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def add_jobspecs(self, rows: Iterable[tuple[int, bytes, bytes]]) -> None:
        """Each row is an id, a summary and a document."""
        self._db.executemany("INSERT INTO jobspecs VALUES (?, ?, ?)", rows)

    def add_jobs(
        self, batch: Sequence[tuple[Submission, Sequence[Job]]], kind_of: Callable[[Job], int]
    ) -> None:
        rows: list[tuple[object, ...]] = []
        for submission, jobs in batch:
            new = _new_rows(submission, jobs, kind_of)
            if submission.copies and jobs[0].jobspec_id == jobs[-1].jobspec_id:
                first, _, *shared = next(new)
                copies = orjson.dumps(list(submission.copies)).decode()
                self._db.execute(_ADD_COPIES, (first, *shared, copies))
            else:
                rows += new
            for tag in submission.tags:
                self._db.executemany("INSERT INTO tags VALUES (?, ?)", ((tag, j.id) for j in jobs))
            if submission.idempotency:
                ids = orjson.dumps([job.id for job in jobs])
                self._db.execute(
                    "INSERT INTO idempotency VALUES (?, ?, ?, ?, ?)",
                    (jobs[0].id, submission.user.name, *submission.idempotency, ids),
                )
        self._db.executemany(_ADD_JOB, rows)

    def update_jobs(self, records: Sequence[Record]) -> None:
        self._db.executemany(
            "UPDATE jobs SET state = ?, attempt = ?, started = ?, open_ranks = ?, t_run = ?,"
            " t_inactive = ?, status = ?, result = ?, reason = ?, notes = ?, usage = ?"
            " WHERE id = ?",
            map(_changeable_columns, dict.fromkeys(record.job for record in records)),
        )
        steps: dict[int, list[LogEntry]] = {}
        for job, entries in records:
            steps.setdefault(job.id, []).extend(entries)
        self._db.executemany(
            "INSERT INTO events (job, lines) VALUES (?, ?)",
            [(job, lifecycle.as_lines(entries)) for job, entries in steps.items() if entries],
        )

    def add_allocation(self, job: Job, nslots: int, record: object, placement: object) -> None:
        self._db.execute(
            "INSERT INTO allocations (job, attempt, nslots, record, placement) VALUES (?, ?, ?, ?, ?)",
            (job.id, job.attempt, nslots, orjson.dumps(record), orjson.dumps(placement)),
        )

    def add_drain(self, node: str, gpu: str, why: str) -> None:
        self._db.execute("REPLACE INTO drains VALUES (?, ?, ?)", (node, gpu, why))

    def remove_drains(self, node: str) -> None:
        self._db.execute("DELETE FROM drains WHERE node = ?", (node,))

    def remove_jobs(self, rows: Sequence[sqlite3.Row]) -> None:
        ids = [(row["id"],) for row in rows]
        self._db.executemany("DELETE FROM jobs WHERE id = ?", ids)
        self._db.executemany("DELETE FROM events WHERE job = ?", ids)
        self._db.executemany("DELETE FROM allocations WHERE job = ?", ids)
        self._db.executemany("DELETE FROM idempotency WHERE first_job = ?", ids)
        self._db.executemany(
            "DELETE FROM tags WHERE tag = ? AND job = ?",
            [(tag, row["id"]) for row in rows for tag in orjson.loads(row["tags"] or "[]")],
        )
        self._db.executemany(
            "DELETE FROM jobspecs WHERE id = ?1"
            " AND ?1 IS NOT (SELECT jobspec FROM jobs WHERE id >= ?1 ORDER BY id LIMIT 1)",
            {(row["jobspec"],) for row in rows},
        )


def _new_rows(
    submission: Submission, jobs: Sequence[Job], kind_of: Callable[[Job], int]
) -> Iterator[tuple[object, ...]]:
    tags = orjson.dumps(submission.tags) if submission.tags else None
    shared = *submission.user, submission.urgency, tags, jobs[0].t_submit
    for job, jobspec in zip(jobs, submission.jobspecs, strict=True):
        yield job.id, job.copy, job.jobspec_id, kind_of(job), job.duration, jobspec.name, *shared


def _changeable_columns(job: Job) -> tuple[object, ...]:
    return (
        job.state.value,
        job.attempt,
        job.started,
        idset.encode(job.open_ranks) if job.open_ranks else None,
        job.t_run,
        job.t_inactive,
        job.status,
        job.result and job.result.value,
        job.reason and orjson.dumps(job.reason),
        orjson.dumps(job.notes) if job.notes else None,
        job.usage and orjson.dumps(job.usage),
        job.id,
    )
