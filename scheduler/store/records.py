"""What the store says about jobs: typed records, and how each is made from its row."""

import sqlite3
from math import inf
from typing import NamedTuple

import msgspec
import orjson

from skerry.jobspec import jobid
from skerry.scheduler.model.job import JobAttributes, exit_code, expiration
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.views.jobs import PublicJobFields, ResultName, StateName, UsageView
from skerry.scheduler.store.codec import decode_attributes

STATUS_COLUMNS = """
    jobs.id, user, coalesce(jobs.parent, 0), state, CASE state WHEN 'INACTIVE' THEN result END,
    CASE state WHEN 'INACTIVE' THEN status END, jobspec, notes
"""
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


class JobStatus(msgspec.Struct, gc=False):
    """How a job stands: a row of `STATUS_COLUMNS` as it is, since a request may read millions."""

    id: int
    user: str
    parent: int
    state: StateName
    result: ResultName | None
    status: int | None  # as `wait` gives it
    jobspec_id: int
    notes: bytes | None  # the warnings that it has had since its submission, as JSON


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
        "exit_code": status and exit_code(status) if state == "INACTIVE" else None,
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
