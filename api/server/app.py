"""The ASGI application: all the routes, and the way of a request to one of them."""

import asyncio
from functools import cache

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.server import problems
from skerry.api.server.auth import Authentication
from skerry.api.server.routes import events, files, jobs, nodes, operations, queues, tokens, ui
from skerry.api.server.routing import Route, make_router
from skerry.scheduler.service.bundle import Services

_router = make_router(None)
_making_document = asyncio.Lock()


def create_app(services: Services, owner_token: str, open_resources: bool | None) -> ASGIApp:
    """Return the API, behind the check of who is asking."""
    app = ui.CostHeader(_Dispatcher(services))
    return Authentication(app, services.access, owner_token, open_resources)


class _Dispatcher:
    """Hands each request to its route, and turns an error into a problem document.

    It stands in for a `FastAPI` object, whose middleware would add a quarter to a submission.
    """

    def __init__(self, services: Services) -> None:
        self._services, self._routes = services, _routes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["services"], request = self._services, Request(scope, receive)
        try:
            route, path = self._find(scope["method"], scope["path"])
            response = await route.respond(request, path)
        except Exception as error:
            response = problems.respond(request, error)
        await response(scope, receive, send)

    def _find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """Return the first route for a request, and the parameters in the request's path."""
        allowed: set[str] = set()
        for route in self._routes:
            if found := route.path_regex.match(path):
                if method in (route.methods or ()):
                    return route, found.groupdict()
                allowed |= route.methods or set()
        headers = {"Allow": ", ".join(sorted(allowed))} if allowed else None
        raise HTTPException(405 if allowed else 404, headers=headers)


@_router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def get_openapi_document() -> Response:
    async with _making_document:  # The first time takes some tenths of a second.
        return Response(await asyncio.to_thread(_document), media_type="application/json")


@cache
def _document() -> bytes:
    from skerry.api.server import openapi  # A start does not wait for it.

    return openapi.document(_routes())


def _routes() -> list[Route]:
    """Return all routes in the order in which they are tried. Submissions come first."""
    modules = jobs, queues, events, nodes, tokens, operations, ui, files
    routers = *(module.router for module in modules), _router
    return [each for router in routers for each in router.routes if isinstance(each, Route)]
