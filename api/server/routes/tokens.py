"""Routes about users: who is asking, and the tokens that an admin hands out."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator
from pydantic.config import JsonDict

from skerry.api.server.routing import Body, CallerDep, Json, ServicesDep, body, make_router
from skerry.jobspec import duration
from skerry.jobspec.limits import DURATION
from skerry.scheduler.model.views import access as views
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import limits

router = make_router("users", "/v1")

_EXAMPLE: JsonDict = {"user": "ada", "role": "user", "label": "laptop", "lifetime": "90d"}
_USER_NAME = re.compile(r"\w[\w.@$\\-]{0,63}")  # Active Directory's names hold @, $ and \


def _seconds(written: object) -> float:
    # A bare number is minutes in `skerry submit -t` and seconds in a jobspec.
    has_unit = isinstance(written, str) and written[-1:].isalpha()
    if has_unit and 0 < (seconds := duration.parse(str(written))) <= DURATION:
        return seconds
    raise ValueError("expected a time above zero with a unit, such as 90d or 12h")


_Lifetime = Annotated[float, BeforeValidator(_seconds), WithJsonSchema({"type": "string"})]


class TokenRequest(Body, json_schema_extra={"examples": [_EXAMPLE]}):
    """The token to issue."""

    user: str
    role: Role = Field(Role.USER, strict=False)
    label: str | None = Field(None, max_length=limits.TOKEN_LABEL)
    lifetime: _Lifetime | None = None
    """A time with a unit. By default, the token lasts until it is revoked."""

    @field_validator("user")
    @classmethod
    def _check_user(cls, name: str) -> str:
        if not _USER_NAME.fullmatch(name):
            raise ValueError("expected a user's name: up to 64 letters, digits and ._-@$")
        return name


@router.get("/whoami")
async def whoami(services: ServicesDep, caller: CallerDep) -> Json[views.CallerView]:
    """The caller's user and role, and the uid that their jobs run as."""
    return Json(services.access.whoami(caller))


@router.post("/tokens", status_code=201)
async def create_token(
    services: ServicesDep, caller: CallerDep, new: Annotated[TokenRequest, body(TokenRequest)]
) -> Json[views.NewTokenView]:
    """Issue a token, as an admin. Its secret is shown this once: only a digest is stored."""
    token = services.access.create_token(caller, new.user, new.role, new.label, new.lifetime)
    return Json(token, 201, {"Cache-Control": "no-store"})


@router.get("/tokens")
async def list_tokens(services: ServicesDep, caller: CallerDep) -> Json[views.TokensView]:
    """The tokens that an admin has issued, without their secrets."""
    return Json(services.access.list_tokens(caller))


@router.delete("/tokens/{id}")
async def revoke_token(services: ServicesDep, caller: CallerDep, id: int) -> Json[views.TokenView]:
    """Revoke a token, which ends its open requests.

    Its jobs carry on, but their tokens keep to their own instances.
    """
    return Json(services.access.revoke_token(caller, id))


@router.post("/tokens/{id}/confirm")
async def confirm_token(services: ServicesDep, caller: CallerDep, id: int) -> Json[views.TokenView]:
    """Turn on a token that has been off since a backup was restored. Harmless if it is on."""
    return Json(services.access.confirm_token(caller, id))
