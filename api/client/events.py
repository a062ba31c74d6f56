"""Reading GET /v1/events, and reconnecting without losing or repeating an event."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Self

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Request, UnreachableError

if TYPE_CHECKING:
    from skerry.scheduler.model.views.events import EventView, NoticeView

    AnyEvent = EventView | NoticeView

_SILENCE_SECONDS = 60.0  # four missed keep-alives

_Messages = Generator[tuple[str | None, bytes | None], None, None]  # each one's id and data


class EventStream:
    """An iterator of events as the daemon sends them. One thread iterates; any may close it."""

    def __init__(
        self,
        client: RestClient,
        since: str,
        *,
        jobs: Sequence[str],
        tag: str | None,
        user: str | None,
        names: Sequence[str],
        tree: bool,
        follow: bool,
    ) -> None:
        self.cursor = since  # a new stream from here gives what this one has not yet given
        self._transport = client.transport
        filters = {"job": jobs, "tag": tag, "user": user, "name": names, "tree": tree or None}
        self._query = {**client.where, **filters, "follow": None if follow else "false"}
        self._is_closed = self._is_complete = False
        self._reading = threading.Lock()
        self._socket: socket.socket | None = None
        self._messages: _Messages
        self._transport.with_retries(self._connect)  # "now" is this call, not the first iteration

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> AnyEvent:
        with self._reading:
            event = self._read()
        if event is None or self._is_closed:
            self.close()
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        self._is_closed = True
        if self._socket:
            with suppress(OSError):
                # The plain socket's own, since TLS's would pull state from under a reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        if self._reading.acquire(blocking=False):  # Otherwise the reader does this as it wakes.
            self._messages.close()
            self._reading.release()

    def _read(self) -> AnyEvent | None:
        while not self._is_closed:
            try:
                cursor, data = next(self._messages)
            except (UnreachableError, StopIteration):
                # The generator also ends when Ctrl-C passes through it.
                if self._is_complete:
                    break
                self._transport.with_retries(self._connect)
            else:
                self.cursor = cursor or self.cursor
                if data:
                    event: AnyEvent = json.loads(data)
                    return event
        return None

    def _connect(self) -> None:
        if self._is_closed:
            return
        request = Request[bytes]("GET", "/v1/events", {**self._query, "since": self.cursor})
        messages = self._split(self._transport.stream(request, _SILENCE_SECONDS, self._note_socket))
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
