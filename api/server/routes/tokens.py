"""Routes about users: who is asking, and the tokens that an admin hands out."""

from skerry.api.server.bodies import TokenRequest
from skerry.api.server.routing import Json, Router
from skerry.scheduler.model.views import access as views
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller

route = Router("users")


@route("GET /v1/whoami")
async def whoami(services: Services, caller: Caller) -> Json[views.CallerView]:
    """The caller's user and role, and the uid that their jobs run as."""
    return Json(services.access.whoami(caller))


@route("POST /v1/tokens", 201, admin_to="create a token")
async def create_token(
    services: Services, caller: Caller, new: TokenRequest
) -> Json[views.NewTokenView]:
    """Issue a token, as an admin. Its secret is shown this once: only a digest is stored."""
    token = services.access.create_token(caller, new.user, new.role, new.label, new.lifetime)
    return Json(token, 201, {"Cache-Control": "no-store"})


@route("GET /v1/tokens")
async def list_tokens(services: Services, caller: Caller) -> Json[views.TokensView]:
    """The tokens that an admin has issued, without their secrets."""
    return Json(services.access.list_tokens(caller))


@route("DELETE /v1/tokens/{id}")
async def revoke_token(services: Services, caller: Caller, id: int) -> Json[views.TokenView]:
    """Revoke a token, which ends its open requests.

    Its jobs carry on, but their tokens keep to their own instances.
    """
    return Json(services.access.revoke_token(caller, id))


@route("POST /v1/tokens/{id}/confirm")
async def confirm_token(services: Services, caller: Caller, id: int) -> Json[views.TokenView]:
    """Turn on a token that has been off since a backup was restored. Harmless if it is on."""
    return Json(services.access.confirm_token(caller, id))
