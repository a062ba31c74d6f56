"""The failures that an instance remembers for its script, and which of them it has dealt with."""

from fastapi import Request, Response

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import body_example, daemon_of, decode, read_body, reply
from skerry.api.server.lookup import (
    InstanceParameter,
    instance_meant,
    owned_job,
    visible_view,
)
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.api.server.selection import read_ids
from skerry.jobspec import jobid
from skerry.scheduler.model.events import FailuresReaped
from skerry.scheduler.model.job import JobState

router = make_router("jobs", "/v1")


@router.get("/instance/failures")
async def list_failures(request: Request, instance: InstanceParameter = None) -> Response:
    """The jobs of a nested or private instance that did not complete. Null in a shared one.

    Those that its script has canceled are left out.
    """
    owner = instance_meant(request)
    if owner:
        owned_job(request, jobid.encode(owner))
    realm = daemon_of(request).realm(owner)
    if realm.is_closed:
        raise ProblemError(409, "the instance is ending")
    if realm.failures is None:
        return reply({"failures": None})
    failures = [
        {
            "id": jobid.encode(each.job),
            "name": each.name,
            "result": each.result,
            "exit_code": each.exit_code,
            "message": each.message,
            "reaped": each.is_reaped,
            "acknowledged": each.is_acknowledged,
        }
        for each in realm.failures.values()
    ]
    return reply({"failures": failures})


@router.post("/instance/failures/reap", openapi_extra=body_example({"ids": ["f2B7xYz"]}))
async def reap(request: Request) -> Response:
    """Say that the caller has waited for these `ids`, so that they do not fail its script.

    It counts only from an instance's script, or from a job of that instance.
    """
    ids = await decode(await read_body(request), read_ids)
    if (instance := caller_of(request).within) is not None:
        await daemon_of(request).apply(FailuresReaped(instance, ids))
    return reply({})


@router.post("/jobs/{id}/acknowledge")
async def acknowledge(request: Request, id: str) -> Response:
    """Keep an ended job from failing its instance's script, or a later `wait --all` there."""
    row = owned_job(request, id)
    if row["state"] != JobState.INACTIVE:
        raise ProblemError(409, f"job {jobid.encode(row['id'])} has not ended")
    await daemon_of(request).apply(FailuresReaped(row["parent"] or 0, [row["id"]], True))
    return reply(visible_view(request, row))
