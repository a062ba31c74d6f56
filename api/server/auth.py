"""Who is asking: the peer's uid on the Unix socket, or a bearer token.

A route is closed unless it is listed here as open. A request that is under way when its token is
revoked or expires is ended.
"""

import asyncio
import hmac
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skerry.api.server import browsers, problems
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service.access import TOKEN_PREFIXES, AccessService
from skerry.scheduler.service.errors import ForbiddenError, UnauthenticatedError
from skerry.scheduler.service.permissions import Caller

PUBLIC_PATHS = {"/healthz", "/docs", "/openapi.json", "/v1/schema/jobspec", "/"}
PAGE_FILES = "/web/"  # All below it is public too.
_POSTS_THAT_CHANGE_NOTHING = {"/v1/fit", "/v1/jobs/status", "/v1/jobs/wait", "/ui/draft"}


class Authentication:
    """Middleware that puts the caller in the request's state, or refuses the request."""

    def __init__(
        self, app: ASGIApp, access: AccessService, owner_token: str, open_resources: bool | None
    ) -> None:
        """If `open_resources` is None, the listing is open only to a client on this machine."""
        self._app, self._access = app, access
        self._owner_token, self._open_resources = owner_token.encode(), open_resources
        self._revocable: dict[asyncio.Timeout, Caller] = {}  # the requests under way
        access.on_revoke(self._end_revoked)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("method", "GET")  # of a WebSocket
        try:
            try:
                caller = self._admit(scope)
            except UnauthenticatedError:
                token = _bearer(dict(scope["headers"])).decode("latin-1")
                if not await self._access.await_start(token):
                    raise
                caller = self._admit(scope)
            scope["state"]["caller"] = caller
        except SkerryError as error:
            await problems.of_error(error)(scope, receive, send)
            return
        if caller is None or caller.token is None:
            await self._app(scope, receive, send)
        else:
            await self._serve_revocably(caller, scope, receive, send)

    def _admit(self, scope: Scope) -> Caller | None:
        """Return the caller, or None for a request that needs none."""
        if scope["path"] in PUBLIC_PATHS or scope["path"].startswith(PAGE_FILES):
            return None
        headers = dict(scope["headers"])
        if browsers.is_from_another_site(headers):
            raise ForbiddenError("a page of another site may not use this API")
        caller = self._identify(scope["state"].get("peer_uid"), headers)
        if caller is None:
            if self._is_open(scope, headers):
                return None
            raise UnauthenticatedError(
                "this route needs the header 'Authorization: Bearer TOKEN'; the owner's token is "
                "in the file 'token' in the daemon's state directory"
            )
        if caller.role is Role.READ_ONLY and not _changes_nothing(scope):
            raise ForbiddenError("this token is read-only")
        return caller

    def _identify(self, peer_uid: int | None, headers: browsers.RawHeaders) -> Caller | None:
        if peer_uid is not None:
            self._access.check_peer(peer_uid)
        secret = _bearer(headers)
        if hmac.compare_digest(secret, self._owner_token):
            return self._access.owner
        token = secret.decode("latin-1")
        # On the socket, any other token is taken to be meant for another daemon.
        if token.startswith(TOKEN_PREFIXES) or (token and peer_uid is None):
            return self._access.identify_token(token)
        if peer_uid is None or browsers.may_be_relayed(headers):
            return None
        return self._access.identify_peer(peer_uid)

    def _is_open(self, scope: Scope, headers: browsers.RawHeaders) -> bool:
        if (scope["method"], scope["path"]) != ("GET", "/v1/resources"):
            return False
        if self._open_resources is not None:
            return self._open_resources
        return browsers.is_direct_and_local(scope["client"][0] if scope["client"] else "", headers)

    def _end_revoked(self) -> None:
        for timeout, caller in self._revocable.items():
            if self._access.why_revoked(caller) and not timeout.expired():
                timeout.reschedule(0)

    async def _serve_revocably(
        self, caller: Caller, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve a request for as long as its token holds."""
        head: Message | None = None
        is_complete = False

        async def note_and_send(message: Message) -> None:
            nonlocal head, is_complete
            await send(message)
            is_complete = head is not None and not message.get("more_body")
            head = head or message

        timeout = asyncio.timeout(caller.t_expires and caller.t_expires - time.time())
        try:
            async with timeout:
                self._revocable[timeout] = caller
                await self._app(scope, receive, note_and_send)
            return
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            del self._revocable[timeout]
        if head is None:
            why = self._access.why_revoked(caller) or UnauthenticatedError("this token has expired")
            await problems.of_error(why)(scope, receive, send)
        elif not is_complete and scope["type"] == "http":
            await _break_off(head, scope, receive, send)


async def _break_off(head: Message, scope: Scope, receive: Receive, send: Send) -> None:
    """End a reply whose head has been sent."""
    if dict(head["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
        await send({"type": "http.response.body"})
    else:  # A tidy end would say that the output or the list is complete.
        scope["state"]["hang_up"]()
        while (await receive())["type"] != "http.disconnect":
            pass


def _bearer(headers: browsers.RawHeaders) -> bytes:
    scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
    return secret.strip() if scheme.lower() == b"bearer" else b""


def _changes_nothing(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") or scope["path"] in _POSTS_THAT_CHANGE_NOTHING
