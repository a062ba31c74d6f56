"""A node's side of its shepherds: finding or starting each, keeping in touch, and sharing launches.

Shepherds of the node's lineage are taken in from wherever its state was before a move or a restore.
Those of an earlier release keep their parts, and get no more.

One shepherd is enough until launches come faster than it can start them: it moves to each task's
core, and waits there behind the task. More are then started, and share the launches by core.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, assert_never

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model import events
from skerry.scheduler.model.allocation import Grant
from skerry.scheduler.model.events import PartKey, Report
from skerry.scheduler.node.launch.output import bring_over
from skerry.scheduler.node.shepherd import home, journal, linux, protocol
from skerry.scheduler.node.shepherd.channel import Call
from skerry.scheduler.node.shepherd.cleanup import tmpdir_mark
from skerry.scheduler.node.shepherd.console import send_with
from skerry.scheduler.node.shepherd.protocol import Key, Numbered, Plan, Request

log = logging.getLogger(__name__)

# Imported under its bare name, so that nothing else of Skerry is loaded.
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from shepherd.main import main; main()"
_START_SECONDS = 30.0
_SILENT_SECONDS = 10.0  # after which a shepherd is said not to answer
_LONGEST_LINE = 1 << 28  # `Opened` names every part
_RETRY_SECONDS = 2.0
_CHECK_SECONDS = 1.0
_SILENT_CHECKS = 10  # Counted, so that a shepherd is not blamed for a stall of this process.
_MOST_SHEPHERDS = 6  # together they outrun the daemon
_MOST_DIRECTORIES = 4 * _MOST_SHEPHERDS  # Upgrades and moves add to them.
_TWIN_SECONDS = 1.0
_RUSH, _RUSH_SECONDS = 50, 0.5  # so many launches in so short a time call for them all


class Place(NamedTuple):
    """Where a shepherd is to live."""

    directory: Path
    runtime_dir: Path
    contains: bool
    lineage: str


class Handshake(NamedTuple):
    """What a shepherd said of itself when it was last connected to."""

    pid: int = 0
    revision: int = protocol.REVISION
    opened: protocol.Opened = protocol.Opened((), False, {})
    parts: frozenset[PartKey] = frozenset()

    @property
    def is_outdated(self) -> bool:
        return self.revision < protocol.REVISION


Connection = tuple[StreamReader, StreamWriter, socket.socket, Handshake]  # the socket is for calls
OnSilence = Callable[[int], None]  # gets the shepherd's pid
OnReport = Callable[[Report], None]
OnTrouble = Callable[[], None]


class ShepherdError(SkerryError):
    """No shepherd can be had."""


class BusyError(ShepherdError):
    """The shepherd serves another daemon."""

    def __init__(self, directory: Path, pid: int) -> None:
        state = directory.parent
        super().__init__(f"process {pid} still runs jobs from an earlier {state}; stop it first")
        self.pid = pid


def silence_of(pid: int) -> str:
    return f"its shepherd, process {pid}, does not answer; it may be stopped, or its disk may hang"


async def reach_shepherd(place: Place, on_silence: OnSilence) -> Connection:
    """Connect to the place's shepherd, and start one if need be. Raises ShepherdError."""
    if connection := await _find(place, on_silence):
        return connection
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        await asyncio.to_thread(_start, place.directory, place.runtime_dir)
        if connection := await _find(place, on_silence):
            return connection
        await asyncio.sleep(0.1)  # one that is about to exit still holds the lock
    where = _address(place.directory)
    raise ShepherdError(
        f"{place.directory} is held by a shepherd that does not answer (process {where.get('pid')} "
        f"on {where.get('host')}); start the daemon there, or end that process and its jobs"
    )


async def _find(place: Place, on_silence: OnSilence) -> Connection | None:
    for address in home.named(home.directory_prefix(place.directory), home.listening()):
        if connection := await connect(address, place, on_silence):
            return connection
    for address in _address(place.directory).get("sockets", ()):
        try:
            if connection := await connect(address, place, on_silence):
                return connection
        except BusyError:  # The directory is a copy, and needs a shepherd of its own.
            break
    return None


