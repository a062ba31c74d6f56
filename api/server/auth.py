"""Who is asking: the peer's uid on the Unix socket, a bearer token over TCP.

This is on the path of every request, so it works from memory, but for one row of a job's.
"""

import hmac
import time
from typing import NamedTuple

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.server import browsers
from skerry.api.server.accounts import Accounts
from skerry.api.server.problems import ProblemError
from skerry.api.server.revocation import UnderWay
from skerry.scheduler.daemon.job_tokens import JOB_TOKEN_PREFIX, JobTokens
from skerry.scheduler.model.job import DEFAULT_URGENCY
from skerry.scheduler.model.submission import User
from skerry.scheduler.store.tokens import USER_TOKEN_PREFIX, Role, Tokens

PUBLIC_PATHS = {"/healthz", "/docs", "/openapi.json", "/v1/schema/jobspec", "/"}
PAGE_FILES = "/web/"  # All below it is public too.
_POSTS_THAT_CHANGE_NOTHING = {"/v1/fit", "/v1/jobs/status", "/v1/jobs/wait", "/ui/draft"}
CHALLENGE = {"WWW-Authenticate": "Bearer"}

_INVALID = "this token is not valid here: it is unknown, revoked or expired, or its job has ended"
_UNCONFIRMED = (
    "this token is off: the daemon's state was restored from a backup, and the token may have been "
    "revoked since; an admin can turn it on with `skerry token confirm`"
)
CONFINED = (
    "this job goes back to a token that is revoked, or off since a restore, so its own token "
    "serves only for the job itself and within its nested instance"
)


class Caller(NamedTuple):
    user: User
    role: Role
    instance: int = 0  # the job that owns the instance which its token is for
    job: int = 0  # whose token it has, if a job's
    token: int | None = None  # the issued token that it has, or that this job goes back to
    t_expires: float | None = None

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    @property
    def within(self) -> int | None:
        """The instance whose script it may be, or a job of. Whoever only attaches is neither."""
        return self.instance if self.role is Role.USER and (self.job or self.token) else None

    def may_see_inside(self, owner: str) -> bool:
        """Whether a job of this user's is the caller's to read and to cancel."""
        return self.role is Role.ADMIN or self.user.name == owner


class Access(NamedTuple):
    owner_token: str
    open_resources: bool | None  # None: only to a client on this machine
    accounts: Accounts
    tokens: Tokens


