"""Writing jobs, and the core's other facts, to the store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, assert_never

import orjson

from skerry.scheduler.model import commands
from skerry.scheduler.model.eventlog import as_lines
from skerry.scheduler.model.job import Dependency, Job, JobSnapshot
from skerry.scheduler.model.submission import Submission
from skerry.scheduler.model.views.jobs import PlacementView
from skerry.scheduler.queue.size import Size
from skerry.scheduler.store import codec
from skerry.scheduler.store.database import Database

# Its count of slots, the record that restores it, the placement that users see, and its size.
StoredAllocation = tuple[int, dict[str, Any], Sequence[PlacementView], Size]

_SHARED = (
    "jobspec, kind, duration, name, queue, terms, parent, user, uid, urgency, tags, t_submit, token"
)
_INSERT = f"INSERT INTO jobs (id, copy, {_SHARED})"
_MARKS = ", ".join("?" * len(_SHARED.split()))
_ADD_JOB = f"{_INSERT} VALUES (?, ?, {_MARKS})"
# Copies have consecutive ids. SQLite makes their rows faster than they can be bound one by one.
_ADD_COPIES = f"{_INSERT} SELECT ? + key, value, {_MARKS} FROM json_each(?)"
_CHANGE_JOB = """
    UPDATE jobs SET urgency = ?, duration = ?, first_urgency = coalesce(first_urgency, urgency),
    unheld_urgency = coalesce(nullif(urgency, 0), unheld_urgency) WHERE id = ?
"""
_SET_FAILURE = """
    INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (instance, job) DO UPDATE SET is_reaped = ?7, is_acknowledged = ?8
"""


class Writer:
    """Changes the store. Each method must be called inside `Database.transact`."""

    def __init__(self, connection: Database) -> None:
        self._db = connection

    def set_setting(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def add_jobspecs(self, rows: Iterable[tuple[int, bytes, bytes]]) -> None:
        """Add jobspecs, each as an id, a summary and a document."""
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
                row = jobs[0].id, submission.user.name, *submission.idempotency, ids
                self._db.execute("INSERT INTO idempotency VALUES (?, ?, ?, ?, ?)", row)
        self._db.executemany(_ADD_JOB, rows)

    def update_jobs(self, records: Sequence[commands.Record]) -> None:
        rows = [codec.encode_progress(record.job, record.memo) for record in records]
        self._db.executemany(codec.UPDATE_PROGRESS, rows)
        if lines := [(r.job.id, as_lines(r.entries)) for r in records if r.entries]:
            self._db.executemany("INSERT INTO events (job, lines) VALUES (?, ?)", lines)

    def add_dependencies(self, by_jobspec: Mapping[int, Sequence[Dependency]]) -> None:
        rows = ((id, orjson.dumps(listed, default=list)) for id, listed in by_jobspec.items())
        self._db.executemany("INSERT INTO dependencies VALUES (?, ?)", rows)

    def apply(self, fact: commands.SimpleFact) -> None:
        execute = self._db.execute
        match fact:
            case commands.RecordUse(user, at, used):
                execute("REPLACE INTO recent_use VALUES (?, ?, ?)", (user, at, used))
            case commands.RecordChange(job, urgency, duration):
                execute(_CHANGE_JOB, (urgency, duration, job))
            case commands.RecordAttempt(job, attempt, t_run, t_end, status, result, reason):
                row = job, attempt, t_run, t_end, status, str(result), orjson.dumps(reason)
                execute("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                execute("UPDATE jobs SET retried = ? WHERE id = ?", (fact.retried, job))
            case commands.RecordFailure(instance, failure):
                execute(_SET_FAILURE, (instance, *failure))
            case commands.ForgetFailures(instance):
                execute("DELETE FROM failures WHERE instance = ?", (instance,))
            case commands.RecordDrain(node, gpu, why):
                execute("REPLACE INTO drains VALUES (?, ?, ?)", (node, gpu, why))
            case commands.RecordUndrain(node):
                execute("DELETE FROM drains WHERE node = ?", (node,))
            case _:
                assert_never(fact)

    def doubt_everything(self) -> None:
        """Mark every active job and every token as unconfirmed, after a restore."""
        change = "unconfirmed = coalesce(unconfirmed, urgency)"
        self._db.execute(f"UPDATE jobs SET {change} WHERE state != 'INACTIVE'")
        self._db.execute("UPDATE tokens SET standing = 'unconfirmed' WHERE standing = 'on'")

    def set_unconfirmed(self, job: int, urgency: int | None) -> None:
        """Set the urgency that a restored job gets once it is confirmed; None confirms it."""
        self._db.execute("UPDATE jobs SET unconfirmed = ? WHERE id = ?", (urgency, job))

    def add_allocations(self, allocations: Iterable[tuple[JobSnapshot, StoredAllocation]]) -> None:
        rows = []
        for job, (nslots, record, placement, size) in allocations:
            documents = orjson.dumps(record), orjson.dumps(placement)
            deadline = None if job.deadline == inf else job.deadline
            rows.append((job.id, job.attempt, nslots, *documents, size.cores, size.gpus, deadline))
        self._db.executemany("INSERT INTO allocations VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _new_rows(
    submission: Submission, jobs: Sequence[Job], kind_of: Callable[[Job], int]
) -> Iterator[tuple[object, ...]]:
    tags = orjson.dumps(submission.tags) if submission.tags else None
    shared = submission.parent or None, *submission.user, submission.urgency, tags, jobs[0].t_submit
    for job in jobs:
        attributes = job.attributes
        own = job.duration, attributes.name, attributes.queue, codec.encode_attributes(attributes)
        yield job.id, job.copy, job.jobspec_id, kind_of(job), *own, *shared, submission.token
