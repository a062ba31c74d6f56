"""Finding the job or node that a path names, and deciding what the caller may see of it."""

import sqlite3
from typing import Any

from fastapi import Request

from skerry.api.server.auth import caller_of
from skerry.api.server.exchange import daemon_of
from skerry.api.server.problems import ProblemError
from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote
from skerry.scheduler.job_view import view

# What anyone who may list jobs sees of another's. A field that is not named here is null for them.
_PUBLIC_FIELDS = {
    *("id", "name", "user", "state", "result", "exit_code", "urgency", "tags", "duration"),
    *("t_submit", "t_run", "t_inactive", "expiration", "placement", "nnodes", "ntasks", "usage"),
}
# Other endings quote the job's command or its paths.
_PUBLIC_ENDINGS = {"exit", "signal", "cancel", "timeout"}


def any_job(request: Request, id: str) -> sqlite3.Row:
    try:
        row = daemon_of(request).reader.job(jobid.decode(id))
    except FormatError as error:
        raise ProblemError(404, str(error)) from None
    if row is None:
        raise ProblemError(404, f"there is no job {quote(id)}")
    return row


def owned_job(request: Request, id: str) -> sqlite3.Row:
    """The job, if the caller is its owner or an admin."""
    row, caller = any_job(request, id), caller_of(request)
    if not caller.may_see_inside(row["user"]):
        job = jobid.encode(row["id"])
        raise ProblemError(403, f"job {job} belongs to {row['user']}; ask them or an admin")
    return row


def instance_meant(request: Request) -> int:
    """The job that owns the instance which the request is about; 0 for the top."""
    return 0


def node_rank(request: Request, name: str) -> int:
    rank = daemon_of(request).cluster.rank_of(name)
    if rank is None:
        raise ProblemError(404, f"there is no node {quote(name)}; /v1/resources lists them")
    return rank


def visible_view(request: Request, row: sqlite3.Row, *, in_haste: bool = False) -> dict[str, Any]:
    """The job as this caller may see it."""
    job = view(daemon_of(request), row, in_haste=in_haste)
    if caller_of(request).may_see_inside(row["user"]):
        return job
    reason = job["reason"]
    if reason and row["result"] and reason["code"] not in _PUBLIC_ENDINGS:
        reason = {"code": reason["code"], "message": "only its owner or an admin may see why"}
    shown = {field: value if field in _PUBLIC_FIELDS else None for field, value in job.items()}
    return shown | {"reason": reason, "warnings": []}
