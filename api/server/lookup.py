"""Finding the job or node that a path names, and deciding what the caller may see of it."""

import sqlite3
from typing import Annotated, Any

from fastapi import Query, Request

from skerry.api.server.auth import CHALLENGE, CONFINED, caller_of, may_leave_instance
from skerry.api.server.dependencies import daemon_of
from skerry.api.server.problems import ProblemError
from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote
from skerry.scheduler.daemon.job_view import view
from skerry.scheduler.store.codec import attributes_of

# What anyone who may list jobs sees of another's. A field that is not named here is null for them.
_PUBLIC_FIELDS = {
    *("id", "name", "user", "state", "result", "exit_code", "urgency", "tags", "duration"),
    *("t_submit", "t_run", "t_inactive", "expiration", "placement", "nnodes", "ntasks", "usage"),
    *("instance", "nested", "queue", "group", "attempt"),
}
# Other endings quote the job's command or its paths.
_PUBLIC_ENDINGS = {"exit", "signal", "cancel", "timeout", "dependency", "group", "node_lost"}


# Read by `instance_meant`; a route takes it so that it is documented, and not refused.
InstanceParameter = Annotated[
    str | None, Query(description="A job, to mean its nested instance instead of the caller's")
]


def any_job(request: Request, id: str) -> sqlite3.Row:
    try:
        row = daemon_of(request).reader.job(jobid.decode(id))
    except FormatError as error:
        raise ProblemError(404, str(error)) from None
    if row is None:
        raise ProblemError(404, f"there is no job {quote(id)}")
    if not _may_reach(request, row):
        raise ProblemError(403, CONFINED)
    return row


def may_see_inside(request: Request, row: sqlite3.Row) -> bool:
    """Whether the job is the caller's to read and to cancel."""
    return caller_of(request).may_see_inside(row["user"]) and _may_reach(request, row)


def _may_reach(request: Request, row: sqlite3.Row) -> bool:
    caller = caller_of(request)
    if not caller.job or caller.token is None or row["id"] == caller.job:
        return True
    own = caller.instance
    if own and (own in (row["id"], row["parent"]) or own in path_to(request, row["parent"])):
        return True
    return may_leave_instance(request)


def owned_job(request: Request, id: str) -> sqlite3.Row:
    """The job, if the caller is its owner or an admin."""
    row, caller = any_job(request, id), caller_of(request)
    if not caller.may_see_inside(row["user"]):
        job = jobid.encode(row["id"])
        raise ProblemError(403, f"job {job} belongs to {row['user']}; ask them or an admin")
    return row


def instance_meant(request: Request) -> int:
    """The job that owns the instance which the request is about; 0 for the top."""
    caller = request.scope["state"]["caller"]  # None for the open listing of resources
    own: int = caller.instance if caller else 0
    if caller and caller.job and not own and not may_leave_instance(request):
        raise ProblemError(403, CONFINED)
    named = request.query_params.get("instance") if request.scope["query_string"] else None
    if named is None:
        return own
    if caller is None:
        raise ProblemError(401, "asking about a job's instance needs a token", CHALLENGE)
    is_reading = request.method == "GET"
    row = any_job(request, named) if is_reading else owned_job(request, named)
    if not attributes_of(row).nested:
        raise ProblemError(409, f"job {quote(named)} has no instance; `skerry batch` gives it one")
    if own and own not in path_to(request, row["id"]):
        raise ProblemError(
            403, f"job {quote(named)} is outside the instance that this token is for"
        )
    return int(row["id"])


def path_to(request: Request, owner: int) -> list[int]:
    """The owners of the instances from the top down to this one's."""
    path = []
    while owner:
        path.append(owner)
        owner = daemon_of(request).reader.parent_of(owner)
    return path[::-1]


def node_rank(request: Request, name: str) -> int:
    rank = daemon_of(request).cluster.rank_of(name)
    if rank is None:
        raise ProblemError(404, f"there is no node {quote(name)}; /v1/resources lists them")
    return rank


def visible_view(request: Request, row: sqlite3.Row, *, in_haste: bool = False) -> dict[str, Any]:
    """The job as this caller may see it."""
    job = view(daemon_of(request), row, in_haste=in_haste)
    if may_see_inside(request, row):
        return job
    reason = job["reason"]
    if reason and row["result"] and reason["code"] not in _PUBLIC_ENDINGS:
        reason = {"code": reason["code"], "message": "only its owner or an admin may see why"}
    shown = {field: value if field in _PUBLIC_FIELDS else None for field, value in job.items()}
    return shown | {"reason": reason, "warnings": []}
