"""Routes that take jobspecs: submit, bulk and fit."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from pydantic import StringConstraints

from skerry.api.server import bodies
from skerry.api.server.auth import caller_of, require_right_to_urgency
from skerry.api.server.body_limits import Ration
from skerry.api.server.dependencies import body_example, daemon_of, decode, read_body, reply
from skerry.api.server.lookup import InstanceParameter, instance_meant
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec import jobid
from skerry.jobspec.errors import JobspecError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import NO_TIME_LIMIT
from skerry.scheduler.daemon import fitting, placement
from skerry.scheduler.daemon.admission import as_taken
from skerry.scheduler.daemon.job_view import view_of
from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY, MAX_URGENCY
from skerry.scheduler.model.submission import (
    Idempotency,
    JobFaultError,
    Submission,
    UnsatisfiableError,
)
from skerry.scheduler.queue.rules import NO_QUEUES
from skerry.scheduler.service import limits

router = make_router("submit")

KEY_LENGTH = 255

Urgency = Annotated[int, Query(ge=HOLD_URGENCY, le=MAX_URGENCY, description="0 holds the job")]
Tags = Annotated[
    Sequence[Annotated[str, StringConstraints(min_length=1, max_length=255)]], Query(max_length=32)
]
Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=KEY_LENGTH)]

_EXAMPLE = {"command": ["python", "train.py"], "cores": 4, "gpus": 1}
_MAX_WARNINGS = 20


@router.post("/v1/jobs", status_code=201, openapi_extra=body_example(_EXAMPLE))
async def submit(
    request: Request,
    urgency: Urgency = DEFAULT_URGENCY,
    tag: Tags = (),
    key: Key = None,
    instance: InstanceParameter = None,
) -> Response:
    """Submit a jobspec or its short form, in JSON or YAML. The reply comes once it is on disk."""
    body = await read_body(request)
    bulk = bodies.Bulk([await decode(body, bodies.read_jobspec)], None, pointer="")
    (job,) = await _submit(request, body, bulk, urgency, tag, key)
    location = {"Location": f"/v1/jobs/{jobid.encode(job)}"}
    return reply(view_of(daemon_of(request), job), 201, location)


@router.post(
    "/v1/jobs/bulk", status_code=201, openapi_extra=body_example({"jobspec": _EXAMPLE, "copies": 8})
)
async def submit_many(
    request: Request,
    urgency: Urgency = DEFAULT_URGENCY,
    tag: Tags = (),
    key: Key = None,
    instance: InstanceParameter = None,
) -> Response:
    """Submit a list of `jobspecs`, or `copies` of one `jobspec`: all of them, or none."""
    body = await read_body(request)
    bulk = await decode(body, bodies.read_bulk)
    ids = await _submit(request, body, bulk, urgency, tag, key)
    warnings = dict.fromkeys(fault for jobspec in bulk.jobspecs for fault in jobspec.warnings)
    if not daemon_of(request).core.scheduler.rules.queues and any(j.queue for j in bulk.jobspecs):
        warnings[NO_QUEUES] = None
    if NO_TIME_LIMIT in warnings and _all_get_a_limit(request, bulk.jobspecs):
        del warnings[NO_TIME_LIMIT]
    shown = [str(fault) for fault in warnings][:_MAX_WARNINGS]
    return reply({"ids": jobid.encode_all(ids), "warnings": shown}, 201)


@router.post("/v1/fit", openapi_extra=body_example({"jobspecs": [_EXAMPLE, _EXAMPLE]}))
async def fit(
    request: Request, urgency: Urgency = DEFAULT_URGENCY, instance: InstanceParameter = None
) -> Response:
    """Would these start now, if this were sent to `/v1/jobs/bulk`? Changes nothing."""
    bulk = await decode(await read_body(request), bodies.read_fit)
    daemon, parent = daemon_of(request), _instance_for(request, urgency)
    ties: dict[str, Any] = {"together": bulk.together, "max_running": bulk.max_running}
    submission = Submission(bulk.jobspecs, caller_of(request).user, urgency, parent=parent, **ties)
    try:
        trials = fitting.fit(daemon, submission, Ration(limits.FIT_SECONDS).check)
    except JobFaultError as error:
        raise _located(error, bulk) from None
    cluster = daemon.realm(parent).scheduler.resources.cluster
    results = [
        {
            "status": trial.status,
            "placement": trial.allocation
            and placement.describe(jobspec, trial.allocation, cluster),
            "reason": trial.reason,
        }
        for jobspec, trial in zip(bulk.jobspecs, trials, strict=True)
    ]
    return reply({"fits": all(trial.allocation for trial in trials), "results": results})


def _all_get_a_limit(request: Request, jobspecs: Sequence[Jobspec]) -> bool:
    """Of those that want a warning before it: from their queue, or from their instance."""
    roster, parent = daemon_of(request).core.table, instance_meant(request)
    realm = roster.instance(parent)
    by_queue = {each.queue: each for each in jobspecs if NO_TIME_LIMIT in each.warnings}
    return realm is None or not any(
        NO_TIME_LIMIT in as_taken(each, realm, roster.end_of(parent)).warnings
        for each in by_queue.values()
    )


def _instance_for(request: Request, urgency: int) -> int:
    """The instance that is meant, if the caller may have that urgency there."""
    parent = instance_meant(request)
    if urgency > DEFAULT_URGENCY:
        require_right_to_urgency(request, parent)
    return parent


def _located(error: JobFaultError, bulk: bodies.Bulk) -> JobspecError:
    return JobspecError.at(bulk.pointer.format(error.index) + error.pointer, str(error))


async def _submit(
    request: Request,
    body: bytes,
    bulk: bodies.Bulk,
    urgency: int,
    tags: Sequence[str],
    key: str | None,
) -> list[int]:
    parent = _instance_for(request, urgency)
    tags = list(dict.fromkeys(tags))
    if len(tags) * len(bulk.jobspecs) > limits.BULK_TAGS:
        raise ProblemError(422, f"tags times jobs may be {limits.BULK_TAGS:,} at most")
    idempotency = None
    if key:
        route = request.scope["path"] + (f" in {parent}" if parent else "")
        asked = repr((route, urgency, tags)).encode() + body
        idempotency = Idempotency(key, hashlib.sha256(asked).digest())
    caller = caller_of(request)
    submission = Submission(
        bulk.jobspecs,
        caller.user,
        urgency,
        tags,
        bulk.copies,
        idempotency,
        parent,
        bulk.together,
        bulk.max_running,
        caller.token,
    )
    try:
        return await daemon_of(request).submit(submission)
    except UnsatisfiableError as error:
        are_alike = bulk.jobspecs[0] is bulk.jobspecs[-1]
        which = "the job" if are_alike else f"the job at /jobspecs/{error.index}"
        detail = f"{'the group' if error.index is None else which} can never run here: {error}"
        raise ProblemError(422, detail, reason=error.reason, index=error.index) from None
    except JobFaultError as error:
        raise _located(error, bulk) from None
