"""Reading GET /v1/events, and reconnecting without losing or repeating an event."""

import json
import socket
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from typing import Self

from skerry.api._transport import Json, Request, Transport, UnreachableError

_SILENCE_SECONDS = 60.0  # four missed keep-alives

_Messages = Generator[tuple[str | None, bytes | None], None, None]  # each one's id and data


class EventStream:
    """Events as JSON objects. One thread iterates; any thread may close it."""

    def __init__(
        self,
        transport: Transport,
        query: Mapping[str, object],
        since: str,
        riding_out: Callable[[Callable[[], None]], None],
    ) -> None:
        self.cursor = since  # a new stream from here gives what this one has not yet given
        self._transport = transport
        self._query = query
        self._riding_out = riding_out
        self._is_closed = False
        self._socket: socket.socket | None = None
        self._messages: _Messages
        riding_out(self._connect)  # so that "now" is this call, not the first iteration

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        while not self._is_closed:
            try:
                cursor, data = next(self._messages)
            except UnreachableError:
                self._riding_out(self._connect)
            except StopIteration:
                if self._query["follow"] == "false":
                    break
                self._riding_out(self._connect)
            else:
                self.cursor = cursor or self.cursor
                if data:
                    event: Json = json.loads(data)
                    return event
        self.close()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._socket:
            with suppress(OSError):
                # The plain socket's own, since TLS's would pull state from under a reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        with suppress(ValueError):  # Another thread is reading, and will close it as it wakes.
            self._messages.close()

    def _connect(self) -> None:
        if self._is_closed:
            return
        query = {**self._query, "since": self.cursor}
        request = Request("GET", "/v1/events", query, timeout=_SILENCE_SECONDS)
        messages = _split(self._transport.stream(request, self._note_socket))
        cursor, _ = next(messages, (None, None))  # A stream begins by saying where it is.
        if cursor is None:
            raise UnreachableError(f"lost the daemon at {self._transport.address}")
        self.cursor, self._messages = cursor, messages

    def _note_socket(self, connected: socket.socket) -> None:
        self._socket = connected


def _split(chunks: Generator[bytes, None, None]) -> _Messages:
    rest = b""
    with closing(chunks):
        for chunk in chunks:
            *messages, rest = (rest + chunk).split(b"\n\n")
            for message in messages:
                fields = dict(line.partition(b": ")[::2] for line in message.split(b"\n"))
                yield fields.get(b"id", b"").decode() or None, fields.get(b"data")
