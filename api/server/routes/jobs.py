"""The routes about jobs: submitting them, reading and changing one, and handling many at once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated, TypeVar

import orjson
from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from skerry.api.server import bodies
from skerry.api.server.bodies import JobUpdate, SelectionRequest, WaitRequest, decode
from skerry.api.server.routing import Header, Json, JsonStream, Router
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.model.job import HOLD_URGENCY
from skerry.scheduler.model.views import jobs as views
from skerry.scheduler.service import queries
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import InstanceQuery, OutputQuery, Query, SubmitOptions
from skerry.scheduler.service.selections import Sliced, View

route = Router("jobs")

T = TypeVar("T")


class _WaitQuery(Query):
    wait: float = Field(0, ge=0, allow_inf_nan=False)
    """Reply as soon as the job is inactive, or after this many seconds: 3,600 at most."""


class Output(StreamingResponse):
    """The bytes that the job's tasks wrote."""

    media_type = "application/octet-stream"

    def __init__(self, offset: int, chunks: AsyncIterator[bytes]) -> None:
        headers = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
        super().__init__(chunks, headers=headers | {"X-Offset": str(offset)})


class EventLog(Response):
    """One JSON object a line, as in Flux's RFC 18."""

    media_type = "application/x-ndjson"


_REPLAY = (
    "Makes a retry safe: a replay returns the same jobs, also after a restart. The same key with "
    "another body or query gets 422. Each user has their own keys."
)
Key = Annotated[str | None, Field(min_length=1, max_length=255), Header("Idempotency-Key", _REPLAY)]
_REPEAT = "Makes a retry safe: time is added to a job's limit only once for each key."
AdditionKey = Annotated[
    str | None, Field(min_length=1, max_length=255), Header("Idempotency-Key", _REPEAT)
]
OneJob = Annotated[bytes, bodies.JobspecDocument]
Jobs = Annotated[bytes, bodies.BulkRequest]
Trial = Annotated[bytes, bodies.FitRequest]


@route("POST /v1/jobs", 201)
async def submit_job(
    services: Services, caller: Caller, query: SubmitOptions, body: OneJob, key: Key
) -> Json[views.JobView]:
    """Submit a jobspec or its short form, in JSON or YAML. The reply comes once it is on disk."""
    jobspec = await decode(body, bodies.read_jobspec)
    job = await services.submissions.submit(caller, jobspec, query, (key, body) if key else None)
    return Json(job, 201, {"Location": f"/v1/jobs/{job['id']}"})


@route("POST /v1/jobs/bulk", 201)
async def submit_jobs(
    services: Services, caller: Caller, query: SubmitOptions, body: Jobs, key: Key
) -> Json[views.SubmittedView]:
    """Submit a list of `jobspecs`, or `copies` of one `jobspec`: all of them, or none."""
    bulk, retry = await decode(body, bodies.read_bulk), (key, body) if key else None
    return Json(await services.submissions.submit_bulk(caller, bulk, query, retry), 201)


@route("POST /v1/fit")
async def fit_jobs(
    services: Services, caller: Caller, query: queries.FitOptions, body: Trial
) -> Json[views.FitView]:
    """Say whether these would start now, if they were sent to `/v1/jobs/bulk`. Changes nothing."""
    bulk = await decode(body, bodies.read_fit)
    return Json(await services.submissions.fit(caller, bulk, query))


@route("POST /v1/jobs/status")
async def get_job_statuses(
    services: Services, caller: Caller, query: InstanceQuery, asked: SelectionRequest
) -> JsonStream[views.StatusesView]:
    """The state, result and exit code of the jobs with these `ids`, or of yours with a `tag`."""
    return _streamed(await services.selections.status(caller, asked.selection, query.instance))


@route("POST /v1/jobs/wait")
async def wait_for_jobs(
    request: Request, services: Services, caller: Caller, query: InstanceQuery, asked: WaitRequest
) -> JsonStream[views.WaitedView]:
    """Their status, once `all` or `any` are inactive (then `done` is true) or after `timeout`."""
    waiting = services.selections.wait(
        caller, asked.selection, query.instance, for_all=asked.until == "all", seconds=asked.timeout
    )
    return _streamed(await _while_connected(request, waiting))


