"""The web page's files, and the routes under /ui/ that only the page uses.

Those are no part of the API: the page and the daemon come in one package and change together.
"""

import asyncio
import time
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Query, Request, Response

from skerry.api.server import page_draft, page_job, page_map, page_timeline
from skerry.api.server.auth import PAGE_FILES
from skerry.api.server.body_limits import decode, read_body
from skerry.api.server.dependencies import daemon_of, instance_of, reply
from skerry.api.server.lookup import InstanceParameter, any_job, instance_meant, owned_job
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec.wording import quote
from skerry.scheduler.node.launch.output import kept_path

router = make_router(None)

_FOLDER = Path(__file__).parents[2] / "web"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted types make the browser refuse to turn any string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_NODES_AT_ONCE = 16


@router.get("/")
async def home(request: Request) -> Response:
    return await static_file(request, "index.html")


@router.get("/docs")
async def reference(request: Request) -> Response:
    return await static_file(request, "reference.html")


@router.get(PAGE_FILES + "{name}")
async def static_file(request: Request, name: str) -> Response:
    if name not in _files():
        raise ProblemError(404, f"the page has no file {quote(name)}")
    content, media_type = _files()[name]
    tag = f'"{zlib.crc32(content):x}"'
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, _HEADERS | {"ETag": tag})
    return Response(content, 200, _HEADERS | {"ETag": tag}, media_type)


@router.get("/ui/map")
async def cluster_map(
    request: Request, known: str = "", instance: InstanceParameter = None
) -> Response:
    """`known` is the digest of a layout that need not be sent again."""
    body = page_map.overview(daemon_of(request), instance_meant(request), known)
    return reply(body | {"now": time.time(), "rehearsal": instance_of(request).rehearsal})


@router.get("/ui/nodes")
async def nodes(
    request: Request,
    name: Annotated[Sequence[str], Query(max_length=_NODES_AT_ONCE)] = (),
    instance: InstanceParameter = None,
) -> Response:
    return reply({"nodes": page_map.nodes(daemon_of(request), instance_meant(request), name)})


@router.get("/ui/timeline")
async def timeline(
    request: Request,
    seconds: Annotated[float, Query(ge=1, allow_inf_nan=False)],
    instance: InstanceParameter = None,
) -> Response:
    owner, now = instance_meant(request), time.time()
    return reply(await page_timeline.around(daemon_of(request), owner, now - seconds, now))


@router.get("/ui/jobs/{id}/ties")
async def ties(request: Request, id: str) -> Response:
    return reply(page_job.ties(daemon_of(request).reader, any_job(request, id)))


@router.get("/ui/jobs/{id}/tail")
async def tail(
    request: Request,
    id: str,
    stream: Literal["stdout", "stderr"],
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
) -> Response:
    path = kept_path(instance_of(request).state, owned_job(request, id).id, stream)
    offset, data = await asyncio.to_thread(page_job.tail, path, after)
    headers = {"X-Offset": str(offset), "X-Content-Type-Options": "nosniff"}
    return Response(data, 200, headers, "application/octet-stream")


@router.post("/ui/draft")
async def draft(request: Request) -> Response:
    return reply(await decode(await read_body(request), page_draft.read))


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read once, so that a daemon which outlives an upgrade serves the page that suits it."""
    paths = (path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES)
    return {path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix]) for path in paths}
