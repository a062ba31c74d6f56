"""Finding the job or node that a path names, and deciding what the caller may see of it."""

from typing import Annotated

from fastapi import Query, Request

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import daemon_of, instance_of
from skerry.api.server.problems import ProblemError
from skerry.jobspec.wording import quote
from skerry.scheduler.service.lookup import Lookup, OwnedJob
from skerry.scheduler.store.records import JobRecord

# Read by `instance_meant`; a route takes it so that it is documented, and not refused.
InstanceParameter = Annotated[
    str | None, Query(description="A job, to mean its nested instance instead of the caller's")
]


def any_job(request: Request, id: str) -> JobRecord:
    return _lookup(request).any_job(caller_of(request), id)


def may_see_inside(request: Request, row: OwnedJob) -> bool:
    return _lookup(request).may_see_inside(caller_of(request), row)


def owned_job(request: Request, id: str) -> JobRecord:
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
