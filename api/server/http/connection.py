"""One HTTP connection, with the bounds that uvicorn leaves out: on slow, silent and greedy clients.

Time is counted in calls of `tick`. So a request costs no timer, and no client is blamed for a
moment in which the daemon itself was busy.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skerry.api.server.problems import document, response
from skerry.scheduler.model.views.problems import ProblemView
from skerry.scheduler.service import limits

_HEAD_TOO_LARGE = document(
    431, f"the request line and headers may hold {limits.HEAD_BYTES >> 10} KiB at most"
)
_TOO_MANY_PIPELINED = document(
    429, f"at most {limits.PIPELINED_REQUESTS} requests may wait on one connection"
)
_TOO_SLOW = document(
    408,
    f"the request came too slowly: send its headers within {limits.HEAD_SECONDS} s, and its body "
    f"at {limits.BODY_BYTES_A_SECOND >> 10} KiB a second or more",
)
_NOT_HTTP = document(400, "this is not valid HTTP/1.1")


class _JoiningWriter:
    """Holds back the head of a 201, whose body is at hand, so that both take one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self._is_first = transport, b"", True
        self.is_closing, self.close = transport.is_closing, transport.close

    def write(self, data: bytes) -> None:
        if self._is_first and data.startswith(b"HTTP/1.1 201 "):
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""
        self._is_first = False


class Connection(HttpToolsProtocol):
    """Uvicorn's protocol with a clock. It uses names that uvicorn does not document."""

    def __init__(
        self,
        *args: Any,
        on_backlog: Callable[["Connection"], None],
        on_end: Callable[["Connection"], None],
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._on_backlog, self._on_end = on_backlog, on_end
        self._refusal = _NOT_HTTP
        self._is_receiving = True  # a request is due, or has come in part
        self._head_bytes = 0  # received since the last request, or the last piece of a body
        self._seconds_left: float = limits.HEAD_SECONDS
        self._idle_seconds = 0
        self._unread = 0  # at the last tick
        self._unread_seconds = 0
        self._is_upgraded = False

    @property
    def is_serving(self) -> bool:
        return self._is_upgraded or (self.cycle is not None and not self.cycle.response_complete)

    @property
    def unread_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def tick(self) -> None:
        """Count a second against the client's limits, and end a connection that is over one."""
        unread = self.unread_bytes
        self._unread_seconds = self._unread_seconds + 1 if 0 < self._unread <= unread else 0
        self._unread = unread
        if self._unread_seconds >= limits.UNREAD_SECONDS:
            self.transport.abort()
        elif self.transport.is_closing() or self._is_upgraded:
            pass
        elif self._is_receiving:
            self._seconds_left -= not self.flow.read_paused
            if self._seconds_left < 0:
                self._refuse(_TOO_SLOW)
        elif not self.is_serving:
            self._idle_seconds += 1
            if self._idle_seconds > limits.IDLE_SECONDS:
                self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._is_receiving = True
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.HEAD_BYTES:
            self._refuse(_HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        # The parser turns an exception into a call of send_400_response.
        if self._head_bytes > limits.HEAD_BYTES and self._head_size() > limits.HEAD_BYTES:
            self._refusal = _HEAD_TOO_LARGE
            raise OverflowError
        if len(self.pipeline) >= limits.PIPELINED_REQUESTS:
            self._refusal = _TOO_MANY_PIPELINED
            raise OverflowError
        super().on_headers_complete()
        if self.cycle is not None and self.cycle.scope is self.scope:
            self.cycle.transport = _JoiningWriter(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:  # The rest of a refused body earns no time.
            earned = self._seconds_left + len(body) / limits.BODY_BYTES_A_SECOND
            self._seconds_left = min(earned, limits.BODY_SILENCE_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._head_bytes = self._idle_seconds = 0
        self._seconds_left = limits.HEAD_SECONDS
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        is_for_channel = self.url.partition(b"?")[0].endswith(b"/channel")
        return is_for_channel and self._get_upgrade() == b"websocket" and not self.is_serving

    def handle_websocket_upgrade(self) -> None:
        from skerry.api.server.http.websocket import WebSocket

        self.ws_protocol_class = partial(WebSocket, partial(self._on_end, self))  # type: ignore[assignment]
        self._is_upgraded = True
        super().handle_websocket_upgrade()

    def send_400_response(self, msg: str) -> None:
        self._refuse(self._refusal)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._on_backlog(self)

    def resume_writing(self) -> None:
        self._unread = 0
        super().resume_writing()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state["hang_up"] = transport.abort
        transport.set_write_buffer_limits(64 << 10)  # TLS would take eight times as much

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_end(self)

    def _head_size(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)

    def _refuse(self, problem: ProblemView) -> None:
        if self.transport.is_closing():
            return
        # A client would take our words for part of another reply, or for an answer to nothing.
        if self.is_serving:
            is_ours_to_answer = not self.pipeline and not self.cycle.response_started
        else:
            is_ours_to_answer = self._head_bytes > 0
        if is_ours_to_answer:
            self.transport.write(raw_response(problem))
        self.transport.close()


def raw_response(problem: ProblemView) -> bytes:
    """Return a whole HTTP reply, for a connection that no route will see."""
    status = f"HTTP/1.1 {problem['status']} {problem['title']}".encode()
    reply = response(problem)
    headers = [b"%s: %s" % header for header in reply.raw_headers]
    return b"\r\n".join([status, *headers, b"connection: close", b"", reply.body])
