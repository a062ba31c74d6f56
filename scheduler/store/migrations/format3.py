"""Moving jobs from the wide rows of format 2 into the tables that 3.sql has made.

Jobspecs and events stay where they are: they are most of a database, and clients hold cursors.
This uses none of the store's own code, which will move on to later formats.
"""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from itertools import count

import msgspec

from skerry.jobspec import idset

_JOBS_A_ROUND = 10_000
_MEMBERS_A_ROW = 1000
_ERA_BITS = 44
_MOST_REMEMBERED = 50_000

_NEXT_ROUND = """
    SELECT min(id), max(id) FROM (SELECT id FROM old_jobs WHERE id > ? ORDER BY id LIMIT ?)
"""
_SHARED = """
    SELECT id, jobspec, copy, user, uid, coalesce(first_urgency, urgency), coalesce(parent, 0),
    copy IS NOT NULL, coalesce(CAST(tags AS TEXT), ''), t_submit
    FROM old_jobs WHERE id BETWEEN ? AND ? ORDER BY id
"""
# A round may end amid a submission, or amid the copies of a jobspec.
_ADD_SUBMISSION = """
    INSERT INTO submissions VALUES (?, ?, ?, ?, ?, ?, 0, ?, nullif(?, ''))
    ON CONFLICT (id) DO UPDATE SET last = excluded.last
"""
_ADD_TEMPLATES = """
    INSERT INTO templates
    SELECT jobspec, id, (SELECT max(id) FROM submissions WHERE id <= jobspec), kind, duration, name,
    queue, terms FROM old_jobs WHERE id BETWEEN :first AND :last
    ON CONFLICT (id) DO UPDATE SET last = excluded.last
"""
_ADD_TAGS = """
    INSERT OR IGNORE INTO tags SELECT value, submissions.id FROM submissions, json_each(tags)
    WHERE submissions.id >= ? AND tags IS NOT NULL
"""
_ADD_NESTING = """
    WITH RECURSIVE within(owner, submission) AS (
        SELECT parent, id FROM submissions WHERE id >= ? AND +parent
        UNION ALL SELECT parent, submission FROM within JOIN old_jobs ON id = owner WHERE parent
    ) INSERT OR IGNORE INTO nesting SELECT * FROM within
"""
# Only the event log says whether an earlier attempt got as far as starting.
_ADD_JOBS = """
    INSERT INTO jobs SELECT id, 0, jobspec, state, t_submit, old.attempt, started,
    CASE WHEN started OR old.attempt <= (t_run IS NOT NULL) THEN started ELSE EXISTS (
        SELECT 1 FROM events WHERE jobs = old.id AND instr(CAST(lines AS TEXT), '"name":"start"')
    ) END,
    result, status, t_run, t_inactive, grant, nullif(node, ''), nullif(rank, ''),
    nullif(deadline, 0), open_ranks, reason, notes, usage, NULL, retried, urgency, duration,
    unheld_urgency, NULL, NULL
    FROM old_jobs AS old LEFT JOIN placed ON job = id AND placed.attempt = old.attempt
    WHERE id BETWEEN :first AND :last
"""
_PLACE_ATTEMPTS = """
    UPDATE attempts SET (grant, node, rank) = (
        SELECT grant, nullif(node, ''), nullif(rank, '') FROM placed
        WHERE placed.job = attempts.job AND placed.attempt = attempts.attempt
    ) WHERE job BETWEEN :first AND :last
"""
_ADD_APPENDS = (
    "INSERT INTO appends SELECT jobs, seq FROM events WHERE jobs BETWEEN :first AND :last"
)

_Grant = tuple[int, int, float, bytes, bytes]  # a row of `grants`, without its id


def convert(db: sqlite3.Connection) -> Iterator[tuple[int, int]]:
    """Do it, and yield now and then how many jobs are done and how many there are."""
    db.execute(
        "CREATE TEMP TABLE placed (job INTEGER, attempt INTEGER, grant, node, rank, deadline,"
        " PRIMARY KEY (job, attempt)) WITHOUT ROWID"
    )
    ((jobs,),) = db.execute("SELECT count(*) FROM old_jobs")
    submissions, grants, last = _Submissions(db), _Grants(db), -1
    for done in range(0, jobs, _JOBS_A_ROUND):
        yield done, jobs
        ((first, last),) = db.execute(_NEXT_ROUND, (last, _JOBS_A_ROUND))
        submissions.add(first, last)
        grants.add(first, last)
        for sql in _ADD_TEMPLATES, _ADD_JOBS, _PLACE_ATTEMPTS, _ADD_APPENDS:
            db.execute(sql, {"first": first, "last": last})
        db.execute("DELETE FROM placed")
    for dropped in "TABLE placed", "TABLE old_jobs", "TABLE allocations", "INDEX events_by_job":
        db.execute(f"DROP {dropped}")
    if jobs:
        yield jobs, jobs


