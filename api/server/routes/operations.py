"""The routes about the daemon itself: liveness, metrics, backups and the jobspec's schema."""

from typing import Literal

from starlette.responses import Response, StreamingResponse
from typing_extensions import TypedDict

from skerry.api.server.routing import Json, Router
from skerry.jobspec.validator import schema
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller

route = Router("service")


class HealthView(TypedDict):
    """The daemon is alive."""

    status: Literal["ok"]


class Metrics(Response):
    """Prometheus's text format."""

    media_type = "text/plain; version=0.0.4; charset=utf-8"


class DatabaseFile(StreamingResponse):
    """An SQLite file."""

    media_type = "application/vnd.sqlite3"


@route("GET /healthz")
@route("HEAD /healthz")
async def check_health() -> Json[HealthView]:
    """Answer as long as the daemon serves requests."""
    return Json({"status": "ok"})


@route("GET /metrics")
async def get_metrics(services: Services) -> Metrics:
    """The metrics, for Prometheus. A read-only token will do."""
    return Metrics(await services.operations.metrics())


@route("GET /v1/backup")
async def get_backup(services: Services, caller: Caller) -> DatabaseFile:
    """A consistent copy of the database, without output, for an admin. Jobs carry on meanwhile."""
    size, chunks = await services.operations.backup(caller)
    return DatabaseFile(chunks, headers={"Content-Length": str(size)})


@route("GET /v1/schema/jobspec")
async def get_jobspec_schema() -> Json[dict[str, object]]:
    """The JSON Schema of a jobspec and its short form."""
    return Json(schema())
