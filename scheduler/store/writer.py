"""Changes to the store. Each method must be called inside `transaction`."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import orjson

from skerry.jobspec import idset
from skerry.jobspec.model import Jobspec
from skerry.scheduler import lifecycle
from skerry.scheduler.job import Job
from skerry.scheduler.messages import LogEntry, Record
from skerry.scheduler.store.database import transaction
from skerry.scheduler.submission import Submission


class Writer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._db)

    def set_setting(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def add_jobspec(self, jobspec: Jobspec) -> int:
        row = orjson.dumps(_summary(jobspec)), orjson.dumps(jobspec.document)
        cursor = self._db.execute("INSERT INTO jobspecs (summary, document) VALUES (?, ?)", row)
        assert cursor.lastrowid is not None, "an insert always gives a row id"
        return cursor.lastrowid

    def add_jobs(self, submission: Submission, jobs: Sequence[Job]) -> None:
        user, urgency, at = submission.user, submission.urgency, jobs[0].t_submit
        tags = orjson.dumps(submission.tags) if submission.tags else None
        self._db.executemany(
            "INSERT INTO jobs (id, jobspec, name, user, uid, urgency, copy, tags, t_submit)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (job.id, job.jobspec_id, spec.name, *user, urgency, job.copy, tags, at)
                for job, spec in zip(jobs, submission.jobspecs, strict=True)
            ],
        )
        lines = _lines(lifecycle.submission_entries(at, user.uid, urgency))
        self._add_events((job.id, lines) for job in jobs)
        for tag in submission.tags:
            self._db.executemany("INSERT INTO tags VALUES (?, ?)", ((tag, job.id) for job in jobs))
        if submission.idempotency:
            ids = orjson.dumps([job.id for job in jobs])
            self._db.execute(
                "INSERT INTO idempotency VALUES (?, ?, ?, ?, ?)",
                (user.name, *submission.idempotency, ids, at),
            )

    def update_jobs(self, records: Sequence[Record]) -> None:
        self._db.executemany(
            "UPDATE jobs SET state = ?, attempt = ?, started = ?, open_ranks = ?, t_run = ?,"
            " t_inactive = ?, status = ?, result = ?, reason = ?, notes = ? WHERE id = ?",
            map(_changeable_columns, dict.fromkeys(record.job for record in records)),
        )
        self._add_events((job.id, _lines(entries)) for job, entries in records if entries)

    def add_allocation(self, job: Job, nslots: int, record: object, placement: object) -> None:
        self._db.execute(
            "INSERT INTO allocations VALUES (?, ?, ?, ?, ?)",
            (job.id, job.attempt, nslots, orjson.dumps(record), orjson.dumps(placement)),
        )

    def set_drain(self, node: str, why: str | None) -> None:
        if why is None:
            self._db.execute("DELETE FROM drains WHERE node = ?", (node,))
        else:
            self._db.execute("REPLACE INTO drains VALUES (?, ?)", (node, why))

    def _add_events(self, rows: Iterable[tuple[int, bytes]]) -> None:
        self._db.executemany("INSERT INTO events (job, lines) VALUES (?, ?)", rows)


def _summary(jobspec: Jobspec) -> dict[str, Any]:
    """What a listing shows of a jobspec, so that listing never reads whole documents."""
    return {
        "command": jobspec.tasks[0].command,
        "duration": jobspec.duration,
        "redirected": bool(jobspec.shell.stdout.path or jobspec.shell.stderr.path),
        "warnings": [str(warning) for warning in jobspec.warnings],
    }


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
        job.id,
    )


def _lines(entries: Iterable[LogEntry]) -> bytes:
    return b"".join([orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries])