class _Submissions:
    """Finds the submissions again: the stretches of consecutive jobs that share what those do."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._id = self._job = self._jobspec = -1  # as of the last job that was read
        self._shared: tuple[object, ...] = ()

    def add(self, first: int, last: int) -> None:
        found: dict[int, tuple[object, ...]] = {}
        members: dict[int, list[int]] = {}
        numbers: list[int] = []
        rows = self._db.execute(_SHARED, (first, last))
        rows.row_factory = None
        for row in rows:
            job, jobspec, copy = row[:3]
            follows = job == self._job + 1  # Retention leaves holes.
            if jobspec != self._jobspec and not (follows and row[3:] == self._shared):
                self._id, follows = jobspec, False
            self._job, self._jobspec, self._shared = job, jobspec, row[3:]
            found[self._id] = self._id, job, *row[3:-1]
            if copy is not None:
                if not (follows and 0 < len(numbers) < _MEMBERS_A_ROW):
                    numbers = members[job] = []
                numbers.append(copy)
        self._db.executemany(_ADD_SUBMISSION, found.values())
        lists = map(msgspec.json.encode, members.values())
        sql = "INSERT INTO members (id, numbers) VALUES (?, ?)"
        self._db.executemany(sql, zip(members, lists, strict=True))
        for sql in _ADD_TAGS, _ADD_NESTING:
            self._db.execute(sql, (min(found),))


class _Grants:
    """Turns allocations into grants, and notes in the table `placed` which each attempt had."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._era, self._ids = db, -1, count()
        self._known: dict[_Grant, int] = {}
        self._split = lru_cache(_MOST_REMEMBERED)(_split)

    def add(self, first: int, last: int) -> None:
        new, placed = [], []
        rows = self._db.execute(
            "SELECT job, attempt, coalesce(deadline, 0), nslots, cores, gpus, placement, record"
            " FROM allocations WHERE job BETWEEN ? AND ? ORDER BY job, attempt",
            (first, last),
        )
        rows.row_factory = None
        for row in rows:
            if (era := row[0] >> _ERA_BITS) != self._era:
                self._era, self._ids, self._known = era, count(era << _ERA_BITS), {}
            is_narrow = row[6].count(b'"node":') == 1  # The others would fill the memory.
            grant, node, rank = (self._split if is_narrow else _split)(*row[3:])
            if (id := self._known.get(grant)) is None:
                new.append((id := next(self._ids), *grant))
                if node and len(self._known) < _MOST_REMEMBERED:
                    self._known[grant] = id
            placed.append((row[0], row[1], id, node, rank, row[2]))
            if len(new) == _MEMBERS_A_ROW:
                self._store(new)
        self._store(new)
        self._db.executemany("INSERT INTO placed VALUES (?, ?, ?, ?, ?, ?)", placed)

    def _store(self, grants: list[tuple[int, int, int, float, bytes, bytes]]) -> None:
        self._db.executemany("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?)", grants)
        grants.clear()


def _split(
    nslots: int, cores: int | None, gpus: float | None, placement: bytes, record: bytes
) -> tuple[_Grant, str, int | str]:
    """Return an allocation as a grant, with its node and rank, or with two empty strings."""
    entries = msgspec.json.decode(placement)
    if cores is None or gpus is None:
        # Format 1 kept no amounts. How large a part of its GPU a slice or a share was is lost.
        cores = sum(idset.decode_mask(entry["cores"]).bit_count() for entry in entries)
        gpus = sum(len(entry["gpus"]) + len(entry["mig"]) for entry in entries)
    node, rank = "", ""
    if len(entries) == 1:
        (entry,), stored = entries, msgspec.json.decode(record)
        if [names for names, _ in stored["nodes"]] == [[entry["node"]]]:
            node, rank = entry["node"], entry["rank"]
            entry["node"], entry["rank"], stored["nodes"][0][0] = "", 0, []
            placement, record = msgspec.json.encode(entries), msgspec.json.encode(stored)
    return (nslots, cores, gpus, placement, record), node, rank
