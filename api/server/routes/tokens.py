"""Routes about users: who is asking, and the tokens that an admin hands out."""

from typing import Any

from fastapi import APIRouter, Request, Response

from skerry.api.server import bodies
from skerry.api.server.auth import Access, caller_of, require_admin
from skerry.api.server.dependencies import body_example, daemon_of, decode, read_body, reply
from skerry.api.server.problems import ProblemError
from skerry.scheduler.store.database import StoreError
from skerry.scheduler.store.tokens import Role, Token

router = APIRouter(prefix="/v1", tags=["users"])

_EXAMPLE = {"user": "ada", "role": "user", "label": "laptop", "lifetime": "90d"}
_ROOT_NOTICE = "Jobs of this token run as root, so its holder can do anything on this machine."


@router.get("/whoami")
async def whoami(request: Request) -> Response:
    """The caller's user and role, and the uid that their jobs run as."""
    user, role, *_ = caller_of(request)
    return reply({"user": user.name, "uid": user.uid, "role": role})


@router.post("/tokens", status_code=201, openapi_extra=body_example(_EXAMPLE))
async def create_token(request: Request) -> Response:
    """The reply's `token` is shown this once: only a digest is stored."""
    require_admin(request, "create a token")
    daemon_of(request).store.check_place()
    access = _access(request)
    wanted = await decode(await read_body(request), bodies.read_new_token)
    user = access.accounts.user_named(wanted.user)
    token, secret = access.tokens.create(user, wanted.role, wanted.label, wanted.lifetime)
    runs_as_root = user.uid == 0 and wanted.role is not Role.READ_ONLY
    notice = _ROOT_NOTICE if runs_as_root else access.accounts.notice
    made = _view(token) | {"token": secret, "warnings": [notice] if notice else []}
    return reply(made, 201, {"Cache-Control": "no-store"})


@router.get("/tokens")
async def list_tokens(request: Request) -> Response:
    require_admin(request, "list tokens")
    return reply({"tokens": [_view(token) for token in _access(request).tokens.all()]})


@router.delete("/tokens/{id}")
async def revoke_token(request: Request, id: int) -> Response:
    """Its open requests end. Its jobs carry on, but their tokens keep to their own instances."""
    require_admin(request, "revoke a token")
    try:
        token = _access(request).tokens.revoke(id)
        daemon_of(request).store.check_place()
    except StoreError as error:
        raise StoreError(f"{error}; the token is refused, but may work after a restart") from None
    return _reply(token)


@router.post("/tokens/{id}/confirm")
async def confirm_token(request: Request, id: int) -> Response:
    """Turn on a token that has been off since a backup was restored. Harmless if it is on."""
    require_admin(request, "confirm a token")
    daemon_of(request).store.check_place()
    return _reply(_access(request).tokens.confirm(id))


def _reply(token: Token | None) -> Response:
    if token is None:
        raise ProblemError(404, "there is no token with this id; `skerry token list` shows them")
    return reply(_view(token))


def _access(request: Request) -> Access:
    access: Access = request.app.state.access
    return access


def _view(token: Token) -> dict[str, Any]:
    return token._asdict() | {"user": token.user.name}
