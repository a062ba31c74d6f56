"""GET /v1/events: every job's event log as server-sent events, read from the store on demand.

Nothing is queued for a reader: it has a cursor, and the next page is read when the last has left.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated

import orjson
from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import Flag, daemon_of
from skerry.api.server.event_view import EventView
from skerry.api.server.lookup import InstanceParameter, any_job
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec import jobid
from skerry.jobspec.wording import quote, suggestion
from skerry.scheduler.model.eventlog import EVENT_NAMES
from skerry.scheduler.service import limits
from skerry.scheduler.service.subscriptions import following
from skerry.scheduler.store.feed import Cursor, ForeignCursorError

router = make_router("events")

_MEDIA_TYPE = "text/event-stream"
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_NAMES = (*EVENT_NAMES, "gap", "nodes")
_GAP = "old jobs have been deleted (--keep-for, --keep-jobs), and some events are missing here"

# Each may be repeated, or hold several values separated by commas.
Several = Annotated[Sequence[str], Query(max_length=limits.FILTER_VALUES)]


@router.get("/v1/events")
async def events(
    request: Request,
    since: Annotated[str, Query(description="`now`, `start`, or an event's id")] = "now",
    follow: Flag = True,
    job: Several = (),
    name: Several = (),
    tag: str | None = None,
    user: str | None = None,
    instance: InstanceParameter = None,
    tree: Flag = False,
    last_event_id: Annotated[str | None, Header(description="overrides `since`")] = None,
) -> Response:
    """What happens to jobs. Resuming from an event's id skips nothing and repeats nothing."""
    for each in _split(name):
        if each not in _NAMES:
            raise ProblemError(422, f"no event is named {quote(each)}; {suggestion(each, _NAMES)}")
    feed, since = following(daemon_of(request)).feed, last_event_id or since
    if is_new := since in ("now", "start"):
        cursor = feed.now() if since == "now" else feed.start
        jobs = {any_job(request, id).id for id in _split(job)}
    else:
        try:
            cursor = feed.cursor(since)
        except ForeignCursorError as error:
            raise ProblemError(410, str(error)) from None
        jobs = {jobid.decode(id) for id in _split(job)}  # They may have been deleted since.
    view = EventView(request, jobs, set(_split(name)), tag, user, tree=tree)
    stream = _Stream(request, view, cursor, told=None if is_new else cursor)
    return StreamingResponse(stream.chunks(follow), headers=_HEADERS, media_type=_MEDIA_TYPE)


class _Stream:
    def __init__(
        self, request: Request, view: EventView, cursor: Cursor, told: Cursor | None
    ) -> None:
        self._request = request
        self._daemon = daemon_of(request)
        self._following = following(self._daemon)
        self._view = view
        self._cursor = cursor
        self._told = told  # where the reader would resume
        self._node_changes = self._daemon.core.node_changes
        self._committed = self._enrol(caller_of(request).user.name)

    async def chunks(self, follow: bool) -> AsyncIterator[bytes]:
        yield self._keep_alive()
        due = time.monotonic() + limits.KEEP_ALIVE_SECONDS
        while True:
            async with self._following.turn() as seconds:
                if _has_outlasted_its_job(self._request):
                    return
                self._committed.clear()
                chunk, is_last = self._read(seconds)
            if chunk or time.monotonic() >= due:
                yield chunk or self._keep_alive()
                due = time.monotonic() + limits.KEEP_ALIVE_SECONDS
            if is_last and not follow:
                yield self._keep_alive()
                return
            if is_last:
                with suppress(TimeoutError):
                    async with asyncio.timeout(due - time.monotonic()):
                        await self._committed.wait()

    def _read(self, seconds: float) -> tuple[bytes, bool]:
        view = self._view
        page = self._following.feed.read(
            self._cursor, view.wanted, seconds / 2
        )  # and as long to write
        self._cursor = page.cursor
        messages = []
        if has_gap := page.has_gap and view.minds_gap():
            messages.append(_notice("gap", message=_GAP))
        for job, entry, cursor in page.lines:
            self._told = cursor
            data = orjson.dumps(view.event(job, entry))
            messages.append(b"id: %b\ndata: %b\n\n" % (bytes(cursor), data))
        if has_gap:
            messages.append(self._keep_alive())
        if view.wants_nodes and self._node_changes != self._daemon.core.node_changes:
            self._node_changes = self._daemon.core.node_changes
            messages.append(_notice("nodes"))
        return b"".join(messages), page.is_last

    def _keep_alive(self) -> bytes:
        """It also moves the reader's cursor past what its filters left out."""
        told, self._told = self._told, self._cursor
        return b":\n\n" if told == self._cursor else b"id: %b\n\n" % bytes(self._cursor)

    def _enrol(self, user: str) -> asyncio.Event:
        streams = self._following.streams
        if list(streams.values()).count(user) >= limits.USERS_EVENT_STREAMS:
            raise ProblemError(429, f"a user may have {limits.USERS_EVENT_STREAMS} streams open")
        if len(streams) >= limits.EVENT_STREAMS:
            raise ProblemError(429, f"the daemon serves {limits.EVENT_STREAMS:,} streams at most")
        streams[committed := asyncio.Event()] = user
        task = asyncio.current_task()
        assert task is not None, "a stream is being opened outside any request"
        task.add_done_callback(lambda _: streams.pop(committed))
        return committed


def _notice(name: str, **more: str) -> bytes:
    data = orjson.dumps({"job": None, "timestamp": time.time(), "name": name, **more})
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def _has_outlasted_its_job(request: Request) -> bool:
    """Whether it was opened with the token of a job that has ended since."""
    token = request.headers.get("authorization", "").partition(" ")[2].strip()
    return bool(caller_of(request).job) and not daemon_of(request).job_tokens.holder(token)


def _split(values: Sequence[str]) -> list[str]:
    split = [part for value in values for part in value.split(",")]
    if len(split) > limits.FILTER_VALUES:
        raise ProblemError(422, f"a filter may hold {limits.FILTER_VALUES:,} values at most")
    return split
