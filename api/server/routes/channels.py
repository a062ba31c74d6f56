"""The route that leads into a running job, over a WebSocket."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from skerry.api.server import problems
from skerry.api.server.routing import Router
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.channels import Carry
from skerry.scheduler.service.permissions import Caller

route = Router(None)  # OpenAPI cannot describe a WebSocket.

_GONE = OSError, RuntimeError  # Uvicorn raises the second once a ping has gone unanswered.
_NO_UPGRADE = (
    "this route needs a WebSocket; a proxy on the way must pass on the headers Upgrade and "
    "Connection"
)


class Channel(Response):
    """The connection has become a WebSocket."""

    def __init__(self, carry: Carry) -> None:
        super().__init__()
        self._carry = carry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        await receive()  # that it has connected
        await send({"type": "websocket.accept"})
        await self._carry(self)
        with suppress(*_GONE):
            await send({"type": "websocket.close"})

    async def receive(self) -> bytes:
        event = await self._receive()
        if event["type"] != "websocket.receive":
            raise ConnectionResetError
        message: bytes = event.get("bytes") or event.get("text", "").encode()
        return message

    async def send(self, message: bytes) -> None:
        try:
            await self._send({"type": "websocket.send", "bytes": message})
        except _GONE:
            raise ConnectionResetError from None


@route("GET /v1/jobs/{id}/channel")
async def open_channel(request: Request, services: Services, caller: Caller, id: str) -> Channel:
    """A WebSocket to the job's stdin or terminal, a command inside it, or one of its ports."""
    carry = services.channels.admit(caller, id)
    if "subprotocols" not in request.scope:
        raise problems.UpgradeRequiredError(_NO_UPGRADE)
    return Channel(carry)
