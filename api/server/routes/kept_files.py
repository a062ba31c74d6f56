"""The routes that list and download the files which a job has kept."""

from collections.abc import AsyncIterator

from pydantic import Field
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.responses import StreamingResponse

from skerry.api.server.routing import Json, Router
from skerry.scheduler.model.views.jobs import KeptFilesView
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import FileRange, Query

route = Router("jobs")


class _FilePath(PathConvertor):
    regex = "(?s:.+)"  # A file's name may hold a line break.


register_url_convertor("file", _FilePath())


class _ListingQuery(Query):
    limit: int | None = Field(None, ge=0, lt=2**62)
    """List only the first so many. By default, all."""


class Download(StreamingResponse):
    """The file's bytes."""

    media_type = "application/octet-stream"

    def __init__(self, size: int, chunks: AsyncIterator[bytes]) -> None:
        # Shown as a page of this origin, a job's file could read the token of whoever opens it.
        headers = {
            "Content-Disposition": "attachment",
            "Content-Security-Policy": "sandbox; default-src 'none'",
            "X-Content-Type-Options": "nosniff",
            "Content-Length": str(size),
            "X-Accel-Buffering": "no",
        }
        super().__init__(chunks, headers=headers)


@route("GET /v1/jobs/{id}/files")
async def list_files(
    services: Services, caller: Caller, id: str, query: _ListingQuery
) -> Json[KeptFilesView]:
    """The files that the job has kept, in the order of their paths. 409 until it is inactive."""
    return await Json.sliced(await services.kept_files.listing(caller, id, query.limit))


@route("GET /v1/jobs/{id}/files/{path:file}")
async def get_kept_file(
    services: Services, caller: Caller, id: str, path: str, query: FileRange
) -> Download:
    """One of those files. The slashes in its path need no escaping."""
    return Download(*await services.kept_files.read(caller, id, path, query))
