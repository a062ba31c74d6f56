"""The FastAPI application."""

from functools import cache

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from skerry.api.server import problems
from skerry.api.server.auth import Authentication
from skerry.api.server.routes import events, files, jobs, nodes, operations, queues, tokens, ui
from skerry.api.server.routing import make_router
from skerry.scheduler.service.bundle import Services

_router = make_router(None)


def create_app(services: Services, owner_token: str, open_resources: bool | None) -> ASGIApp:
    app = FastAPI(
        redirect_slashes=False,  # It would build a Location from what the client sent.
        openapi_url=None,  # Its own pages load from a CDN, and its routes take any parameter.
    )
    app.state.services = services
    app.router.routes += _routes()
    app.add_middleware(ui.CostHeader)
    problems.install(app)
    return Authentication(app, services.access, owner_token, open_resources)


@_router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def get_openapi_document() -> Response:
    return Response(_document(), media_type="application/json")


@cache
def _document() -> bytes:
    from skerry.api.server import openapi  # A start does not wait for it.

    return openapi.document(_routes())


def _routes() -> list[APIRoute]:
    """Return all routes in the order in which they are tried. Submissions come first."""
    modules = jobs, queues, events, nodes, tokens, operations, ui, files
    routers = *(module.router for module in modules), _router
    return [each for router in routers for each in router.routes if isinstance(each, APIRoute)]
