"""What the hub and an agent say to each other. Each side checks the types of all that it reads.

A *session* is one connection: nothing in it is lost or reordered, and nothing carries over to the
next. It begins so:

    agent  Hello
    hub    Welcome, an Adopt for each part that the node should have, and Adopted
    agent  Ready, once its other parts are gone

An `Order` or a `Request` says itself what it does to a node. The hub gives it to its own node
directly and to any other through an agent, so a new verb is one class here.
"""

import asyncio
import hashlib
import ipaddress
import os
import pwd
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from signal import NSIG
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, assert_never

import msgspec
import orjson
from msgspec import Meta, Raw
from msgspec.json import Decoder
from msgspec.structs import replace

from skerry.jobspec import limits
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import parse
from skerry.jobspec.ports import is_port_name
from skerry.scheduler.fleet.link import Message, ProtocolError, decode, encode
from skerry.scheduler.model import events, parts
from skerry.scheduler.model.events import PartKey, Report
from skerry.scheduler.model.parts import Halt, HeldGpus, Host, Lines, Live, NodeLaunch, NodeStatus
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.local import ERRAND_SECONDS
from skerry.scheduler.node.runtime import NodeRuntime
from skerry.scheduler.node.shepherd.channel import Call
from skerry.scheduler.node.shepherd.protocol import PORT_ROUNDS
from skerry.scheduler.options import Options

VERSION = 2
_TICKS_A_TIMEOUT = 30
_LONGEST_TEXT, _MOST_TEXTS, _MOST_GPUS = 4096, 64, 1024
_LARGEST = (1 << 63) - 1  # that the store can hold

Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
Word = Annotated[str, Meta(max_length=256)]
T = TypeVar("T")


class Timeouts(NamedTuple):
    """The daemon's --node-timeout and --node-grace."""

    timeout: Annotated[float, Meta(gt=0)] = Options.node_timeout
    grace: Annotated[float, Meta(ge=0)] = Options.node_grace


