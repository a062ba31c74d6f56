"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse

from skerry.api.server import (
    backup_routes,
    job_routes,
    machine_routes,
    openapi,
    problems,
    resource_routes,
    submit_routes,
    token_routes,
)
from skerry.api.server.auth import Access, Authentication
from skerry.api.server.exchange import reply
from skerry.api.server.shortcut import SubmitShortcut
from skerry.jobspec.validator import schema
from skerry.scheduler.instance import Instance


def create_app(instance: Instance, access: Access) -> FastAPI:
    app = FastAPI(
        title="Skerry",
        summary="Schedules Flux jobspecs on cores, GPUs and MIG slices.",
        version=version("skerry"),
        redirect_slashes=False,  # It would build a Location from what the client sent.
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    app.state.instance = instance
    app.state.access = access
    for routes in (
        submit_routes,
        job_routes,
        resource_routes,
        machine_routes,
        token_routes,
        backup_routes,
    ):
        app.include_router(routes.router)
    app.add_api_route("/healthz", _healthz, tags=["service"], summary="Liveness")
    app.add_api_route("/healthz", _healthz, methods=["HEAD"], include_in_schema=False)
    app.add_api_route("/v1/schema/jobspec", _schema, tags=["service"], summary="Jobspec schema")
    app.add_api_route("/", _home, include_in_schema=False)
    app.add_middleware(SubmitShortcut)  # The middleware that is added last runs first.
    app.add_middleware(Authentication, access=access, job_tokens=instance.daemon.job_tokens)
    problems.install(app)
    openapi.complete(app)
    return app


async def _healthz() -> Response:
    return reply({"status": "ok"})


async def _schema() -> Response:
    return reply(schema())


async def _home() -> Response:
    return RedirectResponse("docs")
