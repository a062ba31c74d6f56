"""What the store says about jobs: typed records, and how each is made from its row."""

import sqlite3
from math import inf
from typing import NamedTuple

import orjson

from skerry.jobspec import jobid
from skerry.scheduler.model.job import JobAttributes, exit_code, expiration
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.views.jobs import (
    AttemptView,
    PublicJobFields,
    ResultName,
    StateName,
    UsageView,
)
from skerry.scheduler.store.codec import decode_attributes

# Few jobs have warnings, and only of those is the summary fetched.
WARNING_COLUMNS = """notes, (
    SELECT summary FROM jobspecs
    WHERE jobspecs.id = jobs.jobspec AND NOT instr(CAST(summary AS TEXT), '"warnings":[]')
) AS warned"""

JOB_COLUMNS = """
    jobs.id, jobspec, uid, tags, notes, duration, urgency, unheld_urgency, unconfirmed, state,
    jobs.attempt, t_submit, t_run, t_inactive, result, status, reason, usage,
    summary, nslots, placement, deadline, user, name, parent, queue, terms
"""

_UNKNOWN_USAGE = UsageView(
    cpu_seconds=None, peak_memory=None, gpu_utilisation=None, peak_gpu_memory=None
)


class JobRecord(NamedTuple):
    """A job as of the last commit, with its present allocation if it has one."""

    id: int
    user: str
    parent: int  # the job that owns its instance; 0 at the top
    state: StateName
    public: PublicJobFields  # what anyone may see of it
    uid: int
    attributes: JobAttributes
    jobspec_id: int
    command: list[str]  # shortened if it is long
    is_redirected: bool  # whether its stdout or its stderr goes to a file of the user's
    warnings: list[str]
    unheld_urgency: int | None  # the last that it had above 0, once it has been changed
    unconfirmed: int | None  # from a restore until it is confirmed: the urgency that it then gets
    ending: Reason | None  # why it ends badly, from when that is decided
    nslots: int | None


class JobStatus(NamedTuple):
    """As much of a `JobRecord` as says how the job stands. It is far cheaper to read."""

    id: int
    user: str
    parent: int
    state: StateName
    result: ResultName | None
    exit_code: int | None
    warnings: list[str]


def job_record(row: sqlite3.Row) -> JobRecord:
    """Decode a row of `JOB_COLUMNS`. Finding each by its name would take most of the time."""
    id, jobspec_id, uid, tags, notes, duration, urgency, unheld_urgency, unconfirmed = row[:9]
    state, attempt, t_submit, t_run, t_inactive, result, status, reason, usage = row[9:18]
    summary, nslots, deadline = orjson.loads(row[18]), row[19], row[21]
    placement, attributes = orjson.loads(row[20] or "[]"), decode_attributes(*row[22:])
    public: PublicJobFields = {
        "id": jobid.encode(id),
        "name": attributes.name,
        "user": attributes.user,
        "state": state,
        "result": result if state == "INACTIVE" else None,
        "exit_code": _exit_code(status) if state == "INACTIVE" else None,
        "t_submit": t_submit,
        "t_run": t_run,
        "t_inactive": t_inactive,
        "expiration": expiration(t_run, duration, deadline or inf),
        "placement": placement,
        "nnodes": len(placement) or None,
        "ntasks": sum([entry["tasks"] for entry in placement]) or None,
        "duration": duration,
        "urgency": urgency,
        "tags": orjson.loads(tags) if tags else [],
        "usage": _UNKNOWN_USAGE | orjson.loads(usage) if usage else _UNKNOWN_USAGE,
        "instance": jobid.encode(attributes.parent) if attributes.parent else None,
        "nested": attributes.nested,
        "queue": attributes.queue,
        "group": jobid.encode(attributes.submission_id) if attributes.together else None,
        "attempt": attempt,
    }
    return JobRecord(
        id=id,
        user=attributes.user,
        parent=attributes.parent,
        state=state,
        public=public,
        uid=uid,
        attributes=attributes,
        jobspec_id=jobspec_id,
        command=summary["command"],
        is_redirected=summary["redirected"],
        warnings=summary["warnings"] + orjson.loads(notes) if notes else summary["warnings"],
        unheld_urgency=unheld_urgency,
        unconfirmed=unconfirmed,
        # A job that runs on after losing output has a reason in store, but no result yet.
        ending=orjson.loads(reason) if reason and result else None,
        nslots=nslots,
    )


def job_status(row: sqlite3.Row) -> JobStatus:
    """Decode a row that has the columns of a `JobStatus`, with `WARNING_COLUMNS` last."""
    id, user, parent, state, result, status, notes, warned = row
    warnings = warnings_of(row) if notes or warned else []
    if state != "INACTIVE":
        return JobStatus(id, user, parent or 0, state, None, None, warnings)
    return JobStatus(id, user, parent or 0, state, result, _exit_code(status), warnings)


def attempt_view(row: sqlite3.Row) -> AttemptView:
    """Decode a row of `attempts` that is joined with its allocation."""
    return {
        "attempt": row["attempt"],
        "t_run": row["t_run"],
        "t_end": row["t_end"],
        "result": row["result"],
        "exit_code": _exit_code(row["status"]),
        "reason": orjson.loads(row["reason"]),
        "placement": orjson.loads(row["placement"] or "[]"),
    }


def warnings_of(row: sqlite3.Row) -> list[str]:
    """Return the warnings in a row that has `WARNING_COLUMNS`."""
    at_submission = orjson.loads(row["warned"])["warnings"] if row["warned"] else []
    return [*at_submission, *orjson.loads(row["notes"] or "[]")]


def _exit_code(status: int | None) -> int | None:
    return None if status is None else exit_code(status)
