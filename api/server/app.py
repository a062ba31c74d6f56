"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI, Response
from starlette.types import ASGIApp

from skerry.api.server import (
    backup_routes,
    event_routes,
    failure_routes,
    job_routes,
    machine_routes,
    many_routes,
    monitoring_routes,
    openapi,
    page_routes,
    parameters,
    problems,
    queue_routes,
    resource_routes,
    submit_routes,
    token_routes,
)
from skerry.api.server.auth import Access, Authentication
from skerry.api.server.exchange import reply
from skerry.api.server.page_cost import CostHeader
from skerry.api.server.shortcut import SubmitShortcut
from skerry.jobspec.validator import schema
from skerry.scheduler.daemon.instance import Instance


def create_app(instance: Instance, access: Access) -> ASGIApp:
    app = FastAPI(
        title="Skerry",
        summary="Schedules Flux jobspecs on cores, GPUs and MIG slices.",
        version=version("skerry"),
        redirect_slashes=False,  # It would build a Location from what the client sent.
        docs_url=None,  # FastAPI's pages load from a CDN; page_routes has our own.
        redoc_url=None,
        openapi_url=None,  # Its own route would take any parameter.
        dependencies=[Depends(parameters.refuse_unread)],
    )
    app.state.instance = instance
    app.state.access = access
    for routes in (
        submit_routes,
        many_routes,
        job_routes,
        queue_routes,
        failure_routes,
        event_routes,
        resource_routes,
        machine_routes,
        token_routes,
        backup_routes,
        monitoring_routes,
        page_routes,
    ):
        app.include_router(routes.router)
    app.add_api_route("/healthz", _healthz, tags=["service"], summary="Liveness")
    app.add_api_route("/healthz", _healthz, methods=["HEAD"], include_in_schema=False)
    app.add_api_route("/v1/schema/jobspec", _schema, tags=["service"], summary="Jobspec schema")
    app.add_middleware(CostHeader)
    problems.install(app)
    openapi.complete(app)
    return Authentication(SubmitShortcut(app), access, instance.daemon.job_tokens)


async def _healthz() -> Response:
    return reply({"status": "ok"})


async def _schema() -> Response:
    return reply(schema())