class HeartbeatClock:
    """Counts a late tick as two at most, so nobody is blamed for silence while we were stalled."""

    def __init__(self, timeout: float) -> None:
        self.now = 0.0
        self.timeout = timeout  # the shortest time that it must be able to tell

    async def run(self, on_tick: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            tick, before = self.timeout / _TICKS_A_TIMEOUT, loop.time()
            await asyncio.sleep(tick)
            self.now += min(loop.time() - before, 2 * tick)
            on_tick()


class Hardware(msgspec.Struct, dict=True):
    """An agent's machine. The store keeps it by these names."""

    inventory: Mapping[str, Any]  # as in a resource listing; `inventory_from` checks it
    rehearsal: bool
    is_transient: bool  # whether the node is removed when it is lost
    boot: Word  # the same for nodes that share a machine
    enforcement: Enforcement
    properties: Annotated[list[Word], Meta(max_length=256)] = []
    view: Word = ""  # the same for those that also see each other's processes and sockets
    memory_pools: Annotated[dict[Word, Count], Meta(max_length=64)] = {}  # see discovery/sysfs.py

    def __post_init__(self) -> None:
        for kind, state in self.enforcement.items():
            if kind not in ("cpus", "memory", "gpus", "shares"):
                raise ValueError("no such kind of resource is enforced")
            state["how"] = state["how"][:_LONGEST_TEXT]

    @cached_property
    def digest(self) -> str:
        """Names the inventory. A grant's numbers mean something only beside it."""
        text = orjson.dumps(self.inventory, option=orjson.OPT_SORT_KEYS)
        return hashlib.sha256(text).hexdigest()[:24]


class Introduction(msgspec.Struct, frozen=True):
    """Who an agent is, and what it has."""

    name: Word
    identity: Word  # of its state directory
    served: Word | None  # the daemon whose parts that directory holds
    is_root: bool
    address: Word  # its own end of the connection
    hub_address: Word  # the other
    hardware: Hardware
    running: Sequence[PartKey] = ()

    def __post_init__(self) -> None:
        for address in self.address, self.hub_address:
            ipaddress.ip_address(address)
        if not all(0 <= key.job < 1 << 64 for key in self.running):
            raise ValueError("no job has such an id")


# Sessions


class Hello(Message):
    """An agent's first message. Every version begins so, and understands `Refused`."""

    version: int
    introduction: Raw  # read only if the versions match


class Refused(Message):
    """The agent may not join, and ends."""

    why: str


class Dismissed(Message):
    """The agent is to kill what it runs, and end."""

    why: str


class Again(Message):
    """The session is over, and the agent is to begin another."""


class Welcome(Message):
    """The agent has joined."""

    daemon: Word  # its identity
    timeouts: Timeouts


class Ready(Message):
    """The node's stale parts are gone."""


class Ping(Message):
    """The agent is alive."""

    stamp: Seconds  # by the clock of the node's lease


class Pong(Message):
    """Renews the node's lease, from the ping's stamp on."""

    stamp: Seconds
    is_drained: bool


class Bye(Message):
    """The agent stops for now. Its jobs run on."""


class Leaving(Message):
    """The node is ending its jobs, and will then `Leave`."""


class Leave(Message):
    """The node is gone for good."""


# Parts, from the hub


class Start(Message):
    """Starts a part. The payload is its jobspec, unless that is the one of the last `Start`."""

    part: PartKey
    launch: Raw  # see `pack_launch`
    after: PartKey | None = None  # its predecessor, if it is a successor


class Adopt(Message):
    """Names a part that the node should have, for its reports. The payload is its jobspec."""

    part: PartKey
    launch: Raw  # null, unless the part may be started if it certainly never was
    offsets: Annotated[Sequence[Count], Meta(min_length=3, max_length=3)]  # of the hub's output
    gpus: HeldGpus | None
    is_successor: bool = False  # of which the hub has heard nothing


class Adopted(Message):
    """All parts that were not named are stale, except for these strangers, which may finish."""

    strangers: Sequence[PartKey]


class Forget(Message):
    """The part's end is on disk."""

    part: PartKey


class Credit(Message):
    """There is room for so many more bytes of output."""

    size: Count


class Order(Message):
    """Something to do to a part, which needs no answer."""

    is_repeated: ClassVar[bool] = True  # whether the latest of its kind is sent in each session
    part: PartKey

    def apply(self, node: NodeRuntime) -> None:
        raise NotImplementedError


class Stop(Order):
    """Signals the part, and kills it after its grace."""

    how: Halt

    def apply(self, node: NodeRuntime) -> None:
        node.runner.stop(self.part, self.how)


class Warn(Order):
    """Passes on an instance's warning signal."""

    is_repeated = False
    signal: Annotated[int, Meta(gt=0, lt=NSIG)]

    def apply(self, node: NodeRuntime) -> None:
        node.runner.warn(self.part, self.signal)


class SetLimit(Order):
    """Replaces the part's time limit."""

    limit: parts.TimeLimit

    def apply(self, node: NodeRuntime) -> None:
        node.runner.set_limit(self.part, self.limit)


class Recall(Order):
    """Has a successor returned, unless it has begun."""

    def apply(self, node: NodeRuntime) -> None:
        node.runner.recall(self.part)


class PassBarrier(Order):
    """Releases the part from a round of a barrier."""

    number: int
    pairs: Raw  # encoded once for all of the job's nodes

    def apply(self, node: NodeRuntime) -> None:
        node.runner.pass_barrier(self.part, self.number, decode(self.pairs, _PAIRS, "barrier"))


# Questions to a node


class Request(Message, Generic[T]):
    """Something to ask of a node. The answer is what `run` returns, or the error that it raises."""

    seconds: ClassVar[float | None] = 120.0  # to wait; discovery may meet programs that hang

    async def run(self, node: NodeRuntime) -> T:
        raise NotImplementedError

    def read_answer(self, answer: Raw) -> T:
        decoder: Decoder[T] = _decoder_of(self.run.__annotations__["return"])
        return decode(answer, decoder, "answer")


class User(NamedTuple):
    """An account on the daemon's node."""

    uid: Count
    name: str

    @staticmethod
    def of(uid: int) -> "User":
        return User(uid, account(uid)[0])

    def local_uid(self) -> int:
        """Return the uid to act as here. Raises SkerryError if it is another's on this node."""
        if os.geteuid():  # only root runs jobs as others
            return os.geteuid()
        try:
            here = pwd.getpwuid(self.uid).pw_name if self.uid else self.name
        except KeyError:
            return self.uid
        if here != self.name:
            there = f"uid {self.uid} is {self.name} on the daemon's node"
            raise SkerryError(f"{there}, but {here} on this one")
        return self.uid


class Errand(Request[T]):
    """A request that touches a user's files, as that user."""

    seconds: ClassVar[float | None] = 2 * ERRAND_SECONDS
    user: User


class ReadFile(Errand[str]):
    """Reads a hostfile."""

    path: str

    async def run(self, node: NodeRuntime) -> str:
        return await node.runner.read(self.path, self.user.uid)


class EmptyFiles(Errand[None]):
    """Empties output files that several parts share."""

    seconds = None  # No job may write to them until it is done, or the node is lost.
    paths: Sequence[str]

    async def run(self, node: NodeRuntime) -> None:
        await node.runner.empty_files(self.user.uid, self.paths)


class AppendLines(Errand[list[int]]):
    """Appends lines to output files, and answers with the positions of those that failed."""

    lines: Lines

    async def run(self, node: NodeRuntime) -> list[int]:
        return await node.runner.append(self.lines)


class Inspect(Request[list[tuple[PartKey, Live]]]):
    """Lists a job's processes and their usage."""

    seconds = 8.0  # the node may wait 3 for its shepherd, and 3 for its GPUs
    job: int

    async def run(self, node: NodeRuntime) -> list[tuple[PartKey, Live]]:
        return list((await node.inspect(self.job)).items())


class SendSignals(Request[list[tuple[PartKey, parts.Miss]]]):
    """Signals parts' tasks, and answers with the parts that have not got their signal."""

    seconds = 5.0  # the node may wait 3 for its shepherd
    deliveries: Sequence[parts.Delivery]

    async def run(self, node: NodeRuntime) -> list[tuple[PartKey, parts.Miss]]:
        return list((await node.runner.signal(self.deliveries)).items())


class Rescan(Request[None]):
    """Discovers the hardware again. Any `Rescanned` precedes the answer."""

    async def run(self, node: NodeRuntime) -> None:
        await node.rescan()


class CheckUp(Request[None]):
    """Prepares for an undrain. The new `Status` precedes the answer."""

    async def run(self, node: NodeRuntime) -> None:
        await node.check_up()


class Ask(Message, Generic[T]):
    """Carries a request, under a number that its `Answer` repeats."""

    number: Count
    request: T


class Answer(Message):
    """What a request returned, or why it failed."""

    number: Count
    value: Raw
    failure: str | None = None


# News, from an agent


class Reported(Message):
    """A report about a part. An end follows all of the part's `Output`."""

    kind: str  # the name of its class
    report: Raw
    sent_at: Seconds  # by the node's clock, which may be off

    @staticmethod
    def of(report: Report, now: float) -> "Reported":
        return Reported(type(report).__name__, encode(report), now)

    def received_at(self, now: float) -> Report:
        """Return the report by the receiver's clock. Raises ProtocolError if it cannot be true."""
        if self.kind not in _REPORTS:
            raise ProtocolError(f"it sent the unknown report {self.kind!r:.40}")
        report = decode(self.report, _REPORTS[self.kind], "report")
        if not _is_possible(report):
            raise ProtocolError(f"its report is not valid: {report!r:.200}")
        if isinstance(report, events.PartFailed | events.PartNoted):
            report = replace(report, note=report.note[:_LONGEST_TEXT])
        if isinstance(report, events.PartEnded) and report.notes:
            report = replace(report, notes=_shortened(report.notes))
        if isinstance(report, events.UntimedReport):
            return report
        return replace(report, at=now - min(max(self.sent_at - report.at, 0), now))


class Output(Message):
    """The payload is what a part wrote, from that offset on."""

    part: PartKey
    stream: Literal[0, 1, 2]  # stdout, stderr or its archive
    offset: Count


class Status(Message):
    """Sent whole, at the start of a session and after each change."""

    status: NodeStatus

    def __post_init__(self) -> None:
        trouble, strangers, faults, busy, warnings = self.status
        if len(faults) + len(busy) > _MOST_GPUS:
            raise ValueError("no machine has so many GPUs")
        faults, busy = ({k[:256]: v[:_LONGEST_TEXT] for k, v in d.items()} for d in (faults, busy))
        trouble = trouble and trouble[:_LONGEST_TEXT]
        self.status = NodeStatus(trouble, strangers, faults, busy, _shortened(warnings))


class Rescanned(Message):
    """The node's hardware as it now is."""

    hardware: Hardware


class GpusUsed(Message):
    """What a part has used of its GPUs so far."""

    part: PartKey
    utilisation: Annotated[float, Meta(ge=0, le=100)] | None
    peak_memory: Count | None


# Tasks' connections to the daemon, and channels to consoles: see relay.py


class Open(Message):
    """A task has connected to its agent."""

    number: Count


class PutThrough(Message):
    """Opens a connection that leads to a console."""

    number: Count
    call: Call


class Data(Message):
    """The payload is the connection's next bytes."""

    number: Count


class Taken(Message):
    """So many bytes have been passed on, and as many more may be sent."""

    number: Count
    size: Count


class Close(Message):
    """The connection has ended."""

    number: Count


Relayed = Data | Taken | Close
AnyOrder = Stop | Warn | SetLimit | Recall | PassBarrier
AnyRequest = ReadFile | EmptyFiles | AppendLines | Inspect | SendSignals | Rescan | CheckUp
PartWork = Start | Adopt | Adopted | Forget | Credit | AnyOrder
HubWork = PartWork | Ask[AnyRequest] | PutThrough | Relayed | Pong
HubMessage = Welcome | Refused | Dismissed | Again | HubWork
AgentNews = Output | Answer | Status | Rescanned | GpusUsed | Open | Relayed
AgentMessage = Hello | Ready | Ping | Bye | Leaving | Leave | Reported | AgentNews

FROM_HUB = Decoder(list[HubMessage])
FROM_AGENT = Decoder(list[AgentMessage])
INTRODUCTION = Decoder(Introduction)
_PAIRS = Decoder(dict[str, str])
_REPORTS: dict[str, Decoder[Report]] = {t.__name__: Decoder(t) for t in typing.get_args(Report)}
_decoder_of = cache(Decoder)


def _is_possible(report: Report) -> bool:
    """Return whether its numbers are ones that the core and the store can take."""
    match report:
        case events.PartNoted() | events.PartExited() | events.PartBegan() | events.PartReturned():
            return True
        case events.PartStarted(ports=ports):
            return not ports or (
                len(ports) <= limits.PORTS
                and all(is_port_name(name) and 0 < port <= 0xFFFF for name, port in ports.items())
            )
        case events.PartFailed(bad_cpus=cpus):
            return len(cpus) <= limits.CPU_NUMBER + 1 and _are_counts(*cpus)
        case events.PartAtBarrier():
            said = report.pairs.get("status", "") if report.is_scripts_end else "0"
            is_status = said.isdecimal() and len(said) < 6 and _is_wait_status(int(said))
            return is_status and _are_counts(report.number - PORT_ROUNDS[0], report.parties)
        case events.PartEnded():
            cpu_seconds, memory = report.usage or (0, 0)
            is_sound = _is_wait_status(report.status or 0) and 0 <= cpu_seconds <= 1e15
            return is_sound and len(report.spooled) == 3 and _are_counts(memory, *report.spooled)
        case _:
            assert_never(report)


def _is_wait_status(status: int) -> bool:
    return 0 <= status <= 0xFFFF and status & 0x7F < NSIG


def _are_counts(*numbers: int) -> bool:
    return not numbers or (min(numbers) >= 0 and max(numbers) <= _LARGEST)


def _shortened(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(text[:_LONGEST_TEXT] for text in texts[:_MOST_TEXTS])


# A launch travels field for field, except for three. Of the jobspec it has the duration, since the
# document is the payload; of the host, the inventory's digest; and with the uid, the user's name.
_FIELDS = typing.get_type_hints(NodeLaunch) | {"jobspec": float, "host": str, "uid": User}
_Packed = msgspec.defstruct("_Packed", list(_FIELDS.items()))
_PACKED: Decoder[msgspec.Struct | None] = Decoder(_Packed | None)


class StaleGrantError(SkerryError):
    """The grant was made from hardware that the node no longer has."""


def pack_launch(launch: NodeLaunch, digest: str) -> Raw:
    """Return the launch for the wire. `digest` is that of the inventory that it was made from."""
    references = {"jobspec": launch.jobspec.duration, "host": digest, "uid": User.of(launch.uid)}
    return encode(replace(_Packed(*msgspec.structs.astuple(launch)), **references))


def unpack_launch(packed: Raw, document: bytes, hosts: Mapping[str, Host]) -> NodeLaunch | None:
    """Return the launch, if there is one. Raises SkerryError if it must not run here.

    `hosts` has this node as each of its inventories describes it, by digest.
    """
    if (launch := decode(packed, _PACKED, "launch")) is None:
        return None
    fields = msgspec.structs.asdict(launch)
    if fields["host"] not in hosts:
        raise StaleGrantError("the node's hardware changed before the job could start")
    jobspec = _parse(document)._replace(duration=fields["jobspec"])
    resolved = {"jobspec": jobspec, "host": hosts[fields["host"]], "uid": fields["uid"].local_uid()}
    return NodeLaunch(**fields | resolved)


@lru_cache(maxsize=16)
def _parse(document: bytes) -> Jobspec:
    return parse(orjson.loads(document))
