"""The route that sends the events of all jobs, as server-sent events."""

from typing import Annotated

import fastapi
import orjson
from fastapi.responses import StreamingResponse
from pydantic import Field

from skerry.api.server.routing import (
    CallerDep,
    Flag,
    InstanceQuery,
    ServicesDep,
    Several,
    make_router,
)
from skerry.scheduler.model.views.events import EventView, NoticeView
from skerry.scheduler.service.events import EventFilter

router = make_router("events", "/v1")

_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class EventsQuery(InstanceQuery):
    """The parameters of a stream."""

    since: str = "now"
    """`now`, `start`, or the id of the last event that you have."""
    follow: Flag = True
    """If false, the stream ends on reaching the present."""
    job: Several = Field([])
    name: Several = Field([])
    tag: str | None = None
    """Only the jobs with this tag."""
    user: str | None = None
    """Only this user's jobs."""
    tree: Flag = False
    """Also send the events of all instances below."""


class EventStream(StreamingResponse):
    """Server-sent events. Each `data` is an Event, or a Notice if the event has a type."""

    media_type = "text/event-stream"


@router.get("/events")
async def stream_events(
    services: ServicesDep,
    caller: CallerDep,
    query: Annotated[EventsQuery, fastapi.Query()],
    last_event_id: Annotated[str | None, fastapi.Header(description="Overrides `since`.")] = None,
) -> EventStream:
    """Every line of every job's event log, once it is on disk.

    `job` and `name` keep to these jobs, in any instance, and to events of these names. Resuming
    from an event's id skips nothing and repeats nothing. An id from another state directory, or
    from beyond the end of a restored backup, gets 410. A message with no data only moves the id on.
    """
    wanted = EventFilter(query.job, query.name, query.tag, query.user, query.instance, query.tree)
    since = last_event_id or query.since
    chunks = services.events.stream(caller, wanted, since, _message, follow=query.follow)
    return EventStream(chunks, headers=_HEADERS)


def _message(id: bytes | None, event: EventView | NoticeView | None) -> bytes:
    if event is None:
        return b":\n\n" if id is None else b"id: %b\n\n" % id
    if id is None:
        return b"event: %b\ndata: %b\n\n" % (event["name"].encode(), orjson.dumps(event))
    return b"id: %b\ndata: %b\n\n" % (id, orjson.dumps(event))
