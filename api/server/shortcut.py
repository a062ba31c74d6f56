"""A plain `POST /v1/jobs` goes straight to its route, past FastAPI's routing and parsing."""

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.server import problems
from skerry.api.server.routes import submit
from skerry.jobspec.errors import SkerryError


class SubmitShortcut:
    """Anything with parameters to check, or to refuse, is left to FastAPI."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/v1/jobs" or scope["method"] != "POST" or scope["query_string"]:
            return await self._app(scope, receive, send)
        scope["app"] = self._app  # as FastAPI would have it
        request = Request(scope, receive)
        key = request.headers.get("idempotency-key")
        if key is not None and not 0 < len(key) <= submit.KEY_LENGTH:
            return await self._app(scope, receive, send)
        try:
            response = await submit.submit(request, key=key)
        except (SkerryError, ClientDisconnect, OSError) as error:
            response = await problems.respond(request, error)
        return await response(scope, receive, send)
