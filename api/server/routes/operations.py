"""The routes about the daemon itself: liveness, metrics, backups and the jobspec's schema."""

from typing import Literal

from fastapi import Response
from fastapi.responses import StreamingResponse
from typing_extensions import TypedDict

from skerry.api.server.routing import CallerDep, Json, ServicesDep, make_router
from skerry.jobspec.validator import schema

router = make_router("service")


class HealthView(TypedDict):
    """The daemon is alive."""

    status: Literal["ok"]


class Metrics(Response):
    """Prometheus's text format."""

    media_type = "text/plain; version=0.0.4; charset=utf-8"


class DatabaseFile(StreamingResponse):
    """An SQLite file."""

    media_type = "application/vnd.sqlite3"


@router.get("/healthz")
@router.head("/healthz", include_in_schema=False)
async def check_health() -> Json[HealthView]:
    """Answer as long as the daemon serves requests."""
    return Json({"status": "ok"})


@router.get("/metrics")
async def get_metrics(services: ServicesDep) -> Metrics:
    """The metrics, for Prometheus. A read-only token will do."""
    return Metrics(await services.operations.metrics())


@router.get("/v1/backup")
async def get_backup(services: ServicesDep, caller: CallerDep) -> DatabaseFile:
    """A consistent copy of the database, without output, for an admin. Jobs carry on meanwhile."""
    size, chunks = await services.operations.backup(caller)
    return DatabaseFile(chunks, headers={"Content-Length": str(size)})


@router.get("/v1/schema/jobspec")
async def get_jobspec_schema() -> Json[dict[str, object]]:
    """The JSON Schema of a jobspec and its short form."""
    return Json(schema())
