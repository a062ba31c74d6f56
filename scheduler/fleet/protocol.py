"""What the hub and an agent say to each other.

A *session* is one connection: nothing in it is lost or reordered, and nothing carries over to the
next. A frame is a line of JSON, which lists messages, and then the bytes (+) of the last of them.

    agent  hello VERSION Hello                   first; every version begins so, and can be refused
    hub    refused why | dismissed why           either ends the agent
           again                                 the session is over; begin another
           welcome daemon timeout grace
           adopt key offsets order may_start +   for each part that the node should have
           adopted strangers                     all others are stale
    agent  ready                                 those are gone
           health why strangers                  why it can start nothing, or null

    hub    launch key order +jobspec | forget key | pass key number pairs
           stop key Halt | warn key signal
    agent  started | failed | ended              the Runner's reports, with an age for each time
           barrier | noted
           output key stream offset +            all of it comes before `ended`
    hub    credit bytes                          room for so much more output

    agent  ping stamp         hub    pong stamp is_drained
    hub    ask number what... agent  answer number answer failure
    agent  hardware Hardware | gpu-drained | gpu-busy | gpu-usage | warnings
           bye | leaving, and later leave        it stops for now, or for good
    both   open | data + | taken | close         see relay.py
"""

import asyncio
import ipaddress
import signal
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from skerry.jobspec import limits
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.options import Options

VERSION = 2
LARGEST_FRAME = 16 << 20  # from an agent; a barrier of thousands of tasks takes a few MB
_FULL_FRAME = 256 << 10

Message = list[Any]


class ProtocolError(SkerryError):
    """The other side broke the protocol, which ends the session."""


def _wait_status(status: int) -> int:
    if status & 0x7F >= signal.NSIG:
        raise ValueError("no such signal")
    return status


Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Seconds = Annotated[float, Field(ge=0, le=1e10)]
Word = Annotated[str, Field(max_length=256)]
Text = Annotated[str, AfterValidator(lambda text: text[:4096])]
Texts = Annotated[tuple[Text, ...], AfterValidator(lambda texts: texts[:64])]
Key = Annotated[tuple[Annotated[int, Field(ge=0)], Count, Count], AfterValidator(PartKey._make)]
Address = Annotated[Word, AfterValidator(lambda text: str(ipaddress.ip_address(text)))]
Status = Annotated[int, Field(ge=0, le=0xFFFF), AfterValidator(_wait_status)]
Failure = Annotated[Word, Field(pattern="^[a-z-]+$")]
Cpus = Annotated[tuple[Count, ...], Field(max_length=limits.CPU_NUMBER + 1)]
Percentage = Annotated[float, Field(ge=0, le=100)]


class Terms(NamedTuple):
    """The daemon's --node-timeout and --node-grace."""

    timeout: float = Options.node_timeout
    grace: float = Options.node_grace


class Enforced(BaseModel):
    enforced: bool
    how: Text


class Hardware(BaseModel):
    inventory: dict[str, Any]  # as in a resource listing
    properties: Annotated[list[Word], Field(max_length=256)] = []
    rehearsal: bool
    is_transient: bool  # whether the node is removed when it is lost
    boot: Word  # the same for nodes that share a machine
    view: Word = ""  # and this, if they also see each other's processes and sockets
    memory_pools: Annotated[dict[Word, Count], Field(max_length=64)] = {}  # see discovery/sysfs.py
    enforcement: dict[Literal["cpus", "memory", "gpus", "shares"], Enforced]


class Hello(BaseModel):
    name: Word
    identity: Word  # of its state directory
    served: Word | None  # the daemon whose parts that directory holds
    is_root: bool
    address: Address  # its own end of the connection
    hub_address: Address  # the other
    hardware: Hardware
    running: list[Key] = []


_FROM_AGENTS: dict[str, Any] = {
    "hello": tuple[int, Hello],
    "ready": tuple[()],
    "health": tuple[Text | None, list[Count]],
    "noted": tuple[Key, Text, bool],
    "ping": tuple[Seconds],
    "started": tuple[Key, Seconds],
    "failed": tuple[Key, Seconds, Failure, Text, Cpus],
    "barrier": tuple[Key, Count, dict[str, str], Count],
    "ended": tuple[
        Key,
        Seconds,
        Status | None,
        Texts,
        tuple[Annotated[float, Field(ge=0, le=1e15)], Count] | None,
        tuple[Count, Count],
    ],
    "output": tuple[Key, Literal[0, 1], Count],
    "answer": tuple[Count, Any, Text | None],
    "hardware": tuple[Hardware],
    "gpu-drained": tuple[Word, Text],
    "gpu-busy": tuple[Word, Text | None],
    "gpu-usage": tuple[Key, Percentage | None, Count | None],
    "warnings": tuple[Texts],
    "leaving": tuple[()],
    "leave": tuple[()],
    "bye": tuple[()],
    "open": tuple[Count],
    "data": tuple[Count],
    "taken": tuple[Count, Count],
    "close": tuple[Count],
}
_ADAPTERS: dict[str, TypeAdapter[Any]] = {}


def details_of(message: Message) -> tuple[Any, ...]:
    """What follows the kind in an agent's message, checked."""
    kind = message[0]
    if kind not in _ADAPTERS:
        if kind not in _FROM_AGENTS:
            raise ProtocolError(f"it sent the unknown message {kind!r:.40}")
        _ADAPTERS[kind] = TypeAdapter(_FROM_AGENTS[kind])
    details: tuple[Any, ...] = checked(_ADAPTERS[kind], message[1:], kind)
    return details


def checked(adapter: TypeAdapter[Any], value: object, what: str) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ProtocolError(f"its {what} is not valid at {first['loc']}: {first['msg']}") from None


def decode(frame: bytes) -> tuple[list[Message], bytes]:
    line, _, data = frame.partition(b"\n")
    try:
        messages = orjson.loads(line)
    except ValueError:
        messages = None
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ProtocolError("it sent a frame that is no list of messages")
    return messages, data


def _is_message(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


class Link:
    """The sending side of a session. Messages of one turn of the event loop share a frame."""

    def __init__(self, transmit: Callable[[bytes], None]) -> None:
        self.is_open = True
        self._transmit = transmit
        self._loop = asyncio.get_running_loop()
        self._outbox: list[bytes] = []
        self._size = 0

    def send(self, *message: object, data: bytes = b"") -> None:
        """Does nothing once the session has ended."""
        if not self.is_open:
            return
        self._outbox.append(orjson.dumps(message, default=tuple))
        self._size += len(self._outbox[-1])
        if data or self._size > _FULL_FRAME:
            self.flush(data)
        elif len(self._outbox) == 1:
            self._loop.call_soon(self.flush)

    def flush(self, data: bytes = b"") -> None:
        messages, self._outbox, self._size = self._outbox, [], 0
        if messages and self.is_open:
            self._transmit(b"[%b]\n%b" % (b",".join(messages), data))

    def close(self) -> None:
        self.flush()
        self.is_open = False
