"""The static files of the web page, and of Swagger UI at /docs."""

import zlib
from functools import cache
from importlib import resources
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

from skerry.api.server.auth import PAGE_FILES
from skerry.api.server.routing import Router
from skerry.jobspec.errors import quote
from skerry.scheduler.service.errors import NotFoundError

route = Router(None)

_PAGES = {"/": "index.html", "/docs": "docs.html"}
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; img-src 'self'"
)
# Trusted types make the browser refuse to turn any string into markup.
_PAGE_POLICY = f"{_POLICY}; require-trusted-types-for 'script'; trusted-types 'none'"
# Swagger UI does that with descriptions, and has its icons in its style sheet.
_DOCS_POLICY = f"{_POLICY} data:"


@route("GET /")
@route("GET /docs")
@route(f"GET {PAGE_FILES}{{name}}")
async def get_file(request: Request) -> Response:
    path = request.scope["path"]
    name = _PAGES.get(path) or path.removeprefix(PAGE_FILES)
    package = "fastapi_swagger.resources" if name.startswith("swagger") else "skerry.api.web"
    if name not in (files := _files_of(package)):
        raise NotFoundError(f"the page has no file {quote(name)}")
    content, media_type, tag = files[name]
    headers = {
        "Content-Security-Policy": _DOCS_POLICY if name == "docs.html" else _PAGE_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
        "ETag": tag,
    }
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, headers)
    return Response(content, 200, headers, media_type)


@cache
def _files_of(package: str) -> dict[str, tuple[bytes, str, str]]:
    """Return the content, media type and tag of each file, by name.

    They are read once, so that a daemon which outlives an upgrade serves the page that suits it.
    """
    files = {}
    for file in resources.files(package).iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            content = file.read_bytes()
            files[file.name] = content, media_type, f'"{zlib.crc32(content):x}"'
    return files
