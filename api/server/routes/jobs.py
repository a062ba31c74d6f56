"""The routes about jobs: submitting them, reading and changing one, and handling many at once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated, TypeVar

import fastapi
import orjson
from fastapi import Header, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.requests import ClientDisconnect

from skerry.api.server import bodies
from skerry.api.server.bodies import JobUpdate, SelectionRequest, WaitRequest
from skerry.api.server.body_limits import decode
from skerry.api.server.routing import (
    CallerDep,
    Flag,
    InstanceQuery,
    JobspecDocument,
    Json,
    JsonStream,
    Query,
    ServicesDep,
    Several,
    StoredJobspec,
    Within,
    body,
    make_router,
    raw_body,
)
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY, MAX_URGENCY
from skerry.scheduler.model.views.jobs import (
    AttemptsView,
    CanceledView,
    FailuresView,
    FitView,
    JobPageView,
    JobView,
    ProcessesView,
    ReapedView,
    StatusesView,
    SubmittedView,
    WaitedView,
)
from skerry.scheduler.service.jobs import JobFilter
from skerry.scheduler.service.selections import Sliced, View
from skerry.scheduler.service.submissions import SubmitOptions

router = make_router("jobs", "/v1")

T = TypeVar("T")


class _FitQuery(InstanceQuery):
    urgency: int = Field(DEFAULT_URGENCY, ge=HOLD_URGENCY, le=MAX_URGENCY)
    """0 holds the job."""


class _SubmitQuery(_FitQuery):
    tag: list[Annotated[str, Field(min_length=1, max_length=255)]] = Field([], max_length=32)

    def options(self, key: str | None, document: bytes) -> SubmitOptions:
        return SubmitOptions(self.urgency, self.tag, self.instance, key, document)


class _ListQuery(InstanceQuery):
    state: Several = Field([])
    id: Several = Field([])
    name: str | None = None
    tag: str | None = None
    user: str | None = None
    queue: str | None = None
    tree: Flag = False
    """Also list the jobs of nested instances, which otherwise only `id` finds."""
    limit: int = Field(100, ge=1)
    cursor: str | None = None
    """The `next` of the previous page."""


class _OutputQuery(Query):
    offset: int = Field(0, ge=0, lt=2**62)
    follow: Flag = False
    """Go on until the job is inactive."""


class Output(StreamingResponse):
    """The bytes that the job's tasks wrote."""

    media_type = "application/octet-stream"

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        headers = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
        super().__init__(chunks, headers=headers)


class EventLog(Response):
    """One JSON object a line, as in Flux's RFC 18."""

    media_type = "application/x-ndjson"


Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
Submit = Annotated[_SubmitQuery, fastapi.Query()]
Position = Annotated[_OutputQuery, fastapi.Query()]
Selected = Annotated[SelectionRequest, body(SelectionRequest)]


@router.post("/jobs", status_code=201)
async def submit_job(
    services: ServicesDep,
    caller: CallerDep,
    query: Submit,
    document: Annotated[bytes, raw_body(JobspecDocument)],
    key: Key = None,
) -> Json[JobView]:
    """Submit a jobspec or its short form, in JSON or YAML. The reply comes once it is on disk."""
    jobspec = await decode(document, bodies.read_jobspec)
    job = await services.submissions.submit(caller, jobspec, query.options(key, document))
    return Json(job, 201, {"Location": f"/v1/jobs/{job['id']}"})


@router.post("/jobs/bulk", status_code=201)
async def submit_jobs(
    services: ServicesDep,
    caller: CallerDep,
    query: Submit,
    document: Annotated[bytes, raw_body(bodies.BulkRequest)],
    key: Key = None,
) -> Json[SubmittedView]:
    """Submit a list of `jobspecs`, or `copies` of one `jobspec`: all of them, or none."""
    bulk, options = await decode(document, bodies.read_bulk), query.options(key, document)
    return Json(await services.submissions.submit_bulk(caller, bulk, options), 201)