class Authentication:
    """Middleware, so that a route is closed unless it is listed here as open."""

    def __init__(self, app: ASGIApp, access: Access, job_tokens: JobTokens) -> None:
        self._app = app
        self._access = access
        self._accounts = access.accounts
        self._job_tokens = job_tokens
        self._owner = Caller(access.accounts.own, Role.ADMIN)
        self._owner_token = access.owner_token.encode()
        self._under_way = UnderWay(app, self._refusal)
        access.tokens.on_revoke.append(self._under_way.review)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            caller = scope["state"]["caller"] = self._admit(scope)
        except ProblemError as problem:
            await problem.response()(scope, receive, send)
            return
        if caller is None or caller.token is None:
            await self._app(scope, receive, send)
        else:
            seconds = caller.t_expires and caller.t_expires - time.time()
            await self._under_way.serve(scope, receive, send, seconds)

    def _refusal(self, scope: Scope) -> ProblemError | None:
        """For a request that was admitted."""
        caller: Caller = scope["state"]["caller"]
        if not self._access.tokens.has_lapsed(caller.token, caller.user.name):
            return None
        if not caller.job:
            return ProblemError(401, _INVALID, CHALLENGE)
        return ProblemError(403, CONFINED) if scope["state"].get("has_left_instance") else None

    def _admit(self, scope: Scope) -> Caller | None:
        if scope["path"] in PUBLIC_PATHS or scope["path"].startswith(PAGE_FILES):
            return None
        headers = dict(scope["headers"])
        if browsers.is_from_another_site(headers):
            raise ProblemError(403, "a page of another site may not use this API")
        caller = self._identify(scope["state"].get("peer_uid"), headers)
        if caller is None:
            if self._is_open(scope, headers):
                return None
            raise ProblemError(
                401,
                "this route needs the header 'Authorization: Bearer TOKEN'; the owner's token is "
                "in the file 'token' in the daemon's state directory",
                CHALLENGE,
            )
        if caller.role is Role.READ_ONLY and not _changes_nothing(scope):
            raise ProblemError(403, "this token is read-only")
        return caller

    def _identify(self, peer_uid: int | None, headers: browsers.RawHeaders) -> Caller | None:
        own = self._accounts.own
        if peer_uid not in (None, own.uid) and not self._accounts.are_separate:
            raise ProblemError(403, f"this socket serves only {own.name}")
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        secret = secret.strip() if scheme.lower() == b"bearer" else b""
        if hmac.compare_digest(secret, self._owner_token):
            return self._owner
        token = secret.decode("latin-1")
        # On the socket, any other token is taken to be meant for another daemon.
        if token.startswith((JOB_TOKEN_PREFIX, USER_TOKEN_PREFIX)) or (token and peer_uid is None):
            return self._holder(token)
        if peer_uid is None or browsers.may_be_relayed(headers):
            return None
        if peer_uid == own.uid:
            return self._owner
        if name := self._accounts.name_of(peer_uid):
            return Caller(User(name, peer_uid), Role.USER)
        raise ProblemError(403, f"uid {peer_uid} has no account here, so no job can run as it")

    def _holder(self, secret: str) -> Caller:
        if secret.startswith(JOB_TOKEN_PREFIX):
            if job := self._job_tokens.holder(secret):
                instance = job.id if job.attributes.nested else job.attributes.parent
                origin = self._job_tokens.origin_of(job.id)
                return Caller(
                    User(job.attributes.user, job.uid), Role.USER, instance, job.id, origin
                )
        elif token := self._access.tokens.find(secret):
            user = self._accounts.acting(token.user)
            return Caller(user, token.role, token=token.id, t_expires=token.t_expires)
        elif self._access.tokens.is_unconfirmed(secret):
            raise ProblemError(401, _UNCONFIRMED, CHALLENGE)
        raise ProblemError(401, _INVALID, CHALLENGE)

    def _is_open(self, scope: Scope, headers: browsers.RawHeaders) -> bool:
        if (scope["method"], scope["path"]) != ("GET", "/v1/resources"):
            return False
        if self._access.open_resources is not None:
            return self._access.open_resources
        return browsers.is_direct_and_local(scope["client"][0] if scope["client"] else "", headers)


def _changes_nothing(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") or scope["path"] in _POSTS_THAT_CHANGE_NOTHING


def caller_of(request: Request) -> Caller:
    caller: Caller | None = request.scope["state"]["caller"]
    assert caller is not None, f"{request.url.path} is open, yet it asks who is calling"
    return caller


def may_leave_instance(request: Request) -> bool:
    """Asked before a job's token reaches beyond its own instance. A revocation may yet end that."""
    caller = caller_of(request)
    request.scope["state"]["has_left_instance"] = True
    return not request.app.state.access.tokens.has_lapsed(caller.token, caller.user.name)


def require_right_to_urgency(request: Request, instance: int) -> None:
    """Above the default. In an instance of one's own it passes nobody else's jobs."""
    state = request.app.state
    is_owner = caller_of(request).user.name == state.access.accounts.own.name
    if not (instance or (state.instance.options.is_private and is_owner)):
        require_admin(request, f"raise urgency above {DEFAULT_URGENCY}")


def require_admin(request: Request, action: str) -> None:
    if not caller_of(request).is_admin:
        is_job = f" {JOB_TOKEN_PREFIX}" in request.headers.get("authorization", "")
        hint = ", and a job's token is never one" if is_job else ""
        raise ProblemError(403, f"only an admin may {action}{hint}")
