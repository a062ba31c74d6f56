"""The routes under /ui/, which only the web page uses.

They are no part of the API: the page and the daemon come in one package and change together.
"""

from contextlib import suppress
from typing import Annotated, Literal

import yaml
from pydantic import Field
from starlette.responses import Response

from skerry.api.server import bodies
from skerry.api.server.bodies import JobspecDocument, decode
from skerry.api.server.routing import Json, Router
from skerry.jobspec.errors import Fault, JobspecError
from skerry.scheduler.model.views.nodes import NodeWithJobsView
from skerry.scheduler.model.views.page import DraftView, LineFault, MapView, TiesView, TimelineView
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import InstanceQuery, Query

route = Router(None)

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


@route("GET /ui/map")
async def get_map(services: Services, caller: Caller, query: _MapQuery) -> Json[MapView]:
    return Json(await services.page.map(caller, query.instance, query.known))


@route("GET /ui/nodes")
async def get_nodes(
    services: Services, caller: Caller, query: _NodesQuery
) -> Json[dict[str, list[NodeWithJobsView]]]:
    return Json({"nodes": services.nodes.nodes(caller, query.name, query.instance)})


@route("GET /ui/timeline")
async def get_timeline(
    services: Services, caller: Caller, query: _TimelineQuery
) -> Json[TimelineView]:
    return Json(await services.page.timeline(caller, query.instance, query.seconds))


@route("GET /ui/jobs/{id}/ties")
async def get_ties(services: Services, caller: Caller, id: str) -> Json[TiesView]:
    return Json(services.page.ties(caller, id))


@route("GET /ui/jobs/{id}/tail")
async def get_tail(services: Services, caller: Caller, id: str, query: _TailQuery) -> Response:
    offset, data = await services.jobs.output_tail(caller, id, query.stream, query.after)
    headers = {"X-Offset": str(offset), "X-Content-Type-Options": "nosniff"}
    return Response(data, 200, headers, "application/octet-stream")


@route("POST /ui/draft")
async def check_draft(text: Annotated[bytes, JobspecDocument]) -> Json[DraftView]:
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