def _address(directory: Path) -> protocol.Address:
    try:
        address: protocol.Address = json.loads((directory / protocol.ADDRESS_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return address if isinstance(address, dict) else {}


async def connect(address: str, place: Place, on_silence: OnSilence) -> Connection | None:
    """Connect to the shepherd there, and move it to the place. Raises BusyError if it is taken.

    One that does not answer is awaited for ever: it may have jobs, so no other must take its place.
    """
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    # Anyone may take a shepherd's name, and launches hold users' secrets.
    if peer.connect_ex(address) or protocol.peer_uid(peer) != os.geteuid():
        peer.close()
        return None
    pid = protocol.peer_pid(peer)
    reader, writer = await asyncio.open_unix_connection(sock=peer, limit=_LONGEST_LINE)
    handshake = None
    alarm = asyncio.get_running_loop().call_later(_SILENT_SECONDS, on_silence, pid)
    calls, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        handshake = await _shake_hands(reader, writer, place, pid, partial(_pass, theirs, peer))
    finally:
        alarm.cancel()
        theirs.close()
        if not handshake:
            writer.close()
            calls.close()
    return handshake and (reader, writer, calls, handshake)


def _pass(calls: socket.socket, peer: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The next read will say that it has hung up.
        socket.send_fds(peer, [b" "], [calls.fileno()])


async def _shake_hands(
    reader: StreamReader, writer: StreamWriter, place: Place, pid: int, greet: Callable[[], None]
) -> Handshake | None:
    """Return None if the shepherd hangs up."""
    match await _read_line(reader):
        case None:
            return None
        case [protocol.Hello(protocol.VERSION, revision)]:
            greet()
        case [protocol.Busy(daemon)]:
            raise BusyError(place.directory, daemon)
        case other:
            theirs = other[0].version if other and isinstance(other[0], protocol.Hello) else "?"
            raise ShepherdError(
                f"the running shepherd speaks protocol {theirs}, and this Skerry "
                f"{protocol.VERSION}; it exits when its jobs have ended"
            )
    temporary = tempfile.gettempdir()
    mark = tmpdir_mark(temporary, str(place.directory.parent))
    request = protocol.Open(place.contains, str(place.directory), place.lineage, temporary, mark)
    writer.write(protocol.json_line(protocol.dump_for(revision, [request])))
    while (replies := await _read_line(reader)) is not None:
        for reply in replies:  # An answer to the last daemon may come first.
            if isinstance(reply, protocol.Opened):
                return Handshake(pid, revision, reply, frozenset(map(PartKey._make, reply.keys)))
            if isinstance(reply, protocol.Unknown | protocol.Rejected):
                raise ShepherdError(f"the running shepherd and this Skerry differ on {reply.what}")
    return None


async def _read_line(reader: StreamReader) -> list[protocol.Reply | protocol.Unknown] | None:
    try:
        line = await reader.readline()
    except ConnectionError:
        return None
    return protocol.REPLIES.decode(line, bytearray()) if line.endswith(b"\n") else None


def _start(directory: Path, runtime_dir: Path) -> None:
    """Start a shepherd. Returns when it listens, or has found that another holds the lock."""
    isolated = [sys.executable, "-I", "-S", "-X", "utf8"]
    # A Python from a cluster's module system may not load without it.
    environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    with Path(os.devnull).open("rb") as nothing:
        done = subprocess.run(
            [*isolated, "-c", _BOOT, Path(__file__).parent, directory, runtime_dir],
            cwd="/",
            env=environment,
            stdin=nothing,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode or protocol.REFUSAL in said:
        raise ShepherdError(said or f"{protocol.REFUSAL}it exited with {done.returncode}")
    if said:
        log.warning("%s", said)


@dataclass(slots=True)
class _Part:
    plan: Plan | str | None  # kept for as long as the part may still have to be started
    is_sent: bool  # whether any shepherd may have heard of it
    stop: protocol.Stop | None = None
    limit: protocol.Limit | None = None
    has_ended: bool = False
    until: float | None = None  # as in `Returned`, while it is a successor with no report


class ShepherdClient:
    """The connection to the shepherd of one place. It starts another shepherd if that dies."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, place: Place, report: OnReport, on_trouble: OnTrouble
    ) -> None:
        self.place = place
        self.parts: dict[Key, _Part] = {}  # until they are forgotten
        self.handshake = Handshake()
        self.trouble: str | None = None  # why it can start nothing
        self._loop, self._report, self._on_trouble = loop, report, on_trouble
        self._silence = 0  # intervals since a check that is still unanswered was sent
        self._questions: dict[int, asyncio.Future[Numbered]] = {}
        # An answer to an earlier daemon must not pass for one to us.
        self._numbers = itertools.count(time.time_ns() // 1000)
        self._has_adopted = False
        self._renewal: protocol.Renew | None = None
        self._outbox: list[Request] = []
        self._writer: StreamWriter | None = None
        self._calls: socket.socket | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    def open(self, connection: Connection) -> None:
        reader = self._resume(connection)
        self._tasks = list(map(asyncio.create_task, (self._listen(reader), self._keep_watch())))

    def launch(self, key: PartKey, plan: Plan | str) -> None:
        if self.trouble:
            self._refuse(key)
        else:
            self.parts[key] = _Part(plan, self._writer is not None)
            self._queue(protocol.Launch(key, plan))

    def hand_over(self, key: PartKey, plan: Plan, after: PartKey) -> bool:
        """Send a successor, and return True; or return False if its shepherd could not begin it."""
        if self.trouble or not self._writer or self._silence > 1 or after not in self.parts:
            return False
        until = linux.now() + protocol.SUCCESSOR_SECONDS
        self.parts[key] = _Part(None, is_sent=True, until=until)
        self._queue(protocol.Follow(key, after, plan, until))
        return True

    def send(self, request: Request) -> None:
        """Send the request if there is a connection, and keep what the next one must repeat."""
        match request:
            case protocol.Forget():
                del self.parts[request.key]
            case protocol.Adopt(key, plan):
                self.parts[key] = _Part(plan, is_sent=True)
            case protocol.Reclaim(key):
                self.parts[key] = _Part(None, is_sent=True, until=0)
            case protocol.Stop(key):
                self.parts[key].stop = request
            case protocol.Limit(key):
                self.parts[key].limit = request
            case protocol.Adopted():
                self._has_adopted = True
            case protocol.Renew():
                self._renewal = request
        self._queue(request)

    async def ask(
        self, question: protocol.Inspect | protocol.Signal | protocol.Errand, seconds: float
    ) -> Numbered | None:
        """Number and send a question. Returns the answer, or None if none comes in time."""
        number = next(self._numbers)
        self._questions[number] = self._loop.create_future()
        self._queue(question._replace(number=number))
        try:
            return await asyncio.wait_for(self._questions[number], seconds)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def put_through(self, call: Call, peer: socket.socket) -> None:
        """Give the shepherd a copy of a caller's socket, if it can take that now."""
        if self._calls:
            with contextlib.suppress(OSError):
                send_with(self._calls, call, peer.fileno())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._flush()
        if self._calls:
            self._calls.close()
        if writer := self._writer:
            self._writer = None
            writer.close()
            try:
                await asyncio.wait_for(writer.wait_closed(), _RETRY_SECONDS)
            except OSError:
                writer.transport.abort()

    def _queue(self, request: Request) -> None:
        if self._writer:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(request)

    def _flush(self) -> None:
        requests, self._outbox = self._outbox, []
        if requests and self._writer and not self._writer.is_closing():
            dumped = protocol.dump_for(self.handshake.revision, requests)
            try:
                line = orjson.dumps(dumped, default=tuple, option=orjson.OPT_APPEND_NEWLINE)
            except orjson.JSONEncodeError:  # a path that is not UTF-8
                line = protocol.json_line(dumped)
            self._writer.write(line)

    def _resume(self, connection: Connection) -> StreamReader:
        """Tell a shepherd, new or old, all that it may have missed."""
        if self._calls:
            self._calls.close()
        reader, self._writer, self._calls, self.handshake = connection
        self._check()
        if self._renewal:
            self._queue(self._renewal)
        for key, part in self.parts.items():
            if part.until is not None:
                part.until = 0
                self._queue(protocol.Reclaim(key))
            elif part.is_sent or part.plan is None:
                self._queue(protocol.Adopt(key, part.plan))
            else:
                self._queue(protocol.Launch(key, part.plan))
            part.is_sent = True
            if part.limit:
                self._queue(part.limit)
            if part.stop:
                self._queue(part.stop)
        if self._has_adopted:
            self._queue(protocol.Adopted())
        return reader

    async def _listen(self, reader: StreamReader) -> None:
        while True:
            unread = bytearray()
            with contextlib.suppress(OSError):
                while chunk := await reader.read(1 << 18):
                    for reply in protocol.REPLIES.decode(chunk, unread, _loads):
                        self._on_reply(reply)
            if self._writer:
                self._writer.close()
            self._writer, self._outbox = None, []
            log.warning("lost the shepherd; reaching it again, or starting another")
            reader = self._resume(await self._reconnect())

    async def _reconnect(self) -> Connection:
        while True:
            try:
                return await reach_shepherd(self.place, lambda pid: self._give_up(silence_of(pid)))
            except (SkerryError, OSError) as error:
                self._give_up(f"it has no shepherd: {str(error).splitlines()[-1]}")
                await asyncio.sleep(_RETRY_SECONDS)

    def _give_up(self, why: str) -> None:
        """Refuse the launches that wait for a connection."""
        self._set_trouble(why)
        for key in [key for key, part in self.parts.items() if not part.is_sent]:
            self._refuse(key)

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._writer and not self._silence:
                self._check()
            elif self._writer:
                self._silence += 1
                if self._silence > 1:
                    await self._take_back_successors()
                if self._silence == _SILENT_CHECKS + 1:
                    self._set_trouble(silence_of(self.handshake.pid))
                    await self._take_back_launches()

    def _check(self) -> None:
        if self.handshake.is_outdated:  # It knows no checks.
            self._on_reply(protocol.Health(None, answers_check=True))
        else:
            self._silence = 1
            self._queue(protocol.Check(linux.now() + (_SILENT_CHECKS - 1) * _CHECK_SECONDS))

    async def _take_back_launches(self) -> None:
        """Refuse what is not in the journal. It cannot start now that the check has expired."""
        for key, part in await self._unrecorded():
            if part.plan:
                self.send(protocol.Forget(key))
                self._refuse(key)

    async def _take_back_successors(self) -> None:
        """Return those whose time is up, and that are not in the journal."""
        moment = linux.now()

        def is_late(part: _Part) -> bool:
            return 0 < (part.until or 0) < moment

        for key, part in await self._unrecorded() if any(map(is_late, self.parts.values())) else ():
            if is_late(part):
                self.send(protocol.Forget(key))
                self._report(events.PartReturned(PartKey(*key)))

    async def _unrecorded(self) -> list[tuple[Key, _Part]]:
        """Return the parts that the shepherd's journal lacks; none if it cannot be read."""
        writer = self._writer
        reading = asyncio.to_thread(journal.begun_by, self.handshake.pid, self.place.directory)
        try:
            begun = await asyncio.wait_for(reading, _RETRY_SECONDS)
        except (OSError, ValueError):
            return []
        parts = self.parts if self._writer is writer else {}
        return [(key, part) for key, part in parts.items() if key not in begun]

    def _refuse(self, key: Key) -> None:
        self.parts.pop(key, None)  # No shepherd is to hear of it again.
        part, now, why = PartKey(*key), time.time(), self.trouble or "its shepherd did not answer"
        self._loop.call_soon(self._report, events.PartFailed(part, now, protocol.NODE_UNFIT, why))
        self._loop.call_soon(self._report, events.PartEnded(part, now, None))

    def _set_trouble(self, why: str | None) -> None:
        if why != self.trouble:
            self.trouble = why
            self._on_trouble()

    def _on_reply(self, reply: protocol.Reply | protocol.Unknown) -> None:
        if isinstance(reply, protocol.Report):
            self._on_report(reply)
            return
        match reply:
            case protocol.Returned(key, until):
                if key in self.parts and self.parts[key].until == until:
                    del self.parts[key]
                    self._report(events.PartReturned(PartKey(*key)))
            case protocol.Health(trouble, answers_check):
                self._silence *= not answers_check
                self._set_trouble(trouble)
            case protocol.Answer(number) | protocol.Signaled(number) | protocol.ErrandDone(number):
                if (answer := self._questions.get(number)) and not answer.done():
                    answer.set_result(reply)
            case protocol.Rejected(what):
                log.error("the shepherd did not understand the request %s", what)
            case protocol.Unknown() | protocol.Hello() | protocol.Busy() | protocol.Opened():
                log.error("ignored a message of the shepherd's: %.200r", reply)
            case _:
                assert_never(reply)

    def _on_report(self, report: protocol.Report) -> None:
        part = self.parts.get(report.key)
        if part and not part.has_ended:
            part.plan = part.until = None
            part.has_ended = isinstance(report, protocol.Ended)
            try:
                self._report(_as_event(report))
            except Exception:
                log.exception("could not handle %s", report)


def _loads(line: str) -> object:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # a path that is not UTF-8
        return json.loads(line)


def _as_event(report: protocol.Report) -> Report:
    key = PartKey._make(report.key)
    if isinstance(report, protocol.Started):
        return events.PartStarted(key, report.at, report.ports)
    if isinstance(report, protocol.Ended):
        _, at, status, notes, usage, spooled = report
        return events.PartEnded(key, at, status, (*notes,), usage and events.Usage(*usage), spooled)
    if isinstance(report, protocol.Failed):
        return events.PartFailed(key, report.at, report.type, report.note, (*report.bad_cpus,))
    if isinstance(report, protocol.Noted):
        return events.PartNoted(key, report.note, report.is_loss)
    if isinstance(report, protocol.Barrier):
        return events.PartAtBarrier(key, report.round, report.pairs, report.parties)
    if isinstance(report, protocol.Began):
        return events.PartBegan(key, report.at)
    if isinstance(report, protocol.Exited):
        return events.PartExited(key)
    assert_never(report)


class ShepherdPool:
    """A client for each shepherd. The first lives at `first`, and the others beside it."""

    def __init__(
        self, first: Place, size: int | None, report: OnReport, on_trouble: OnTrouble
    ) -> None:
        self.clients: list[ShepherdClient] = []
        self.current: list[ShepherdClient] = []  # those that get launches
        self.twins: dict[str, int] = {}  # other daemons of this lineage, by their shepherds' names
        self.renewal: protocol.Renew | None = None  # of the lease, for shepherds that come later
        self._first, self._report, self._on_trouble = first, report, on_trouble
        self._size = size or min(_MOST_SHEPHERDS, len(os.sched_getaffinity(0)))
        self._tasks: set[asyncio.Task[None]] = set()
        self._count_began = 0.0
        self._launches = 0

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def open(self, on_silence: OnSilence, *, minds_twins: bool) -> None:
        """Reach a shepherd for each directory that has had one, and all others of the lineage."""
        listening = home.listening()
        used = (n for n in range(_MOST_DIRECTORIES) if _is_in_use(self._place(n), listening))
        for _ in range(max(used, default=0) + 1):
            client = self._add_client()
            client.open(await reach_shepherd(client.place, on_silence))
        await self._take_in_lineage(on_silence, minds_twins)
        state = self._first.directory.parent
        for client in self.clients:
            former = client.handshake.opened.former_state
            if former and Path(former) != state and Path(former).is_dir():
                for key in client.handshake.parts:
                    bring_over(key, Path(former), state)
        if all(client.handshake.is_outdated for client in self.clients):
            await self._start_further(self._add_client(), on_silence)
        self.current = [client for client in self.clients if not client.handshake.is_outdated]
        self.current.sort(key=lambda client: not client.handshake.opened.has_instances)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        for client in self.clients:
            await client.close()

    def start_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run the work until it ends or the pool closes."""
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def broadcast(self, request: protocol.NodeRequest) -> None:
        for client in self.clients:
            client.send(request)

    def client_to_adopt(self, part: PartKey, *, is_successor: bool = False) -> ShepherdClient:
        """Return the client that has the part, or else one that cannot rule out having had it."""

        def claim(client: ShepherdClient) -> tuple[bool, ...]:
            handshake, opened = client.handshake, client.handshake.opened
            doubts = opened.lacks_successors if is_successor else opened.journal_incomplete
            return part in client.parts, part in handshake.parts, doubts, not handshake.is_outdated

        return max(self.clients, key=claim)

    def client_to_launch(self, grant: Grant) -> ShepherdClient:
        """Count a launch, and return the client that is to start it."""
        if len(self.current) < self._size:
            self._grow_if_rushed()
        client = self.current[(grant.rank + grant.cores.bit_length()) % len(self.current)]
        return client if client.is_connected else self.current[0]

    def _place(self, number: int) -> Place:
        name = self._first.directory.name + f"-{number + 1}" * bool(number)
        return self._first._replace(directory=self._first.directory.with_name(name))

    def _add_client(self) -> ShepherdClient:
        place = self._place(len(self.clients))
        client = ShepherdClient(self._loop, place, self._report, self._on_trouble)
        if self.renewal:
            client.send(self.renewal)
        self.clients.append(client)
        self.current.append(client)
        return client

    async def _take_in_lineage(self, on_silence: OnSilence, minds_twins: bool) -> None:
        for address in home.named(home.lineage_prefix(self._first.lineage), home.listening()):
            try:
                if connection := await connect(address, self._place(len(self.clients)), on_silence):
                    self._add_client().open(connection)
            except BusyError as error:
                if minds_twins and error.pid != os.getpid():
                    self.twins[address] = error.pid
        if self.twins:
            self._on_trouble()
            self.start_task(self._outwait_twins())

    async def _outwait_twins(self) -> None:
        while not self.twins.keys().isdisjoint(home.listening()):
            await asyncio.sleep(_TWIN_SECONDS)
        self.twins.clear()
        self._on_trouble()

    def _grow_if_rushed(self) -> None:
        self._launches += 1
        if self._launches == _RUSH:
            if (now := time.monotonic()) - self._count_began < _RUSH_SECONDS:
                fresh = range(len(self.current), self._size)
                self.start_task(self._grow([self._add_client() for _ in fresh]))
            self._launches, self._count_began = 0, now

    async def _grow(self, clients: list[ShepherdClient]) -> None:
        try:
            for client in clients:
                client.send(protocol.Adopted())
                await self._start_further(client, lambda _: None)
        except (SkerryError, OSError) as error:
            log.warning("cannot start another shepherd: %s", error)

    async def _start_further(self, client: ShepherdClient, on_silence: OnSilence) -> None:
        journal.lay_out(client.place.directory)
        client.open(await reach_shepherd(client.place, on_silence))


def _is_in_use(place: Place, listening: list[str]) -> bool:
    """Whether a shepherd lives at the place, or has lived there and may have started parts."""
    is_listening = bool(home.named(home.directory_prefix(place.directory), listening))
    return is_listening or journal.was_used(place.directory)
