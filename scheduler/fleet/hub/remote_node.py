"""What the daemon knows of a node that has an agent."""

import asyncio
import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.protocol import Hello, Link
from skerry.scheduler.fleet.relay import Relay
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import Halt, NodeLaunch
from skerry.scheduler.node.shepherd.output import Dropped, Limit
from skerry.scheduler.store.nodes import StoredNode

_numbers = itertools.count()


class NodeError(SkerryError):
    """The node cannot do that as it now is."""


def digest(inventory: object) -> str:
    """Of an inventory as it is described. A grant's numbers mean something only beside it."""
    return hashlib.sha256(orjson.dumps(inventory, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


@dataclass(slots=True)
class Part:
    """Until its end is on disk: an agent is told of it anew in each session."""

    launch: NodeLaunch | None  # for this node alone
    digest: str  # of the inventory that the grant was made from
    may_start: bool
    kept_limit: Limit
    is_leased: bool = False
    halt: Halt | None = None  # once it has been told to stop
    has_ended: bool = False
    passed: tuple[int, orjson.Fragment] | None = None  # its last barrier
    dropped: set[Dropped] = field(default_factory=set)  # what the core has been told of


@dataclass(slots=True, eq=False)
class RemoteNode:
    row: StoredNode
    rank: int
    digest: str = ""  # of its inventory
    heard_at: float = 0.0  # by the hub's clock
    leased_until: float = 0.0  # likewise, on the terms of an earlier daemon
    link: Link | None = None  # from its welcome on
    relay: Relay | None = None
    is_ready: bool = False
    is_lost: bool = False  # since it was last heard
    has_strays: bool = False  # whether tasks of jobs that were given up may still run there
    dispute: str | None = None  # why its neighbours leave it nothing to offer
    trouble: str | None = None  # why it says that it can start nothing
    warnings: tuple[str, ...] = ()
    parts: dict[PartKey, Part] = field(default_factory=dict)
    questions: dict[int, asyncio.Future[Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def hardware(self) -> dict[str, Any]:
        """See wire.Hardware."""
        return self.row.hardware

    @property
    def leased(self) -> set[PartKey]:
        """The parts that must not be given up while its lease may hold."""
        parts = self.parts.items()
        return {key for key, part in parts if part.is_leased and not part.has_ended}

    def knows_its_parts(self, hello: Hello, daemon: str) -> bool:
        """Whether that agent has the journal that they were sent to."""
        return (hello.identity, hello.served) == (self.row.identity, daemon)

    def send(self, *message: object, data: bytes = b"") -> None:
        if self.link:
            self.link.send(*message, data=data)

    async def ask(self, *question: object, seconds: float | None, data: bytes = b"") -> Any:
        """Raises NodeError if no answer comes in this session and in time."""
        if not self.link:
            raise NodeError(f"{self.name} is down")
        number = next(_numbers)
        answered = self.questions[number] = asyncio.get_running_loop().create_future()
        self.send("ask", number, *question, data=data)
        try:
            answer, failure = await asyncio.wait_for(answered, seconds)
        except TimeoutError:
            raise NodeError(f"{self.name} did not answer within {seconds:g} s") from None
        finally:
            del self.questions[number]
        if failure:
            raise NodeError(f"{self.name}: {failure}")
        return answer

    def on_answer(self, number: int, answer: object, failure: str | None) -> None:
        if (answered := self.questions.get(number)) and not answered.done():
            answered.set_result((answer, failure))

    def end_session(self) -> None:
        if self.relay:
            self.relay.close()
        self.link = self.relay = self.trouble = self.dispute = None
        self.is_ready = False
        for number in self.questions:
            self.on_answer(number, None, "its agent's connection closed")