@route("POST /v1/jobs/cancel")
async def cancel_jobs(
    services: Services, caller: Caller, query: InstanceQuery, asked: bodies.CancelRequest
) -> JsonStream[views.CanceledView]:
    """Cancel those that are active. If any is not yours, none is: the 403 has `forbidden`.

    Waiting jobs go first and the newest first, so none starts or fails because another has gone.
    Up to 1,000 are one commit. More take several, and the reply comes after the last.
    """
    cancel = services.selections.cancel
    return _streamed(await cancel(caller, asked.selection, query.instance, message=asked.message))


@route("POST /v1/jobs/signal")
async def signal_jobs(
    services: Services, caller: Caller, query: InstanceQuery, asked: bodies.SignalRequest
) -> JsonStream[views.SignaledView]:
    """Signal the tasks of those that run. Rights are as for a cancel.

    A job that was not reached has a `refusal`. A tag passes over the jobs that do not run.
    """
    signal = services.selections.signal
    return _streamed(await signal(caller, asked.selection, query.instance, number=asked.signal))


@route("POST /v1/jobs/hold")
async def hold_jobs(
    services: Services, caller: Caller, query: InstanceQuery, asked: SelectionRequest
) -> JsonStream[views.HeldView]:
    """Hold those that wait, from the back of the queue. Rights are as for a cancel.

    A job that cannot be changed has a `refusal`. A tag passes over the jobs that do not wait.
    """
    return _streamed(await services.selections.hold(caller, asked.selection, query.instance))


@route("POST /v1/jobs/release")
async def release_jobs(
    services: Services, caller: Caller, query: InstanceQuery, asked: SelectionRequest
) -> JsonStream[views.ReleasedView]:
    """Release those that are held, in the order of the queue. Rights are as for a cancel.

    A job that cannot be released has a `refusal`. A tag passes over the jobs that are not held.
    """
    return _streamed(await services.selections.release(caller, asked.selection, query.instance))


@route("POST /v1/jobs/update")
async def update_jobs(
    services: Services,
    caller: Caller,
    query: InstanceQuery,
    asked: bodies.UpdateRequest,
    key: AdditionKey,
) -> JsonStream[views.UpdatedView]:
    """Give them a new time limit, or those that wait a new urgency or both. It is like a hold."""
    updating = services.selections.update(
        caller, asked.selection, query.instance, urgency=asked.urgency, limit=asked.limit(key)
    )
    return _streamed(await updating)


@route("GET /v1/jobs")
async def list_jobs(
    services: Services, caller: Caller, query: queries.JobFilter
) -> Json[views.JobPageView]:
    """Newest first, at most 1,000 a page. Pass the reply's `next` as `cursor` for more."""
    return await Json.sliced(await services.jobs.page(caller, query))


@route("GET /v1/jobs/{id}")
async def get_job(
    request: Request, services: Services, caller: Caller, id: str, query: _WaitQuery
) -> Json[views.JobView]:
    """A job, in any instance. An id is F58 with an ASCII `f`; decimal, hex and dothex do too."""
    job = services.jobs.get(caller, id, query.wait)
    return Json(await (_while_connected(request, job) if query.wait else job))


@route("PATCH /v1/jobs/{id}")
async def update_job(
    services: Services, caller: Caller, id: str, new: JobUpdate, key: AdditionKey
) -> Json[views.JobView]:
    """Change a waiting job's urgency and time limit, or a running job's time limit.

    Unless you are an admin, a running job gets no more time than its queue allows (422), and none
    that would delay a reservation (409). A limit that has passed already is refused (409).
    """
    return Json(await services.jobs.update(caller, id, new.urgency, new.limit(key)))


@route("POST /v1/jobs/{id}/cancel")
async def cancel_job(
    services: Services, caller: Caller, id: str, why: bodies.JobCancel
) -> Json[views.JobView]:
    """SIGTERM, then SIGKILL. Harmless if the job has ended."""
    return Json(await services.jobs.cancel(caller, id, why.message))


