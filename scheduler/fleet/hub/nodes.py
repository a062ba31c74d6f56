"""The handles by which the daemon drives nodes: one for its own machine, and one for each agent."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from socket import socket
from typing import TypeVar

import orjson
from msgspec import Raw

from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.link import Link, Message, encode
from skerry.scheduler.fleet.protocol import Answer, Hardware, Introduction, Order, Request
from skerry.scheduler.fleet.relay import Relay
from skerry.scheduler.model.errors import NodeError
from skerry.scheduler.model.events import PartEnded, PartKey, PartReturned, Report
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import HeldGpus, NodeLaunch, NodeStatus
from skerry.scheduler.node.runtime import NodeRuntime, held_gpus
from skerry.scheduler.node.shepherd.channel import Call

OWN_RANK = 0
T = TypeVar("T")
OnReport = Callable[[Report], None]


@dataclass(slots=True)
class Part:
    """A part that the daemon has committed to. An agent is told of it anew in each session."""

    launch: NodeLaunch | None  # for as long as it may have to be started
    gpus: HeldGpus | None
    is_leased: bool
    started: float | None = None  # as an earlier daemon recorded it; see `Runner.adopt`
    is_successor: bool = False  # until it is heard of
    is_heard_of: bool = False
    has_ended: bool = False
    orders: dict[type[Order], Order] = field(default_factory=dict)


class NodeHandle(ABC):
    """All that the daemon can do to a node, wherever the node is."""

    def __init__(self, name: str, rank: int) -> None:
        self.name, self.rank = name, rank
        self.session: object = None  # the same for as long as it can be reached, and else None
        self.ready_ranks: Sequence[int] = ()  # which are up, unless it has trouble or a dispute
        self.status = NodeStatus()  # as the core was last told
        self.address = ""  # by which other nodes reach it; empty on the daemon's machine
        self.dispute: str | None = None  # why its neighbours leave it nothing to offer
        self.is_lost = False  # since it was last heard

    @abstractmethod
    def launch(self, launch: NodeLaunch) -> None: ...

    @abstractmethod
    def hand_over(self, launch: NodeLaunch, after: PartKey, report: OnReport) -> None:
        """Have a successor follow that part. `report` is told if it never leaves the daemon."""

    @abstractmethod
    def adopt(self, key: PartKey, part: Part) -> None: ...

    @abstractmethod
    def forget(self, part: PartKey) -> None: ...

    @abstractmethod
    def order(self, order: Order) -> None:
        """Have the order carried out, now or when the node is next reached."""

    @abstractmethod
    def put_through(self, call: Call, peer: socket) -> None:
        """See `Runner.put_through`."""

    @abstractmethod
    async def ask(self, request: Request[T]) -> T:
        """Return the node's answer. Raises SkerryError if it fails, or none comes."""


class LocalNode(NodeHandle):
    """The daemon's own machine. In a rehearsal it has several ranks, and on a head none."""

    def __init__(self, name: str, ranks: range, runtime: NodeRuntime) -> None:
        super().__init__(name, OWN_RANK)
        self.runtime, self.session, self.ready_ranks = runtime, runtime, ranks

    def launch(self, launch: NodeLaunch) -> None:
        self.runtime.launch(launch)

    def hand_over(self, launch: NodeLaunch, after: PartKey, report: OnReport) -> None:
        self.runtime.runner.hand_over(launch, after)

    def adopt(self, key: PartKey, part: Part) -> None:
        self.runtime.watch_part(key, part.gpus)
        if part.is_successor:
            self.runtime.runner.reclaim(key)
        else:
            self.runtime.runner.adopt(key, part.launch, part.started)

    def forget(self, part: PartKey) -> None:
        self.runtime.forget(part)

    def order(self, order: Order) -> None:
        order.apply(self.runtime)

    def put_through(self, call: Call, peer: socket) -> None:
        self.runtime.runner.put_through(call, peer)

    async def ask(self, request: Request[T]) -> T:
        return await request.run(self.runtime)


