"""The messages of a *channel*, which leads from a client to a console beside a job's processes.

Each is one binary message of a WebSocket between the client and the daemon, and follows its length
between the daemon and the console. `Data` is packed, and the others are JSON as in `protocol`.

Each direction numbers its bytes, and the sender keeps them until they are confirmed. So nothing in
between keeps any, and a client that has lost its connection opens another and goes on.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .protocol import Codec, Key, Unknown

STDIN, STDOUT, STDERR = range(3)
CHUNK = 128 << 10  # the most that a `Data` holds, but for a terminal's recent screen
WINDOW = 2 << 20  # by which a sender may be ahead
CONFIRM_AFTER = 64 << 10  # bytes
LARGEST = 1 << 20  # of a message
LARGEST_OPEN = 64 << 10
DETACH_SECONDS = 3600.0  # for which a terminal or a command has no client, unless the job says
ABSENCE_SECONDS = 900.0  # Then a client is gone, as none waits so long for the daemon.
LENGTH = struct.Struct("!I")
_DATA = struct.Struct("!BQ")


class Data(NamedTuple):
    """Bytes, from that offset on. Stdout and stderr are counted together. No bytes end stdin."""

    stream: int
    offset: int
    data: bytes


# From the client.


class Open(NamedTuple):
    """The first message. Without a command or a port, it leads to the job's terminal or stdin."""

    client: str  # random, and the same when it comes back
    attempt: int  # of the job; one that is still to come is waited for
    offset: int | None = 0  # of the output that it has; None asks for a terminal's recent screen
    command: Sequence[str] = ()
    node: str | None = None  # for the command; by default the job's first
    size: tuple[int, int] | None = None  # the rows and columns of its terminal
    term: str = ""  # the command's TERM
    port: str | None = None


class Ack(NamedTuple):
    """The client has the output up to here."""

    offset: int


class Resize(NamedTuple):
    """The terminal's new size."""

    rows: int
    columns: int


class Signal(NamedTuple):
    """Signals the command's process group."""

    number: int


class Detach(NamedTuple):
    """The client will not come back. Its own command is killed; a job goes on."""


# From the console.


class Window(NamedTuple):
    """How far the client's input has come. The first one says that the channel is open."""

    received: int  # It may be forgotten up to here.
    read: int  # by the fastest reader; 0 until one has read anything
    room: int  # It can be held up to here for the slowest.

    @property
    def allowed(self) -> int:
        return min(self.received + WINDOW, self.read + WINDOW, self.room)


class Note(NamedTuple):
    """A sentence for the user."""

    text: str


class End(NamedTuple):
    """There is no more. Without this or `Refused`, a closed connection is a broken one."""

    status: int | None = None  # a command's wait status


class Refused(NamedTuple):
    """The channel cannot be had, or not any longer."""

    why: str


Control = Ack | Resize | Signal | Detach
Reply = Window | Note | End | Refused
Message = Data | Open | Control | Reply
_CODEC = Codec[Open | Control | Reply](Open | Control | Reply)


class Call(NamedTuple):
    """Comes to a shepherd with a socket, which it closes at once if the part is not there."""

    key: Key
    opening: Open
    port: int = 0  # the number of the opening's

    @property
    def is_for_job(self) -> bool:
        """Whether it is for the job's own terminal or stdin."""
        return not (self.opening.command or self.port)


def pack(message: Message) -> bytes:
    if isinstance(message, Data):
        return _DATA.pack(message.stream, message.offset) + message.data
    return _CODEC.encode([message])[1:-2]


def is_data(packed: bytes) -> bool:
    return len(packed) >= _DATA.size and packed[0] <= STDERR


def unpack(packed: bytes) -> Message | Unknown:
    """Return the message, with the types of its fields unchecked."""
    if is_data(packed):
        stream, offset = _DATA.unpack_from(packed)
        return Data(stream, offset, packed[_DATA.size :])
    try:
        return _CODEC.load(json.loads(packed))
    except (ValueError, RecursionError):
        return Unknown("a message that is not JSON")


def framed(message: Message) -> bytes:
    packed = pack(message)
    return LENGTH.pack(len(packed)) + packed


def unframe(unread: bytearray) -> Iterator[Message | Unknown]:
    """Take the whole messages from the start of a stream."""
    while len(unread) >= LENGTH.size:
        if len(unread) < (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
            return
        packed = bytes(memoryview(unread)[LENGTH.size : end])
        del unread[:end]
        yield unpack(packed)
