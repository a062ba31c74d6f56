"""A client's end of a channel into a job. It comes back by itself when its connection breaks."""

import itertools
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side
from websockets.utils import generate_key

from skerry.api.client.input import Input
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Request
from skerry.api.text import job_text
from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd import channel
from skerry.scheduler.node.shepherd.channel import CHUNK, STDIN, Data, End, Open, Window

_SILENCE_SECONDS = 30.0  # The daemon pings three times in so long.
_LOOK_SECONDS = 0.25
_LONGEST_PAUSE = 1.0

Write = Callable[[int, bytes], None]  # takes the number of a stream, and its next bytes


class ChannelError(SkerryError):
    """The daemon or the node has refused a channel."""


class _WebSocket:
    """One connection. Its methods raise OSError once it is broken."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.heard_at = connection, time.monotonic()
        self._protocol = Protocol(Side.CLIENT, max_size=channel.LARGEST)
        self._pieces: list[bytes] = []
        connection.settimeout(_SILENCE_SECONDS)

    def send(self, message: channel.Message) -> None:
        if self._protocol.close_rcvd or self._protocol.close_sent:
            raise ConnectionResetError
        self._protocol.send_binary(channel.pack(message))
        self._flush()

    def receive(self) -> Iterator[object]:
        """Yield the messages that have come. The socket must be readable."""
        if not (chunk := self.connection.recv(2 * CHUNK)):
            raise ConnectionResetError
        self.heard_at = time.monotonic()
        self._protocol.receive_data(chunk)
        for frame in self._protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._pieces.append(bytes(frame.data))
                if frame.fin:
                    packed, self._pieces = b"".join(self._pieces), []
                    yield channel.unpack(packed)
        self._flush()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if not data:
                raise ConnectionResetError
            self.connection.sendall(data)


class _BrokenError(Exception):
    """The connection is broken, as opposed to the input or the output."""


class Channel:
    """One channel, to an attempt of a job. `opening` has the other fields of `Open`.

    `on_note` gets sentences for the user, and `on_open` is called once the far end has answered.
    """

    def __init__(
        self,
        client: RestClient,
        job: str,
        attempt: int,
        *,
        on_note: Callable[[str], None] = lambda _: None,
        on_open: Callable[[], None] = lambda: None,
        **opening: Any,
    ) -> None:
        self._transport, self._on_note, self._on_open = client.transport, on_note, on_open
        self._request = Request[bytes]("GET", f"/v1/jobs/{jobid.encode(jobid.decode(job))}/channel")
        self._opening = Open(os.urandom(12).hex(), attempt, **opening)
        self._posted: deque[channel.Control] = deque()
        self._bell: socket.socket | None = None
        self._window: Window | None = None  # of this connection
        self._sent = self._acknowledged = 0
        self._has_sent_end = self._has_opened = self._is_closed = False

    def post(self, message: channel.Control) -> None:
        """Send a message soon. Any thread may, and so may a signal's handler."""
        if isinstance(message, channel.Resize):
            self._opening = self._opening._replace(size=message)
        self._posted.append(message)
        self._ring()

    def close(self) -> None:
        """Make `carry` end soon, from another thread."""
        self._is_closed = True
        self._ring()

    def _ring(self) -> None:
        with suppress(OSError):
            if self._bell:
                self._bell.send(b"!")

    def carry(self, source: Input | None = None, write: Write = lambda *_: None) -> End:
        """Send the input and write the output, until the far end has ended.

        Raises SkerryError if it is refused, or the daemon stays away.
        """
        self._source, self._write, pause = source, write, 0.0
        with ExitStack() as stack:
            self._bell, self._rung = map(stack.enter_context, socket.socketpair())
            self._bell.setblocking(False)
            while True:
                with closing(self._transport.with_retries(self._connect)) as connection:
                    self._socket, self._window = _WebSocket(connection), None
                    with suppress(_BrokenError):
                        return self._converse()
                pause = 0.02 if self._window else min(2 * pause + 0.02, _LONGEST_PAUSE)
                time.sleep(pause)

    def _connect(self) -> socket.socket:
        if self._has_opened:  # The key that detaches must work while the daemon is away.
            self._wait([], 0)
        if self._is_closed:
            raise ChannelError("the channel has been closed")
        headers = {"Sec-WebSocket-Key": generate_key(), "Sec-WebSocket-Version": "13"}
        return self._transport.upgrade(self._request._replace(headers=headers), "websocket")

    def _converse(self) -> End:
        self._send(self._opening)
        try:
            while not self._is_closed:
                if self._wait([self._socket.connection], _LOOK_SECONDS):
                    for message in self._receive():
                        if isinstance(message, End):
                            return self._leave(message)
                        self._handle(message)
                elif time.monotonic() > self._socket.heard_at + _SILENCE_SECONDS:
                    raise _BrokenError
                self._send_what_is_due()
        except _BrokenError:
            raise
        except BaseException:
            self._leave(End())
            raise
        return self._leave(End())

    def _leave(self, end: End) -> End:
        with suppress(OSError):
            self._socket.send(channel.Detach())
            # Closing over unread bytes would reset the connection, and perhaps lose that.
            self._socket.connection.settimeout(_LOOK_SECONDS)
            self._socket.connection.shutdown(socket.SHUT_WR)
            while self._socket.connection.recv(CHUNK):
                pass
        return end

    def _wait(self, connections: list[socket.socket], seconds: float) -> bool:
        """Read the input if any comes, and return whether the connection has something."""
        source, poller = self._source, select.poll()
        inputs = [source.fd] if source and self._has_opened and source.is_ours else []
        for fd in (*(each.fileno() for each in (*connections, self._rung)), *inputs):
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(seconds * 1000))
        if self._rung.fileno() in ready:
            self._rung.recv(CHUNK)
        if source and source.fd in ready and source.is_ours:
            source.read()
        return any(connection.fileno() in ready for connection in connections)

    def _handle(self, message: object) -> None:
        match message:
            case Data(stream, offset, data):
                self._write(stream, data)
                self._opening = self._opening._replace(offset=(end := offset + len(data)))
                if end - self._acknowledged >= channel.CONFIRM_AFTER:
                    self._send(channel.Ack(end))
                    self._acknowledged = end
            case Window():
                if not self._window:
                    self._sent, self._has_sent_end = message.received, False
                if not self._has_opened:
                    self._has_opened = True
                    self._on_open()
                self._window = message
                if self._source:
                    self._source.confirm(message.received, bool(message.read))
            case channel.Note(text):
                self._on_note(str(text))
            case channel.Refused(why):
                raise ChannelError(str(why))

    def _send_what_is_due(self) -> None:
        if not self._window:
            return
        while self._posted:
            self._send(self._posted.popleft())
        if source := self._source:
            self._sent = max(self._sent, source.start)  # A node that has ended may have less.
            while self._sent < (end := min(source.end, self._window.allowed, self._sent + CHUNK)):
                data = bytes(source.kept[self._sent - source.start : end - source.start])
                self._send(Data(STDIN, self._sent, data))
                self._sent = end
            if source.has_ended and self._sent == source.end and not self._has_sent_end:
                self._send(Data(STDIN, self._sent, b""))
                self._has_sent_end = True

    def _send(self, message: channel.Message) -> None:
        try:
            self._socket.send(message)
        except OSError:
            raise _BrokenError from None

    def _receive(self) -> Iterator[object]:
        try:
            yield from self._socket.receive()
        except OSError:
            raise _BrokenError from None


def exit_code(end: End) -> int:
    """Return a command's exit code as a shell reports it."""
    code = os.waitstatus_to_exitcode(end.status or 0)
    return code if code >= 0 else 128 - code


def attempts(client: RestClient, job: str, first: int = 1) -> Iterator[int]:
    """Yield the number of each attempt of the job that there may be, as the one before ends."""
    for attempt in itertools.count(first):
        yield attempt
        seen = client.job(job)
        if seen["state"] == "INACTIVE" and seen["attempt"] <= attempt:
            return


def running_attempt(client: RestClient, job: str) -> int:
    """Return the number of the job's attempt. Raises ChannelError if it does not run."""
    seen = client.job(job)
    if seen["state"] != "RUN":
        raise ChannelError(f"the job is not running: {job_text.sentence(seen)}")
    return seen["attempt"]
