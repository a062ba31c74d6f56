"""Ended jobs in the order of their ends, and their removal."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from skerry.scheduler.store.database import Database

_KEYS_OF_A_JOB = {
    "jobs": "id",
    "events": "job",
    "allocations": "job",
    "attempts": "job",
    "idempotency": "first_job",
}


class EndedJob(NamedTuple):
    """What it takes to judge a job's age, and to remove the job."""

    seq: int  # its last row of `events`
    id: int
    jobspec_id: int
    tags: bytes | None
    t_inactive: float


def count(database: Database) -> int:
    return int(database.execute("SELECT count(*) FROM jobs WHERE state = 'INACTIVE'").fetchone()[0])


def after(database: Database, seq: int, limit: int) -> list[EndedJob]:
    """Return the jobs that ended after that row of `events`, in an order that no clock upsets."""
    rows = database.execute(
        "SELECT seq, id, jobspec, tags, t_inactive FROM events CROSS JOIN jobs ON id = job"
        " WHERE seq > ? AND t_inactive IS NOT NULL"
        " AND seq = (SELECT max(seq) FROM events AS own WHERE own.job = id)"
        " ORDER BY seq LIMIT ?",
        (seq, limit),
    )
    return [EndedJob(*row) for row in rows]


def remove(database: Database, jobs: Sequence[EndedJob]) -> None:
    """Delete the jobs, and each jobspec with the last of its copies."""

    def write() -> None:
        for table, key in _KEYS_OF_A_JOB.items():
            database.executemany(f"DELETE FROM {table} WHERE {key} = ?", [(j.id,) for j in jobs])
        database.executemany(
            "DELETE FROM tags WHERE tag = ? AND job = ?",
            [(tag, job.id) for job in jobs for tag in orjson.loads(job.tags or "[]")],
        )
        for table, key in ("jobspecs", "id"), ("dependencies", "jobspec"):
            database.executemany(
                f"DELETE FROM {table} WHERE {key} = ?1"
                " AND ?1 IS NOT (SELECT jobspec FROM jobs WHERE id >= ?1 ORDER BY id LIMIT 1)",
                {(job.jobspec_id,) for job in jobs},
            )

    database.transact(write)
