"""Reading GET /v1/events, and reconnecting without losing or repeating an event."""

import json
import socket
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from typing import Self

from skerry.api.client.transport import Json, Request, Transport, UnreachableError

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
        self._is_closed = self._is_complete = False
        self._reading = threading.Lock()
        self._socket: socket.socket | None = None
        self._messages: _Messages
        riding_out(self._connect)  # so that "now" is this call, not the first iteration

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        with self._reading:
            event = self._read()
        if event is None or self._is_closed:
            self.close()
        if event is None:
            raise StopIteration
        return event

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
        if self._reading.acquire(blocking=False):  # Otherwise the reader does this as it wakes.
            self._messages.close()
            self._reading.release()

    def _read(self) -> Json | None:
        while not self._is_closed:
            try:
                cursor, data = next(self._messages)
            except UnreachableError:
                self._riding_out(self._connect)
            except StopIteration:
                # The generator also ends when Ctrl-C passes through it.
                if self._is_complete:
                    break
                self._riding_out(self._connect)
            else:
                self.cursor = cursor or self.cursor
                if data:
                    event: Json = json.loads(data)
                    return event
        return None

    def _connect(self) -> None:
        if self._is_closed:
            return
        query = {**self._query, "since": self.cursor}
        request = Request("GET", "/v1/events", query, timeout=_SILENCE_SECONDS)
        messages = self._split(self._transport.stream(request, self._note_socket))
        opening = next(messages, None)  # It says where "now" is.
        if opening is None:
            raise UnreachableError(f"lost the daemon at {self._transport.address}")
        self.cursor, self._messages = opening[0] or self.cursor, messages

    def _note_socket(self, connected: socket.socket) -> None:
        self._socket = connected

    def _split(self, chunks: Generator[bytes, None, None]) -> _Messages:
        rest = b""
        with closing(chunks):
            for chunk in chunks:
                *messages, rest = (rest + chunk).split(b"\n\n")
                for message in messages:
                    fields = dict(line.partition(b": ")[::2] for line in message.split(b"\n"))
                    yield fields.get(b"id", b"").decode() or None, fields.get(b"data")
        self._is_complete = self._query["follow"] == "false"