@route("POST /v1/jobs/{id}/signal")
async def signal_job(
    services: Services, caller: Caller, id: str, asked: bodies.JobSignal
) -> Json[views.JobView]:
    """Signal the job's tasks on all its nodes, and the jobs of its instance. It cancels nothing.

    The reply comes once they have had it. If a node cannot be reached, none gets it (409).
    """
    return Json(await services.jobs.signal(caller, id, asked.signal))


@route("POST /v1/jobs/{id}/hold")
async def hold_job(services: Services, caller: Caller, id: str) -> Json[views.JobView]:
    """Keep a waiting job from starting. Its urgency becomes 0."""
    return Json(await services.jobs.update(caller, id, HOLD_URGENCY))


@route("POST /v1/jobs/{id}/release")
async def release_job(services: Services, caller: Caller, id: str) -> Json[views.JobView]:
    """Give a held job back the urgency that it had. Refused if it is not held.

    A job that a backup has brought back needs an admin, and gets the urgency that it had then.
    """
    return Json(await services.jobs.release(caller, id))


@route("POST /v1/jobs/{id}/acknowledge")
async def acknowledge_job(services: Services, caller: Caller, id: str) -> Json[views.JobView]:
    """Keep an ended job from failing its instance's script, or a later `wait --all` there."""
    return Json(await services.jobs.acknowledge(caller, id))


@route("GET /v1/jobs/{id}/jobspec")
async def get_jobspec(services: Services, caller: Caller, id: str) -> Json[bodies.StoredJobspec]:
    """The job's jobspec, in the canonical form in which it is stored."""
    return Json(orjson.Fragment(services.jobs.jobspec(caller, id)))


@route("GET /v1/jobs/{id}/R")
async def get_resource_set(services: Services, caller: Caller, id: str) -> Json[ResourceSet]:
    """What the job was granted, as Flux's R version 1. 404 until then."""
    return Json(services.jobs.resource_set(caller, id))


@route("GET /v1/jobs/{id}/attempts")
async def list_attempts(services: Services, caller: Caller, id: str) -> Json[views.AttemptsView]:
    """Each time that the job ran, oldest first."""
    return Json(services.jobs.attempts(caller, id))


@route("GET /v1/jobs/{id}/processes")
async def list_processes(services: Services, caller: Caller, id: str) -> Json[views.ProcessesView]:
    """The CPUs and GPUs that each of the job's processes is on, its placement, and its usage."""
    return Json(await services.nodes.processes(caller, id))


@route("GET /v1/jobs/{id}/eventlog")
async def get_eventlog(services: Services, caller: Caller, id: str) -> EventLog:
    """The job's event log."""
    return EventLog(await services.jobs.eventlog(caller, id))


@route("GET /v1/jobs/{id}/stdout")
async def get_stdout(services: Services, caller: Caller, id: str, query: OutputQuery) -> Output:
    """Standard output, from `offset` on. 409, with the path, if it is redirected."""
    return Output(*await services.jobs.output(caller, id, "stdout", query))


@route("GET /v1/jobs/{id}/stderr")
async def get_stderr(services: Services, caller: Caller, id: str, query: OutputQuery) -> Output:
    """Standard error, from `offset` on. 409, with the path, if it is redirected."""
    return Output(*await services.jobs.output(caller, id, "stderr", query))


@route("GET /v1/instance/failures")
async def list_failures(
    services: Services, caller: Caller, query: InstanceQuery
) -> Json[views.FailuresView]:
    """The jobs of a nested or private instance that did not complete. Null in a shared one.

    Those that its script has canceled are left out.
    """
    return await Json.sliced(await services.jobs.failures(caller, query.instance))


@route("POST /v1/instance/failures/reap")
async def reap_failures(
    services: Services, caller: Caller, body: Annotated[bytes, bodies.ReapRequest]
) -> Json[views.ReapedView]:
    """Say that the caller has waited for these `ids`, so that they do not fail its script.

    It counts only from an instance's script, or from a job of that instance.
    """
    await services.selections.reap(caller, await decode(body, bodies.read_reaped))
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
