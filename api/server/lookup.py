"""Finding the job or node that a path names, and deciding what the caller may see of it."""

import sqlite3
from typing import Annotated, Any

from fastapi import Query, Request

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import daemon_of, instance_of
from skerry.api.server.problems import ProblemError
from skerry.jobspec.wording import quote
from skerry.scheduler.daemon.job_view import view
from skerry.scheduler.service.lookup import Lookup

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
    return _lookup(request).any_job(caller_of(request), id)


def may_see_inside(request: Request, row: sqlite3.Row) -> bool:
    return _lookup(request).may_see_inside(caller_of(request), row)


def owned_job(request: Request, id: str) -> sqlite3.Row:
    return _lookup(request).owned_job(caller_of(request), id)


def instance_meant(request: Request) -> int:
    named = request.query_params.get("instance") if request.scope["query_string"] else None
    return _lookup(request).instance(caller_of(request), named, owned=request.method != "GET")


def path_to(request: Request, owner: int) -> list[int]:
    return _lookup(request).path_to(owner)


def _lookup(request: Request) -> Lookup:
    return instance_of(request).services.lookup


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
