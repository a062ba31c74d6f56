"""Typed messages in frames, whatever carries those.

A frame is a line of JSON, which lists messages, and then the payload of the last of them. Each
message is an array that begins with its name.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec

from skerry.jobspec.errors import SkerryError

LARGEST_FRAME = 16 << 20  # to a listener; a barrier of thousands of tasks takes a few MB
_FULL_FRAME = 256 << 10

T = TypeVar("T")
FrameSink = Callable[[bytes], None]
OnFrame = Callable[["Link", bytes], None]
OnLost = Callable[["Link", str], None]  # gets a link that has broken, and why


class ProtocolError(SkerryError):
    """The other side broke the protocol, which ends the session."""


class Message(msgspec.Struct, array_like=True, tag=str.lower):
    """A subclass is named on the wire as its class is, in lower case."""


def encode(value: object) -> msgspec.Raw:
    """Return the value as JSON, which a message can hold without its being encoded again."""
    return msgspec.Raw(msgspec.json.encode(value))


def decode(text: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T], what: str) -> T:
    """Return the value in that JSON. Raises ProtocolError unless it has the decoder's type."""
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"its {what} is not valid: {error!s:.200}") from None


def read_frame(frame: bytes, decoder: msgspec.json.Decoder[list[T]]) -> list[tuple[T, bytes]]:
    """Return the frame's messages, each with its payload."""
    line, _, payload = frame.partition(b"\n")
    messages = decode(line, decoder, "message")
    return [(message, payload if message is messages[-1] else b"") for message in messages]


class Link:
    """The sending side of a connection. Messages of one turn of the event loop share a frame."""

    def __init__(self, transmit: FrameSink, on_close: Callable[[], None] = lambda: None) -> None:
        self.is_open = True
        self._transmit, self._on_close = transmit, on_close
        self._loop = asyncio.get_running_loop()
        self._outbox: list[bytes] = []
        self._size = 0

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Queue the message. Does nothing once the link is closed."""
        if not self.is_open:
            return
        self._outbox.append(msgspec.json.encode(message))
        self._size += len(self._outbox[-1])
        if payload or self._size > _FULL_FRAME:
            self.flush(payload)
        elif len(self._outbox) == 1:
            self._loop.call_soon(self.flush)

    def flush(self, payload: bytes = b"") -> None:
        messages, self._outbox, self._size = self._outbox, [], 0
        if messages and self.is_open:
            self._transmit(b"[%b]\n%b" % (b",".join(messages), payload))

    def probe(self) -> bool:
        """Return whether the other side is still connected, as far as TCP knows."""
        if self.is_open:
            self._transmit(b"[]\n")
        return self.is_open

    def close(self) -> None:
        """Send what is queued, and nothing more."""
        self.flush()
        self.abort()

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self._on_close()


class Connection:
    """The calling side's end of one connection. Nothing that it carries reaches the next."""

    def __init__(self, transmit: FrameSink) -> None:
        self.link = Link(transmit)
        loop = asyncio.get_running_loop()
        self.handshake: asyncio.Future[None] = loop.create_future()  # done once keys are proved
        self.ended: asyncio.Future[str] = loop.create_future()  # why; empty if it never began

    def note_handshake(self) -> None:
        if not self.handshake.done():
            self.handshake.set_result(None)

    def end(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)

    def close(self, linger: float = 0) -> None:
        """Hang up. Frames that are still unsent may take `linger` seconds."""
        self.link.close()
