"""A job, to and from its row.

The keys and the defaults here are part of the stored format, and do not follow the model's.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from math import inf

import orjson

from skerry.jobspec import idset
from skerry.jobspec.model import Jobspec, Request, Retry
from skerry.scheduler.model.job import (
    NO_MEMO,
    PLAIN_ATTRIBUTES,
    Demands,
    Job,
    JobAttributes,
    JobSnapshot,
    JobState,
    Memo,
    Result,
    SharedFile,
)

# An empty string stands for NULL, since sqlite3 searches for an adapter each time it binds None.
UPDATE_PROGRESS = """
    UPDATE jobs SET state = ?, attempt = ?, started = ?, open_ranks = nullif(?, ''),
    t_run = nullif(?, ''), t_inactive = nullif(?, ''), status = nullif(?, ''),
    result = nullif(?, ''), reason = nullif(?, ''), notes = nullif(?, ''), usage = nullif(?, ''),
    memo = nullif(?, '') WHERE id = ?
"""
# The column `terms` holds what has no column of its own, unless it has this value.
_DEFAULTS: dict[str, object] = {
    "nested": False,
    "depends": False,
    "retry": (0, ("failure", "node-loss"), 1.0),
    "preemptible_after": None,
    "call": 0,
    "max_running": 0,
    "together": None,
    "grace": None,
    "waits": False,
    "shared_files": [],
}


@lru_cache(maxsize=1024)
def encode_attributes(attributes: JobAttributes) -> bytes | None:
    """Return the value of the column `terms`. It is None for most jobs."""
    fields = {
        "nested": attributes.nested,
        "depends": attributes.depends,
        "retry": (attributes.retry.times, attributes.retry.on, attributes.retry.delay),
        "preemptible_after": attributes.preemptible_after,
        "call": attributes.submission_id,
        "max_running": attributes.max_running,
        "together": attributes.together,
        "grace": attributes.grace,
        "waits": attributes.waits,
        "shared_files": [(file.stream, file.number, file.jobs) for file in attributes.shared_files],
    }
    unusual = {key: value for key, value in fields.items() if value != _DEFAULTS[key]}
    return orjson.dumps(unusual) if unusual else None


def attributes_of(row: sqlite3.Row) -> JobAttributes:
    """Decode the attributes in a row of `jobs`. Equal ones mostly share an object."""
    return decode_attributes(row["user"], row["name"], row["parent"], row["queue"], row["terms"])


@lru_cache(maxsize=1024)
def decode_attributes(
    user: str, name: str, parent: int | None, queue: str | None, terms: bytes | None
) -> JobAttributes:
    """Decode the attributes in these columns of `jobs`."""
    if terms is None:
        return PLAIN_ATTRIBUTES._replace(user=user, name=name, parent=parent or 0, queue=queue)
    fields = _DEFAULTS | orjson.loads(terms)
    times, on, *delay = fields["retry"]  # Format 2 has no delay.
    files = [SharedFile(stream=s, number=n, jobs=jobs) for s, n, jobs in fields["shared_files"]]
    return JobAttributes(
        user=user,
        name=name,
        parent=parent or 0,
        queue=queue,
        nested=fields["nested"],
        depends=fields["depends"],
        retry=Retry(times=times, on=tuple(on), delay=delay[0] if delay else 1.0),
        preemptible_after=fields["preemptible_after"],
        submission_id=fields["call"],
        max_running=fields["max_running"],
        together=fields["together"],
        grace=fields["grace"],
        waits=fields["waits"],
        shared_files=tuple(files),
    )


def encode_progress(job: JobSnapshot, memo: Memo) -> tuple[object, ...]:
    """Return the values for `UPDATE_PROGRESS`."""
    ranks = job.open_ranks
    return (
        str(job.state),
        job.attempt,
        int(job.started),
        str(*ranks) if len(ranks) == 1 else idset.encode(ranks),
        "" if job.t_run is None else job.t_run,
        "" if job.t_inactive is None else job.t_inactive,
        "" if job.status is None else job.status,
        str(job.result or ""),
        orjson.dumps(job.reason) if job.reason else "",
        orjson.dumps(job.notes) if job.notes else "",
        orjson.dumps(job.usage) if job.usage else "",
        "" if memo == NO_MEMO else _encode_memo(memo, job.t_submit),
        job.id,
    )


def _encode_memo(memo: Memo, t_submit: float) -> bytes:
    """Time count from the job's submission, so that they follow a step of the clock with it."""
    end = memo.expected_end - t_submit  # JSON has null for math.inf.
    exit_due = None if memo.exit_due is None else memo.exit_due - t_submit
    demands = memo.demands and (memo.demands.made, memo.demands.next_at - t_submit)
    return orjson.dumps((end, exit_due, memo.culprit, memo.is_yielding, memo.is_closed, demands))


def _decode_memo(stored: bytes, t_submit: float) -> Memo:
    end, exit_due, culprit, is_yielding, is_closed, demands = orjson.loads(stored)
    return Memo(
        expected_end=inf if end is None else t_submit + end,
        exit_due=None if exit_due is None else t_submit + exit_due,
        culprit=culprit,
        is_yielding=is_yielding,
        is_closed=is_closed,
        demands=demands and Demands(made=demands[0], next_at=t_submit + demands[1]),
    )


def decode_jobs(
    rows: Iterable[sqlite3.Row], jobspec_of: Callable[[int], Jobspec]
) -> Iterator[tuple[Job, Memo | None]]:
    """Decode active jobs, without their dependencies. Only one jobspec of each kind is parsed."""
    kinds: dict[int, tuple[Request, float | None, bool]] = {}
    states = {str(state): state for state in JobState}
    for row in rows:
        if row["kind"] not in kinds:
            jobspec = jobspec_of(row["jobspec"])
            shell = jobspec.shell
            kinds[row["kind"]] = jobspec.request, shell.exit_timeout, shell.exit_on_error
        request, exit_timeout, exit_on_error = kinds[row["kind"]]
        job = Job(
            id=row["id"],
            request=request,
            duration=row["duration"],
            t_submit=row["t_submit"],
            urgency=row["urgency"],
            uid=row["uid"],
            copy=row["copy"],
            jobspec_id=row["jobspec"],
            exit_timeout=exit_timeout,
            exit_on_error=exit_on_error,
            t_logged=row["t_run"] or row["t_submit"],
            attributes=attributes_of(row),
            dependencies=(),
            state=states[row["state"]],
            is_restored=row["unconfirmed"] is not None,
        )
        if row["attempt"]:
            _decode_progress(job, row)
        yield job, row["memo"] and _decode_memo(row["memo"], job.t_submit)


def _decode_progress(job: Job, row: sqlite3.Row) -> None:
    job.attempt, job.retried = row["attempt"], row["retried"]
    job.started, job.has_started = bool(row["started"]), bool(row["has_started"])
    job.t_run, job.status = row["t_run"], row["status"]
    job.result = row["result"] and Result(row["result"])
    job.reason = row["reason"] and orjson.loads(row["reason"])
    job.notes = tuple(orjson.loads(row["notes"] or "[]"))
    job.usage = row["usage"] and orjson.loads(row["usage"])
    if row["record"] is not None:
        job.record = orjson.loads(row["record"])
        job.open_ranks = set(idset.decode(row["open_ranks"] or ""))
        job.deadline = row["deadline"] or inf
