"""Telling the page what each of its requests cost the daemon, so that it can pace itself.

It cannot time them: most of what it would see is the network, and waiting for a turn.
"""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ASKS = b"x-skerry-page", b"1"


class CostHeader:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _ASKS not in scope.get("headers", ()):
            return await self._app(scope, receive, send)
        began = time.thread_time()

        async def send_with_cost(message: Message) -> None:
            if message["type"] == "http.response.start":
                cost = b"x-cpu-ms", b"%.1f" % (1000 * (time.thread_time() - began))
                message = {**message, "headers": [*message["headers"], cost]}
            await send(message)

        return await self._app(scope, receive, send_with_cost)