@router.post("/fit")
async def fit_jobs(
    services: ServicesDep,
    caller: CallerDep,
    query: Annotated[_FitQuery, fastapi.Query()],
    document: Annotated[bytes, raw_body(bodies.FitRequest)],
) -> Json[FitView]:
    """Say whether these would start now, if they were sent to `/v1/jobs/bulk`. Changes nothing."""
    options = SubmitOptions(query.urgency, instance=query.instance)
    return Json(services.submissions.fit(caller, await decode(document, bodies.read_fit), options))


@router.post("/jobs/status")
async def get_job_statuses(
    services: ServicesDep, caller: CallerDep, query: Within, asked: Selected
) -> JsonStream[StatusesView]:
    """The state, result and exit code of the jobs with these `ids`, or of yours with a `tag`."""
    return _streamed(await services.selections.status(caller, asked.selection, query.instance))


@router.post("/jobs/wait")
async def wait_for_jobs(
    request: Request,
    services: ServicesDep,
    caller: CallerDep,
    query: Within,
    asked: Annotated[WaitRequest, body(WaitRequest)],
) -> JsonStream[WaitedView]:
    """Their status, once `all` or `any` are inactive (then `done` is true) or after `timeout`."""
    waiting = services.selections.wait(
        caller, asked.selection, query.instance, for_all=asked.until == "all", seconds=asked.timeout
    )
    return _streamed(await _while_connected(request, waiting))


@router.post("/jobs/cancel")
async def cancel_jobs(
    services: ServicesDep, caller: CallerDep, query: Within, asked: Selected
) -> JsonStream[CanceledView]:
    """Cancel those that are active, and count them in `canceled`. None, if any is forbidden."""
    return _streamed(await services.selections.cancel(caller, asked.selection, query.instance))


@router.get("/jobs")
async def list_jobs(
    services: ServicesDep, caller: CallerDep, query: Annotated[_ListQuery, fastapi.Query()]
) -> Json[JobPageView]:
    """Newest first, at most 1,000 a page. Pass the reply's `next` as `cursor` for more."""
    return Json(services.jobs.page(caller, JobFilter(**dict(query))))


@router.get("/jobs/{id}")
async def get_job(
    request: Request,
    services: ServicesDep,
    caller: CallerDep,
    id: str,
    wait: Annotated[float, fastapi.Query(ge=0, allow_inf_nan=False)] = 0,
) -> Json[JobView]:
    """With `wait`, the reply comes when the job is inactive, or after that many seconds."""
    job = services.jobs.get(caller, id, wait)
    return Json(await (_while_connected(request, job) if wait else job))


@router.patch("/jobs/{id}")
async def update_job(
    services: ServicesDep, caller: CallerDep, id: str, new: Annotated[JobUpdate, body(JobUpdate)]
) -> Json[JobView]:
    """Change a waiting job's urgency, its time limit, or both."""
    return Json(await services.jobs.update(caller, id, new.urgency, new.duration))


@router.post("/jobs/{id}/cancel")
async def cancel_job(services: ServicesDep, caller: CallerDep, id: str) -> Json[JobView]:
    """SIGTERM, then SIGKILL. Harmless if the job has ended."""
    return Json(await services.jobs.cancel(caller, id))


@router.post("/jobs/{id}/hold")
async def hold_job(services: ServicesDep, caller: CallerDep, id: str) -> Json[JobView]:
    """Keep a waiting job from starting. Its urgency becomes 0."""
    return Json(await services.jobs.update(caller, id, HOLD_URGENCY))


@router.post("/jobs/{id}/release")
async def release_job(services: ServicesDep, caller: CallerDep, id: str) -> Json[JobView]:
    """Give a held job back the urgency that it had. Refused if it is not held.

    A job that a backup has brought back needs an admin, and gets the urgency that it had then.
    """
    return Json(await services.jobs.release(caller, id))


