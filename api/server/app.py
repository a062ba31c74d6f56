"""The ASGI application: all the routes, and the way of a request to one of them."""

import asyncio
import time
from functools import cache, partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.server import problems
from skerry.api.server.auth import Authentication
from skerry.api.server.routes import (
    channels,
    events,
    files,
    jobs,
    kept_files,
    nodes,
    operations,
    queues,
    tokens,
    ui,
)
from skerry.api.server.routing import Route, Router
from skerry.jobspec.errors import quote
from skerry.scheduler.service.bundle import Services

route = Router(None)
_making_document = asyncio.Lock()


@route("GET /openapi.json")
@route("HEAD /openapi.json")
async def get_openapi_document() -> Response:
    async with _making_document:  # The first time takes some tenths of a second.
        return Response(await asyncio.to_thread(_document), media_type="application/json")


# In the order in which they are tried. Submissions come first.
_MODULES = jobs, channels, kept_files, queues, events, nodes, tokens, operations, ui, files
_ROUTES: list[Route] = [each for module in _MODULES for each in module.route] + route


def create_app(services: Services, owner_token: str, open_resources: bool | None) -> ASGIApp:
    """Return the API, behind the check of who is asking."""
    return Authentication(partial(_serve, services), services.access, owner_token, open_resources)


async def _serve(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """Hand a request to its route, and turn an error into a problem document."""
    scope["services"] = services
    began = time.thread_time() if (b"x-skerry-page", b"1") in scope["headers"] else None
    try:
        response = await _respond(scope, receive)
    except Exception as error:
        response = problems.of_error(error)
    if began is not None:
        # The page paces itself by this. Its own timings would be mostly network and waiting.
        response.headers["x-cpu-ms"] = f"{1000 * (time.thread_time() - began):.1f}"
    await response(scope, receive, send)


async def _respond(scope: Scope, receive: Receive) -> Response:
    method, path, allowed = scope["method"], scope["path"], set()
    for each in _ROUTES:
        if found := each.pattern.match(path):
            if each.method == method:
                scope["path_params"] = found.groupdict()
                as_http = scope if scope["type"] == "http" else {**scope, "type": "http"}
                return await each.respond(Request(as_http, receive))
            allowed.add(each.method)
    detail = f"there is no route {method} {quote(path)}; /docs lists them"
    headers = {"Allow": ", ".join(sorted(allowed))} if allowed else None
    return problems.response(problems.document(405 if allowed else 404, detail), headers)


@cache
def _document() -> bytes:
    from skerry.api.server import openapi  # A start does not wait for it, nor for FastAPI.

    return openapi.document(_ROUTES)