class RemoteNode(NodeHandle):
    """A node that has an agent, whether or not that is in session.

    A successor is *withheld* until its predecessor has been heard of. However long the network then
    delays it, it cannot begin later than the shepherd's `PATIENCE` after that.
    """

    def __init__(self, name: str, rank: int, hardware: Hardware, inventory: Inventory) -> None:
        super().__init__(name, rank)
        self.hardware, self.inventory = hardware, inventory
        self.identity: str | None = None  # of its agent, once one has joined
        self.heard_at = 0.0  # by the hub's heartbeat clock
        self.leased_until = 0.0  # likewise, by the timeouts of an earlier daemon
        self.session: Link | None = None  # from its welcome on
        self.relay: Relay | None = None
        self.has_strays = False  # whether tasks of jobs that were given up may still run there
        self.parts: dict[PartKey, Part] = {}  # until their ends are on disk
        self._withheld: dict[PartKey, tuple[NodeLaunch, PartKey, OnReport]] = {}
        self._behind: dict[PartKey, PartKey] = {}  # those, by predecessor
        self._questions: dict[int, asyncio.Future[Answer]] = {}
        self._numbers = itertools.count()
        self._document = b""  # the jobspec of this session's last start

    @property
    def leased(self) -> set[PartKey]:
        """The parts that must not be given up while the node's lease may hold."""
        return {key for key, part in self.parts.items() if part.is_leased and not part.has_ended}

    def launch(self, launch: NodeLaunch) -> None:
        self.parts[launch.key] = Part(launch, held_gpus(launch), launch.is_leased)
        self._send_start(launch, None)

    def hand_over(self, launch: NodeLaunch, after: PartKey, report: OnReport) -> None:
        self._withheld[launch.key], self._behind[after] = (launch, after, report), launch.key
        if not self.ready_ranks:
            self._return_soon(launch.key)
        elif after in self.parts and self.parts[after].is_heard_of:
            self._send_successor(launch.key)

    def _release(self, key: PartKey) -> tuple[NodeLaunch, PartKey, OnReport]:
        _, after, _ = withheld = self._withheld.pop(key)
        del self._behind[after]
        return withheld

    def _return_soon(self, key: PartKey) -> None:
        _, _, report = self._release(key)
        asyncio.get_running_loop().call_soon(report, PartReturned(key))

    def _send_successor(self, key: PartKey) -> None:
        launch, after, _ = self._release(key)
        self.parts[key] = Part(None, None, launch.is_leased, is_successor=True)
        self._send_start(launch, after)

    def _send_start(self, launch: NodeLaunch, after: PartKey | None) -> None:
        document = launch.jobspec.json
        # A payload ends its frame, so without one the starts of a job's copies share a frame.
        payload, self._document = b"" if document is self._document else document, document
        self.send(protocol.Start(launch.key, self._pack(launch), after), payload)

    def adopt(self, key: PartKey, part: Part) -> None:
        self.parts[key] = part

    def forget(self, part: PartKey) -> None:
        if self.parts.pop(part, None):
            self.send(protocol.Forget(part))
        elif part in self._withheld:
            self._release(part)

    def order(self, order: Order) -> None:
        if part := self.parts.get(order.part):
            if order.is_repeated:
                part.orders[type(order)] = order
            self.send(order)
        elif order.part in self._withheld:
            self._return_soon(order.part)

    def put_through(self, call: Call, peer: socket) -> None:
        if self.relay and not self.relay.is_full:
            self.relay.accept(peer, partial(protocol.PutThrough, call=call))
        else:
            peer.close()

    async def ask(self, request: Request[T]) -> T:
        if not self.session:
            raise NodeError(f"{self.name} is down")
        number = next(self._numbers)
        answered = self._questions[number] = asyncio.get_running_loop().create_future()
        self.send(protocol.Ask(number, request))
        try:
            answer = await asyncio.wait_for(answered, request.seconds)
        except TimeoutError:
            raise NodeError(f"{self.name} did not answer within {request.seconds:g} s") from None
        finally:
            del self._questions[number]
        if answer.failure:
            raise NodeError(f"{self.name}: {answer.failure[:4096]}")
        return request.read_answer(answer.value)

    def send(self, message: Message, payload: bytes = b"") -> None:
        if self.session:
            self.session.send(message, payload)

    def on_answer(self, answer: Answer) -> None:
        if (answered := self._questions.get(answer.number)) and not answered.done():
            answered.set_result(answer)

    def runs(self, key: PartKey) -> bool:
        """Whether the part is this node's, and has not ended. An agent is believed of no other."""
        return key in self.parts and not self.parts[key].has_ended

    def accepts(self, report: Report) -> bool:
        """Whether it `runs` the report's part. If so, that part must never be started again."""
        if not (part := self.parts.get(report.part)) or part.has_ended:
            return False
        if isinstance(report, PartReturned):
            return part.is_successor and bool(self.parts.pop(report.part))
        part.launch, part.has_ended = None, isinstance(report, PartEnded)
        part.is_successor, part.is_heard_of = False, True
        if report.part in self._behind:
            self._send_successor(self._behind[report.part])
        return True

    def has_journal(self, agent: Introduction, daemon: str) -> bool:
        """Return whether that agent has the journal that the node's parts were sent to."""
        return (agent.identity, agent.served) == (self.identity, daemon)

    def begin_session(self, link: Link, welcome: protocol.Welcome) -> None:
        self.session, self.relay, self.is_lost = link, Relay(link, is_hub=True), False
        self._document = b""
        link.send(welcome)

    def resync(self, offsets: Callable[[PartKey], Sequence[int]]) -> None:
        """Tell the agent all that it may have missed. `offsets` are those of a part's output."""
        for key, part in self.parts.items():
            may_start = part.started is None and protocol.Stop not in part.orders
            launch = part.launch if may_start else None
            document = launch.jobspec.json if launch else b""
            packed = self._pack(launch) if launch else encode(None)
            self.send(
                protocol.Adopt(key, packed, offsets(key), part.gpus, part.is_successor), document
            )
            for order in part.orders.values():
                self.send(order)

    def end_session(self) -> None:
        if self.session and self.relay:
            self.relay.close()
            self.session.close()
        self.session = self.relay = self.dispute = None
        self.ready_ranks = ()
        for key in list(self._withheld):  # At once, as the node's loss may be the next event.
            _, _, report = self._release(key)
            report(PartReturned(key))
        for number in self._questions:
            self.on_answer(Answer(number, encode(None), "its agent's connection closed"))

    def _pack(self, launch: NodeLaunch) -> Raw:
        # With no digest the agent refuses it: the hardware has changed since the grant was made.
        granted = launch.host.inventory
        is_current = granted is self.inventory or granted == self.inventory
        return protocol.pack_launch(launch, self.hardware.digest if is_current else "")


class LastEncoded:
    """Encodes a value that goes to many nodes, or many times to one, only once."""

    def __init__(self) -> None:
        self._last: tuple[object, bytes] = None, b""

    def of(self, value: object) -> bytes:
        if self._last[0] is not value:
            self._last = value, orjson.dumps(value)
        return self._last[1]