@router.post("/jobs/{id}/acknowledge")
async def acknowledge_job(services: ServicesDep, caller: CallerDep, id: str) -> Json[JobView]:
    """Keep an ended job from failing its instance's script, or a later `wait --all` there."""
    return Json(await services.jobs.acknowledge(caller, id))


@router.get("/jobs/{id}/jobspec")
async def get_jobspec(services: ServicesDep, caller: CallerDep, id: str) -> Json[StoredJobspec]:
    """The job's jobspec, in the canonical form in which it is stored."""
    return Json(orjson.Fragment(services.jobs.jobspec(caller, id)))


@router.get("/jobs/{id}/R")
async def get_resource_set(services: ServicesDep, caller: CallerDep, id: str) -> Json[ResourceSet]:
    """What the job was granted, as Flux's R version 1."""
    return Json(services.jobs.resource_set(caller, id))


@router.get("/jobs/{id}/attempts")
async def list_attempts(services: ServicesDep, caller: CallerDep, id: str) -> Json[AttemptsView]:
    """Each time that the job ran, oldest first."""
    return Json(services.jobs.attempts(caller, id))


@router.get("/jobs/{id}/processes")
async def list_processes(services: ServicesDep, caller: CallerDep, id: str) -> Json[ProcessesView]:
    """The CPUs and GPUs that each of the job's processes is on, its placement, and its usage."""
    return Json(await services.jobs.processes(caller, id))


@router.get("/jobs/{id}/eventlog")
async def get_eventlog(services: ServicesDep, caller: CallerDep, id: str) -> EventLog:
    """The job's event log."""
    return EventLog(services.jobs.eventlog(caller, id))


@router.get("/jobs/{id}/stdout")
async def get_stdout(services: ServicesDep, caller: CallerDep, id: str, query: Position) -> Output:
    """The job's standard output, from `offset` on."""
    return Output(services.jobs.output(caller, id, "stdout", query.offset, follow=query.follow))


@router.get("/jobs/{id}/stderr")
async def get_stderr(services: ServicesDep, caller: CallerDep, id: str, query: Position) -> Output:
    """The job's standard error, from `offset` on."""
    return Output(services.jobs.output(caller, id, "stderr", query.offset, follow=query.follow))


@router.get("/instance/failures")
async def list_failures(
    services: ServicesDep, caller: CallerDep, query: Within
) -> Json[FailuresView]:
    """The jobs of a nested or private instance that did not complete. Null in a shared one.

    Those that its script has canceled are left out.
    """
    return Json(services.jobs.failures(caller, query.instance))


@router.post("/instance/failures/reap")
async def reap_failures(
    services: ServicesDep,
    caller: CallerDep,
    document: Annotated[bytes, raw_body(bodies.ReapRequest)],
) -> Json[ReapedView]:
    """Say that the caller has waited for these `ids`, so that they do not fail its script.

    It counts only from an instance's script, or from a job of that instance.
    """
    await services.selections.reap(caller, await decode(document, bodies.read_reaped))
    return Json({})


async def _while_connected(request: Request, waiting: Awaitable[T]) -> T:
    """End a wait if its client hangs up. Otherwise any number of waits could be left behind."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        timeout.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as timeout:
            return await waiting
    except TimeoutError:
        raise ClientDisconnect from None
    finally:
        watcher.cancel()


def _streamed(view: Sliced[View]) -> JsonStream[View]:
    async def pieces() -> AsyncIterator[bytes]:
        rest, separator = view.frame, b""
        yield b'{"jobs":['
        async for some in view.slices:
            rest["unknown"] += some["unknown"]
            if some["jobs"]:
                yield separator + orjson.dumps(some["jobs"])[1:-1]
                separator = b","
        yield orjson.dumps(rest).removeprefix(b'{"jobs":[')

    return JsonStream(pieces())
