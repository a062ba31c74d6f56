"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from starlette.types import ASGIApp

from skerry.api.server import openapi, problems
from skerry.api.server.auth import Authentication
from skerry.api.server.dependencies import reply
from skerry.api.server.page_cost import CostHeader
from skerry.api.server.routes import (
    backup,
    events,
    jobs,
    machine,
    monitoring,
    nodes,
    queues,
    tokens,
    ui,
)
from skerry.api.server.routing import Route
from skerry.jobspec.validator import schema
from skerry.scheduler.runtime import Runtime


def create_app(instance: Runtime, owner_token: str, open_resources: bool | None) -> ASGIApp:
    app = FastAPI(
        title="Skerry",
        summary="Schedules Flux jobspecs on cores, GPUs and MIG slices.",
        version=version("skerry"),
        redirect_slashes=False,  # It would build a Location from what the client sent.
        docs_url=None,  # FastAPI's pages load from a CDN; page_routes has our own.
        redoc_url=None,
        openapi_url=None,  # Its own route would take any parameter.
    )
    app.state.instance = instance
    app.state.services = instance.services
    app.router.route_class = Route
    for routes in (
        jobs,
        queues,
        events,
        nodes,
        machine,
        tokens,
        backup,
        monitoring,
        ui,
    ):
        app.router.routes += routes.router.routes
    app.add_api_route("/healthz", _healthz, tags=["service"], summary="Liveness")
    app.add_api_route("/healthz", _healthz, methods=["HEAD"], include_in_schema=False)
    app.add_api_route("/v1/schema/jobspec", _schema, tags=["service"], summary="Jobspec schema")
    app.add_middleware(CostHeader)
    problems.install(app)
    openapi.complete(app)
    return Authentication(app, instance.services.access, owner_token, open_resources)


async def _healthz() -> Response:
    return reply({"status": "ok"})


async def _schema() -> Response:
    return reply(schema())
