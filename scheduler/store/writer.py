"""Writing jobs, and the core's other facts, to the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import assert_never

import msgspec
import orjson

from skerry.jobspec import idset
from skerry.scheduler.model import commands
from skerry.scheduler.model.job import Dependency, Job
from skerry.scheduler.model.submission import Submission
from skerry.scheduler.store import appends, codec
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.grants import NO_PLACE, Attempt, GrantTable, Placed
from skerry.scheduler.store.reader import STAGED
from skerry.scheduler.store.rows import FIRST, IN_SPANS, IS_ACTIVE, LAST, as_json, as_spans

_ROWS_A_STATEMENT = 100  # Old versions of SQLite bind 999 values at most.
_SMALL = 4096  # bytes, which are quicker to copy than to find an adapter for
_MEMBERS_A_ROW = 1000  # To read one member's values is to decode its whole row.

_SUBMISSION = "(?, ?, ?, ?, ?, ?, nullif(?, ''), ?, nullif(?, ''))"
_TEMPLATE = "(?, ?, ?, ?, ?, ?, nullif(?, ''), nullif(?, ''))"
_RUN = "jobs (id, more, jobspec, state, t_submit)"
# SQLite makes these rows faster than they can be bound one by one.
_ADD_RUNS = f"""
    INSERT INTO {_RUN} SELECT id, last - id, id,
    CASE WHEN json_extract(CAST(terms AS TEXT), '$.depends') THEN 'DEPEND' ELSE 'SCHED' END, ?
    FROM templates WHERE id BETWEEN ? AND ?
"""
_SET_RUN = f"REPLACE INTO {_RUN} VALUES (?, ?, ?, ?, ?)"
_ADD_NESTING = """
    INSERT INTO nesting SELECT :owner, :new UNION ALL SELECT owner, :new FROM nesting
    WHERE submission = (SELECT max(id) FROM submissions WHERE id <= :owner)
"""
_RUNS_WITH = f"""
    SELECT jobs.id, jobs.id + more, jobspec, state, t_submit, {FIRST}, {LAST} FROM {IN_SPANS}
    WHERE more ORDER BY 6
"""
_DISSOLVE_RUNS = f"""
    WITH RECURSIVE each(id, more, jobspec, state, t_submit) AS (
        SELECT id, more, jobspec, state, t_submit FROM jobs WHERE {IS_ACTIVE} AND more
        UNION ALL SELECT id + 1, more - 1, jobspec, state, t_submit FROM each WHERE more
    ) REPLACE INTO {_RUN} SELECT id, 0, jobspec, state, t_submit FROM each
"""
_AS_SUBMITTED = "SELECT urgency FROM submissions WHERE id <= jobs.id ORDER BY id DESC LIMIT 1"
_URGENCY = f"coalesce(urgency, ({_AS_SUBMITTED}))"
_CHANGE_JOB = f"""
    UPDATE jobs SET urgency = ?, duration = ?,
    unheld_urgency = coalesce(nullif({_URGENCY}, 0), unheld_urgency) WHERE id = ?
"""
_DOUBT_JOBS = f"UPDATE jobs SET unconfirmed = coalesce(unconfirmed, {_URGENCY}) WHERE {IS_ACTIVE}"
# Its place is given, or else in its job's row, unless no commit got through while it had one.
_ADD_ATTEMPT = """
    INSERT INTO attempts SELECT job, number, ?, ?, ?, ?, ?,
    coalesce(nullif(?, ''), grant), coalesce(nullif(?, ''), node), coalesce(nullif(?, ''), rank)
    FROM (SELECT ? AS job, ? AS number) LEFT JOIN jobs ON id = job AND attempt = number
"""
_SET_FAILURE = """
    INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (instance, job) DO UPDATE SET
    is_reaped = excluded.is_reaped, is_acknowledged = excluded.is_acknowledged
