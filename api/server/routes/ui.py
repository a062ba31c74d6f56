"""The routes under /ui/, which only the web page uses.

They are no part of the API: the page and the daemon come in one package and change together.
"""

import time
from contextlib import suppress
from typing import Annotated, Literal

import fastapi
import yaml
from fastapi import Response
from pydantic import Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skerry.api.server import bodies
from skerry.api.server.body_limits import decode
from skerry.api.server.routing import (
    CallerDep,
    InstanceQuery,
    JobspecDocument,
    Json,
    Query,
    ServicesDep,
    make_router,
    raw_body,
)
from skerry.jobspec.errors import Fault, JobspecError
from skerry.scheduler.model.views.nodes import NodeWithJobsView
from skerry.scheduler.model.views.page import DraftView, LineFault, MapView, TiesView, TimelineView

router = make_router(None, "/ui")

_LOCATED_BYTES = 8 << 10  # A draft's lines take a second reading, whose depth only this bounds.


class _MapQuery(InstanceQuery):
    known: str = ""  # the digest of a layout that need not be sent again


class _NodesQuery(InstanceQuery):
    name: list[str] = Field([], max_length=16)


class _TimelineQuery(InstanceQuery):
    seconds: float = Field(ge=1, allow_inf_nan=False)


class _TailQuery(Query):
    stream: Literal["stdout", "stderr"]
    after: int = Field(0, ge=0, lt=2**62)


@router.get("/map")
async def get_map(
    services: ServicesDep, caller: CallerDep, query: Annotated[_MapQuery, fastapi.Query()]
) -> Json[MapView]:
    return Json(services.page.map(caller, query.instance, query.known))


@router.get("/nodes")
async def get_nodes(
    services: ServicesDep, caller: CallerDep, query: Annotated[_NodesQuery, fastapi.Query()]
) -> Json[dict[str, list[NodeWithJobsView]]]:
    return Json({"nodes": services.nodes.nodes(caller, query.name, query.instance)})


@router.get("/timeline")
async def get_timeline(
    services: ServicesDep, caller: CallerDep, query: Annotated[_TimelineQuery, fastapi.Query()]
) -> Json[TimelineView]:
    return Json(await services.page.timeline(caller, query.instance, query.seconds))


@router.get("/jobs/{id}/ties")
async def get_ties(services: ServicesDep, caller: CallerDep, id: str) -> Json[TiesView]:
    return Json(services.page.ties(caller, id))


@router.get("/jobs/{id}/tail")
async def get_tail(
    services: ServicesDep, caller: CallerDep, id: str, query: Annotated[_TailQuery, fastapi.Query()]
) -> Response:
    offset, data = await services.page.tail(caller, id, query.stream, query.after)
    headers = {"X-Offset": str(offset), "X-Content-Type-Options": "nosniff"}
    return Response(data, 200, headers, "application/octet-stream")


@router.post("/draft")
async def check_draft(text: Annotated[bytes, raw_body(JobspecDocument)]) -> Json[DraftView]:
    return Json(await decode(text, _read_draft))


def _read_draft(text: bytes) -> DraftView:
    """Return what a jobspec that is being typed stands for, or the lines that are at fault."""
    try:
        jobspec = bodies.read_jobspec(text)
    except JobspecError as error:  # It is an ordinary answer, since most keystrokes leave one.
        return {"jobspec": None, "errors": _located(text, error.faults), "warnings": []}
    return {"jobspec": jobspec.document, "errors": [], "warnings": _located(text, jobspec.warnings)}


def _located(text: bytes, faults: tuple[Fault, ...]) -> list[LineFault]:
    root = None
    if any(fault.pointer for fault in faults) and len(text) <= _LOCATED_BYTES:
        with suppress(yaml.YAMLError, RecursionError):
            root = yaml.compose(text, yaml.CSafeLoader)
    return [{"pointer": at, "message": message, "line": _line(root, at)} for at, message in faults]


def _line(node: yaml.Node | None, pointer: str) -> int | None:
    """Return the line of the deepest step of the pointer that the text has."""
    line = None
    for step in pointer.split("/")[1:]:
        entries = {}
        if isinstance(node, yaml.MappingNode):
            entries = {k.value: (k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)}
        elif isinstance(node, yaml.SequenceNode):
            entries = {str(index): (item, item) for index, item in enumerate(node.value)}
        if not (entry := entries.get(step.replace("~1", "/").replace("~0", "~"))):
            break
        line, node = entry[0].start_mark.line + 1, entry[1]
    return line


class CostHeader:
    """Middleware that tells the page what each request cost the daemon, so that it can pace itself.

    The page cannot time them: most of what it would see is the network, and waiting for a turn.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (b"x-skerry-page", b"1") not in scope["headers"]:
            return await self._app(scope, receive, send)
        began = time.thread_time()

        async def send_with_cost(message: Message) -> None:
            if message["type"] == "http.response.start":
                cost = b"x-cpu-ms", b"%.1f" % (1000 * (time.thread_time() - began))
                message = {**message, "headers": [*message["headers"], cost]}
            await send(message)

        return await self._app(scope, receive, send_with_cost)
