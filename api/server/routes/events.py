"""The route that sends the events of all jobs, as server-sent events."""

from typing import Annotated

import orjson
from starlette.responses import StreamingResponse

from skerry.api.server.routing import Header, Router
from skerry.scheduler.model.views.events import EventView, NoticeView
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import EventFilter

route = Router("events")

_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_LastId = Annotated[str | None, Header("Last-Event-ID", "Overrides `since`.")]


class EventStream(StreamingResponse):
    """Server-sent events. Each `data` is an Event, or a Notice if the event has a type."""

    media_type = "text/event-stream"


@route("GET /v1/events")
async def stream_events(
    services: Services, caller: Caller, query: EventFilter, last_id: _LastId
) -> EventStream:
    """Every line of every job's event log, once it is on disk.

    Resuming from an event's id skips nothing and repeats nothing. An id from another state
    directory, or from beyond the end of a restored backup, gets 410. A message with no data only
    moves the id on. The stream ends when its token is revoked or expires.
    """
    wanted = query.model_copy(update={"since": last_id or query.since})
    return EventStream(services.events.stream(caller, wanted, _message), headers=_HEADERS)


def _message(id: bytes | None, event: EventView | NoticeView | None) -> bytes:
    if event is None:
        return b":\n\n" if id is None else b"id: %b\n\n" % id
    if id is None:
        return b"event: %b\ndata: %b\n\n" % (event["name"].encode(), orjson.dumps(event))
    return b"id: %b\ndata: %b\n\n" % (id, orjson.dumps(event))
