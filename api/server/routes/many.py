"""Routes about many jobs at once, named by id or by tag: status, wait and cancel."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from skerry.api.server.auth import caller_of, require_admin
from skerry.api.server.dependencies import body_example, daemon_of, decode, read_body
from skerry.api.server.lookup import InstanceParameter, may_see_inside
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.api.server.selection import Chosen, Slice, Wait, read_selection, read_wait
from skerry.jobspec import jobid
from skerry.scheduler.model.events import JobCanceled
from skerry.scheduler.model.job import JobState, exit_code
from skerry.scheduler.service import limits
from skerry.scheduler.service.subscriptions import following
from skerry.scheduler.store import job_status

router = make_router("jobs", "/v1/jobs")

_RUNNING = (JobState.RUN, JobState.CLEANUP)


@router.post("/status", openapi_extra=body_example({"ids": ["f2B7xYz"]}))
async def status(request: Request, instance: InstanceParameter = None) -> Response:
    """The state, result and exit code of the jobs with these `ids`, or of yours with a `tag`."""
    chosen = Chosen(request, await decode(await read_body(request), read_selection))
    await chosen.refuse_if_empty()
    return _listing(request, chosen)


@router.post("/wait", openapi_extra=body_example({"tag": "sweep", "until": "all", "timeout": 0}))
async def wait(request: Request, instance: InstanceParameter = None) -> Response:
    """Their status, once `all` or `any` are inactive (then `done` is true) or after `timeout`."""
    asked = await decode(await read_body(request), read_wait)
    chosen = Chosen(request, asked.selection)
    await chosen.refuse_if_empty()
    waiting = asyncio.create_task(_wait(request, chosen, asked))
    # With the body read, all that is left to receive is that the client has hung up.
    hang_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((waiting, hang_up), return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            raise ProblemError(400, "the request was cut off")
    finally:
        waiting.cancel()
        hang_up.cancel()
    is_done, newest = waiting.result()
    return _listing(request, chosen, newest, done=is_done)


@router.post("/cancel", openapi_extra=body_example({"tag": "sweep"}))
async def cancel(request: Request, instance: InstanceParameter = None) -> Response:
    """Cancels those that are active, and counts them in `canceled`. None, if any is forbidden."""
    chosen = Chosen(request, await decode(await read_body(request), read_selection))
    daemon, user, within = daemon_of(request), caller_of(request).user, caller_of(request).within
    if chosen.user != user.name:
        require_admin(request, "cancel the jobs of other users")
    await chosen.refuse_if_empty()
    newest = daemon.reader.last_job_id()
    ids = await _to_cancel(request, chosen, newest)
    for first in range(0, len(ids), limits.CANCELS_A_COMMIT):
        now, batch = time.time(), ids[first : first + limits.CANCELS_A_COMMIT]
        *others, last = (JobCanceled(id, now, user.uid, user.name, within) for id in batch)
        for event in others:
            daemon.post(event)
        await daemon.apply(last)
    return _listing(request, chosen, newest, canceled=len(ids))


async def _wait(request: Request, chosen: Chosen, asked: Wait) -> tuple[bool, int]:
    """Whether it came about, and the newest job that it was judged on."""
    daemon, newest = daemon_of(request), 0
    deadline = asyncio.get_running_loop().time() + asked.seconds
    with following(daemon).awaiting() as awaited:
        while True:
            async for rows, _ in chosen.slices(after=newest):
                active = [row["id"] for row in rows if row["state"] != JobState.INACTIVE]
                awaited.active.update(active)
                if len(active) < len(rows):
                    awaited.some_ended.set()
            newest = daemon.reader.last_job_id()
            if not awaited.active or (awaited.some_ended.is_set() and not asked.for_all):
                return True, newest
            try:
                async with asyncio.timeout_at(deadline):
                    await (awaited.all_ended() if asked.for_all else awaited.some_ended.wait())
            except TimeoutError:
                return False, daemon.reader.last_job_id()
            if chosen.tag is None:  # A tag may have been given to more jobs meanwhile.
                return True, newest


async def _to_cancel(request: Request, chosen: Chosen, newest: int) -> list[int]:
    """Waiting jobs first and the newest first, so that none starts or fails by another's going."""
    waiting: list[int] = []
    running: list[int] = []
    forbidden: list[int] = []
    async for rows, _ in chosen.slices(up_to=newest):
        for row in rows:
            if not may_see_inside(request, row):
                forbidden.append(row["id"])
            elif row["state"] != JobState.INACTIVE:
                (running if row["state"] in _RUNNING else waiting).append(row["id"])
    if forbidden:
        ids = jobid.encode_all(forbidden)
        whose = "belongs to another user" + " or instance" * bool(caller_of(request).job)
        others = f" (so do {len(ids) - 1:,} more)" if len(ids) > 1 else ""
        detail = f"job {ids[0]} {whose}{others}, so nothing was canceled"
        raise ProblemError(403, detail, forbidden=ids)
    return sorted(waiting, reverse=True) + sorted(running, reverse=True)


def _listing(request: Request, chosen: Chosen, newest: int | None = None, **more: Any) -> Response:
    """It is written at the reader's pace, so a tag may have any number of jobs."""
    up_to = daemon_of(request).reader.last_job_id() if newest is None else newest
    body = _as_json(request, chosen.slices(up_to=up_to), more)
    return StreamingResponse(body, media_type="application/json")


async def _as_json(
    request: Request, slices: AsyncIterator[Slice], more: dict[str, Any]
) -> AsyncIterator[bytes]:
    unknown: list[str] = []
    separator = b""
    yield b'{"jobs":['
    async for rows, missing in slices:
        unknown += missing
        if rows:
            await daemon_of(request).launcher.reason_lines.settled(row["id"] for row in rows)
            ids = jobid.encode_all(row["id"] for row in rows)
            statuses = list(map(_status, ids, rows))
            for status, row in zip(statuses, rows, strict=True):
                if (row["notes"] or row["warned"]) and may_see_inside(request, row):
                    status["warnings"] = job_status.warnings_of(row)
            yield separator + orjson.dumps(statuses)[1:-1]
            separator = b","
    yield b"]," + orjson.dumps({"unknown": unknown, **more})[1:]


def _status(id: str, row: sqlite3.Row) -> dict[str, Any]:
    state, status = row["state"], row["status"]
    if state != JobState.INACTIVE:
        return {"id": id, "state": state, "result": None, "exit_code": None}
    code = None if status is None else exit_code(status)
    return {"id": id, "state": state, "result": row["result"], "exit_code": code}