"""


class Writer:
    """Changes the store. Each method must be called inside `Database.transact`."""

    def __init__(self, connection: Database) -> None:
        self._db, self._grants = connection, GrantTable(connection)

    def set_setting(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def add_jobspecs(self, rows: Iterable[tuple[int, bytes, bytes]]) -> None:
        """Add jobspecs, each as an id, a summary and a document."""
        # sqlite3 searches for an adapter each time it binds bytes, but not for a bytearray.
        bound = ((id, bytearray(a), bytearray(b) if len(b) < _SMALL else b) for id, a, b in rows)
        self._insert("jobspecs", "(?, ?, ?)", bound)

    def add_templates(
        self, firsts: Iterable[tuple[Job, int, int]], kind_of: Callable[[Job], int]
    ) -> None:
        """Add what the jobs of each jobspec share, given the first, their number and submission."""
        rows, kinds = list[tuple[object, ...]](), dict[tuple[int, float | None, bool], int]()
        last, terms = None, tuple[str | bytes, ...]()
        for job, number, submission in firsts:
            if job.attributes is not last:
                last = job.attributes
                terms = last.queue or "", codec.encode_attributes(last) or ""
            key = id(job.request), job.exit_timeout, job.exit_on_error  # Hashing a request is slow.
            if (kind := kinds.get(key)) is None:
                kind = kinds[key] = kind_of(job)
            own = job.id, job.id + number - 1, submission, kind, job.duration, job.name
            rows.append(own + terms)
        self._insert("templates", _TEMPLATE, rows)

    def set_staged_ids(self, ids: range) -> None:
        """Note the ids whose jobspecs are stored ahead of their jobs."""
        self.set_setting(STAGED, f"{ids.start} {ids.stop}")

    def delete_staged(self, ids: range, most: int) -> None:
        """Delete the last so many of those jobspecs, if their jobs are not to be."""
        keys = {"templates": "id", "jobspecs": "id", "dependencies": "jobspec", "on_end": "job"}
        for table, key in keys.items():
            sql = f"DELETE FROM {table} WHERE {key} >= ? AND {key} < ?"
            self._db.execute(sql, (ids[-most:].start, ids.stop))
        self.set_staged_ids(ids[:-most])

    def add_jobs(self, batch: Sequence[tuple[Submission, Sequence[Job]]]) -> None:
        """Add the jobs of submissions, after their templates. Their ids must be in order."""
        submissions = []
        for submission, jobs in batch:
            first, tags, token = jobs[0].id, submission.tags, submission.token
            submissions.append(
                (
                    *(first, jobs[-1].id, *submission.user, submission.urgency, submission.parent),
                    "" if token is None else token,
                    1 if submission.copies else 0,
                    as_json(tags) if tags else "",
                )
            )
            self._add_extras(submission, first, len(jobs))
        self._insert("submissions", _SUBMISSION, submissions)
        for t_submit, at_once in groupby(batch, key=lambda each: each[1][0].t_submit):
            lists = [jobs for _, jobs in at_once]
            self._db.execute(_ADD_RUNS, (t_submit, lists[0][0].id, lists[-1][-1].id))

    def _insert(self, table: str, marks: str, rows: Iterable[tuple[object, ...]]) -> None:
        """Insert rows, many to a statement, which halves their cost."""
        sql, rest = f"INSERT INTO {table} VALUES {marks}", iter(rows)
        while len(some := list(islice(rest, _ROWS_A_STATEMENT))) == _ROWS_A_STATEMENT:
            self._db.execute(sql + f", {marks}" * (len(some) - 1), list(chain.from_iterable(some)))
        self._db.executemany(sql, some)

    def _add_extras(self, submission: Submission, first: int, count: int) -> None:
        """Add the rows that only some submissions have."""
        many = self._db.executemany
        if submission.tags:
            many("INSERT INTO tags VALUES (?, ?)", [(tag, first) for tag in submission.tags])
        if submission.parent:
            self._db.execute(_ADD_NESTING, {"owner": submission.parent, "new": first})
        if numbers := submission.copies:
            members = (
                (first + at, msgspec.json.encode(list(numbers[at : at + _MEMBERS_A_ROW])))
                for at in range(0, count, _MEMBERS_A_ROW)
            )
            many("INSERT INTO members (id, numbers) VALUES (?, ?)", members)
        if submission.idempotency:
            row = first, submission.user.name, *submission.idempotency, count
            self._db.execute("INSERT INTO idempotency VALUES (?, ?, ?, ?, ?)", row)

    def add_dependencies(self, by_jobspec: Mapping[int, Sequence[Dependency]]) -> None:
        rows = ((id, msgspec.json.encode(listed)) for id, listed in by_jobspec.items())
        self._insert("dependencies", "(?, ?, 0)", rows)

    def add_on_end(self, job: int, first: int, count: int) -> None:
        """Note that an on-end job waits for so many jobs, from that one on."""
        self._db.execute("INSERT INTO on_end VALUES (?, ?, ?, 0)", (job, first, first + count - 1))

    def update_jobs(
        self,
        records: Sequence[commands.Record],
        placed: dict[Attempt, Placed],
        ended: Iterable[commands.RecordAttempt],
    ) -> None:
        """Store how jobs stand, what attempts have been granted, and which were not the last."""
        place_of = self._grants.intern(placed).get
        for each in ended:  # before their jobs' rows move on
            attempt, reason = (each.job, each.attempt), orjson.dumps(each.reason)
            outcome = each.t_run, each.t_end, each.status, str(each.result), reason
            self._db.execute(_ADD_ATTEMPT, (*outcome, *place_of(attempt, NO_PLACE), *attempt))
        started, others, logged = [], [], {}
        for record in records:
            job = record.job
            place = place_of((job.id, job.attempt), NO_PLACE)
            if place[1] and codec.is_uneventful(job):
                started.append(codec.encode_placed(job, record.memo, place))
            else:
                others.append(codec.encode_progress(job, record.memo, place))
            if record.entries:
                logged[job.id] = record.entries
        rest = self._rest_of_runs(sorted([record.job.id for record in records]))
        # The rest comes last, so that the others are mostly added at the end, and split no page.
        for sql, rows in (
            (codec.SET_PLACED, started),
            (codec.SET_PROGRESS, others),
            (_SET_RUN, rest),
        ):
            if rows:
                self._db.executemany(sql, rows)
        if logged:
            appends.add(self._db, logged)

    def split_runs(self, jobs: Sequence[int]) -> None:
        """Give each of these sorted jobs a row of its own."""
        rows = self._rest_of_runs(jobs)
        found = self._db.execute(_RUNS_WITH, {"spans": as_spans(idset.runs(jobs))})
        for _, _, *shared, first, last in found:
            rows += ((job, 0, *shared) for job in range(first, last + 1))
        self._db.executemany(_SET_RUN, rows)

    def _rest_of_runs(self, jobs: Sequence[int]) -> list[tuple[object, ...]]:
        """Return rows for what is left of the runs that these jobs are in, without them."""
        rest: list[tuple[object, ...]] = []
        found = self._db.execute(_RUNS_WITH, {"spans": as_spans(idset.runs(jobs))})
        for (start, end, *shared), cuts in groupby(found, key=itemgetter(slice(5))):
            for *_, first, last in (*cuts, (end + 1, end + 1)):
                if start < first:
                    rest.append((start, first - 1 - start, *shared))
                start = last + 1
        return rest

    def apply(self, fact: commands.SimpleFact) -> None:
        """Store a fact. One about a job must come after that job's `Record`."""
        execute = self._db.execute
        match fact:
            case commands.RecordUse(user, at, used):
                execute("REPLACE INTO recent_use VALUES (?, ?, ?)", (user, at, used))
            case commands.RecordChange(job, urgency, duration):
                execute(_CHANGE_JOB, (urgency, duration, job))
            case commands.RecordAttempt(job):
                sql = "UPDATE jobs SET retried = ?, ports = NULL WHERE id = ?"
                execute(sql, (fact.retried, job))
            case commands.RecordPorts(job, node, ports):
                where = {name: {"node": node, "port": port} for name, port in ports.items()}
                execute("UPDATE jobs SET ports = ? WHERE id = ?", (orjson.dumps(where), job))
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
        self._db.execute(_DISSOLVE_RUNS)
        self._db.execute(_DOUBT_JOBS)
        self._db.execute("UPDATE tokens SET standing = 'unconfirmed' WHERE standing = 'on'")

    def set_unconfirmed(self, job: int, urgency: int | None) -> None:
        """Set the urgency that a restored job gets once it is confirmed; None confirms it."""
        self._db.execute("UPDATE jobs SET unconfirmed = ? WHERE id = ?", (urgency, job))
