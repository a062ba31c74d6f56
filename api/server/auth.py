"""Who is asking: the peer's uid on the Unix socket, a bearer token over TCP."""

import hmac
import ipaddress
import os
import pwd
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.server.problems import ProblemError
from skerry.scheduler.job_tokens import JOB_TOKEN_PREFIX, JobTokens
from skerry.scheduler.submission import User

_PUBLIC_PATHS = {"/healthz", "/docs", "/openapi.json", "/v1/schema/jobspec", "/"}
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Caller(NamedTuple):
    user: User
    is_admin: bool


class Access(NamedTuple):
    owner_token: str
    open_resources: bool | None  # None: only to a client on this machine


class Authentication:
    """Middleware, so that a route is closed unless it is listed here as open."""

    def __init__(self, app: ASGIApp, access: Access, job_tokens: JobTokens) -> None:
        self._app = app
        self._access = access
        self._job_tokens = job_tokens
        self._owner = Caller(_own_user(), is_admin=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["state"]["caller"] = self._identify(scope)
        except ProblemError as problem:
            await problem.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, scope: Scope) -> Caller | None:
        if scope["path"] in _PUBLIC_PATHS:
            return None
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        peer_uid = scope["state"].get("peer_uid")
        if peer_uid not in (None, self._owner.user.uid):
            raise ProblemError(403, f"this socket serves only {self._owner.user.name}")
        if hmac.compare_digest(token.encode("latin-1"), self._access.owner_token.encode()):
            return self._owner
        if self._job_tokens.holder(token):
            return Caller(self._owner.user, is_admin=False)
        if peer_uid is not None and not token.startswith(JOB_TOKEN_PREFIX):
            return self._owner
        if token:
            raise ProblemError(
                401, "this token is not valid here, or its job has ended", _CHALLENGE
            )
        if self._is_open(scope, headers):
            return None
        raise ProblemError(
            401,
            "this route needs the header 'Authorization: Bearer TOKEN'; "
            "the token is in the file 'token' in the daemon's state directory",
            _CHALLENGE,
        )

    def _is_open(self, scope: Scope, headers: Headers) -> bool:
        if (scope["method"], scope["path"]) != ("GET", "/v1/resources"):
            return False
        if self._access.open_resources is not None:
            return self._access.open_resources
        # The Host check stops DNS rebinding; a proxy on this machine makes every peer loopback.
        return (
            is_loopback(scope["client"][0] if scope["client"] else "")
            and is_loopback(_host_name(headers.get("host", "")))
            and not any(name in headers for name in _FORWARDING_HEADERS)
        )


def caller_of(request: Request) -> Caller:
    caller: Caller | None = request.scope["state"]["caller"]
    assert caller is not None, f"{request.url.path} is open, yet it asks who is calling"
    return caller


def require_admin(request: Request, action: str) -> None:
    if not caller_of(request).is_admin:
        raise ProblemError(403, f"only an admin may {action}, and a job's token is never one")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _host_name(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _own_user() -> User:
    uid = os.geteuid()
    try:
        return User(pwd.getpwuid(uid).pw_name, uid)
    except KeyError:  # as in a container started with --user
        return User(str(uid), uid)
