"""Routes about jobs that exist: list, show, wait, cancel, and their documents and output."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import orjson
from fastapi import Query, Request, Response

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import Flag, daemon_of, instance_of, reply
from skerry.api.server.lookup import (
    InstanceParameter,
    any_job,
    instance_meant,
    owned_job,
    visible_view,
)
from skerry.api.server.output import stream_output
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec import jobid
from skerry.jobspec.wording import quote, suggestion
from skerry.scheduler.daemon import placement
from skerry.scheduler.daemon.job_view import attempts, view
from skerry.scheduler.model.events import JobCanceled
from skerry.scheduler.model.job import JobState
from skerry.scheduler.node.launch.output import kept_path
from skerry.scheduler.store.reader import STATE_FILTERS, JobQuery

router = make_router("jobs", "/v1/jobs")

MAX_PAGE = 1000
_EXPLAINING_SECONDS = 0.25  # of one listing, during which nothing else is answered
MAX_WAIT_SECONDS = 3600

# Each may be repeated, or hold several values separated by commas.
Several = Annotated[Sequence[str], Query(max_length=MAX_PAGE)]


@router.get("")
async def list_jobs(
    request: Request,
    state: Several = (),
    id: Several = (),
    name: str | None = None,
    tag: str | None = None,
    user: str | None = None,
    limit: Annotated[int, Query(ge=1)] = 100,
    cursor: str | None = None,
    queue: str | None = None,
    instance: InstanceParameter = None,
    tree: Flag = False,
) -> Response:
    """Newest first, at most 1,000 a page. Pass the reply's `next` as `cursor` for more.

    Jobs of nested instances are listed only with `tree`, or by `id`.
    """
    daemon = daemon_of(request)
    limit = min(limit, MAX_PAGE)
    query = JobQuery(
        limit=limit + 1,
        states=list({_state_filter(value): None for value in _split(state)}),
        ids=[jobid.decode(value) for value in _split(id)],
        name=name,
        tag=tag,
        user=user,
        before=jobid.decode(cursor) if cursor else None,
        queue=queue,
        parent=None if id else instance_meant(request),
        tree=tree,
    )
    rows = daemon.reader.jobs(query)
    late = time.thread_time() + _EXPLAINING_SECONDS
    jobs = [visible_view(request, row, in_haste=time.thread_time() > late) for row in rows[:limit]]
    next_cursor = jobs[-1]["id"] if len(rows) > limit else None
    return reply({"jobs": jobs, "next": next_cursor, "rehearsal": instance_of(request).rehearsal})


@router.get("/{id}")
async def show(
    request: Request, id: str, wait: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0
) -> Response:
    """With `wait`, the reply comes when the job is inactive, or after that many seconds."""
    row = any_job(request, id)
    if wait and row["state"] != JobState.INACTIVE:
        await _wait_while_connected(request, row["id"], min(wait, MAX_WAIT_SECONDS))
        row = any_job(request, id)
    if row["state"] == JobState.INACTIVE:
        await daemon_of(request).launcher.reason_lines.settled([row["id"]])
    return reply(visible_view(request, row))


@router.post("/{id}/cancel")
async def cancel(request: Request, id: str) -> Response:
    """SIGTERM, then SIGKILL. Harmless if the job has ended."""
    job, caller = owned_job(request, id)["id"], caller_of(request)
    name, uid = caller.user
    await daemon_of(request).apply(JobCanceled(job, time.time(), uid, name, caller.within))
    return reply(visible_view(request, any_job(request, id)))


@router.get("/{id}/jobspec")
async def show_jobspec(request: Request, id: str) -> Response:
    document = daemon_of(request).reader.document(owned_job(request, id)["jobspec"])
    return Response(document, media_type="application/json")


@router.get("/{id}/R")
async def show_r(request: Request, id: str) -> Response:
    """What the job was granted, as Flux's R version 1."""
    row = any_job(request, id)
    job = view(daemon_of(request), row)
    if row["placement"] is None:
        raise ProblemError(404, f"job {job['id']} has no R: it has not been granted resources")
    granted = orjson.loads(row["placement"])
    return reply(placement.to_r(granted, row["nslots"], job["t_run"], job["expiration"]))


@router.get("/{id}/attempts")
async def show_attempts(request: Request, id: str) -> Response:
    """Each time that the job ran, oldest first."""
    return reply({"attempts": attempts(daemon_of(request), owned_job(request, id))})


@router.get("/{id}/eventlog")
async def show_eventlog(request: Request, id: str) -> Response:
    """Flux's event log: one JSON object a line."""
    lines = daemon_of(request).reader.eventlog(owned_job(request, id)["id"])
    return Response(lines, media_type="application/x-ndjson")


Offset = Annotated[int, Query(ge=0, lt=2**62)]


@router.get("/{id}/stdout")
async def stdout(request: Request, id: str, offset: Offset = 0, follow: Flag = False) -> Response:
    """Raw bytes from `offset` on. With `follow`, until the job is inactive."""
    return _output(request, id, "stdout", offset, follow)


@router.get("/{id}/stderr")
async def stderr(request: Request, id: str, offset: Offset = 0, follow: Flag = False) -> Response:
    """As for stdout."""
    return _output(request, id, "stderr", offset, follow)


def _output(
    request: Request, id: str, stream: Literal["stdout", "stderr"], offset: int, follow: bool
) -> Response:
    daemon, row = daemon_of(request), owned_job(request, id)
    if path := view(daemon, row)[f"{stream}_path"]:
        raise ProblemError(409, f"the {stream} of this job is not kept here: it goes to {path}")
    kept = kept_path(instance_of(request).state, row["id"], stream)
    return stream_output(daemon, row["id"], kept, offset, follow=follow)


async def _wait_while_connected(request: Request, job: int, seconds: float) -> None:
    """Otherwise clients that hang up would leave any number of waits behind."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        timeout.reschedule(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            watch = asyncio.create_task(hang_up())
            try:
                await daemon_of(request).wait(job, seconds)
            finally:
                watch.cancel()


def _split(values: Sequence[str]) -> list[str]:
    split = [part for value in values for part in value.split(",")]
    if len(split) > MAX_PAGE:
        raise ProblemError(422, f"a filter may hold {MAX_PAGE:,} values at most")
    return split


def _state_filter(value: str) -> str:
    if value.lower() not in STATE_FILTERS:
        raise ProblemError(422, f"unknown state {quote(value)}; {suggestion(value, STATE_FILTERS)}")
    return value.lower()
