"""Reaching into a running job: a client's channel, put through to consoles on the job's nodes.

The daemon keeps nothing of one. It checks what the client says, and makes one console of the
several that take the stdin of a job on several nodes.
"""

import asyncio
import logging
import signal
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Protocol

import msgspec

from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError, quote, suggestion
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import JobState
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.node.shepherd import channel
from skerry.scheduler.node.shepherd.channel import LENGTH, Call, End, Open, Refused, Window, pack
from skerry.scheduler.service import errors, limits
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.store.codec import JobRecord

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25  # between looks at a job that has yet to start
_PARTING_SECONDS = 30.0  # for the client to say that it has all, which lets a console exit
_LONGEST_NAME = 256


class Peer(Protocol):
    """The client's end of a channel. Both raise ConnectionError once it is gone."""

    async def receive(self) -> bytes: ...

    async def send(self, message: bytes) -> None: ...


Carry = Callable[[Peer], Awaitable[None]]


class ChannelService:
    """Opens channels for the owners of jobs, and for admins."""

    def __init__(self, daemon: Daemon, table: JobTable, router: Router, lookup: Lookup) -> None:
        self._daemon, self._table, self._router, self._lookup = daemon, table, router, lookup
        self._held = Counter[str]()  # by user; a channel counts once for each of its nodes

    def admit(self, caller: Caller, id: str) -> Carry:
        """Return what carries a channel to the job, or raise why the caller may not have one."""
        if caller.role is Role.READ_ONLY:
            raise errors.ForbiddenError("this token is read-only")
        self._lookup.owned_job(caller, id)
        self._check_room(caller, 1)
        return lambda peer: self._carry(caller, id, peer)

    async def _carry(self, caller: Caller, id: str, peer: Peer) -> None:
        try:
            with self._holding(caller, 1), closing(_Lines(peer)) as lines:
                opening = _checked(await peer.receive())
                if not isinstance(opening, Open):
                    raise errors.InvalidError("a channel begins with `open`")
                async with asyncio.TaskGroup() as tasks:
                    passing_on = tasks.create_task(lines.pass_on_input())
                    await peer.send(pack(await self._put_through(caller, id, opening, lines)))
                    await asyncio.sleep(_PARTING_SECONDS)
                    passing_on.cancel()
        except* (ConnectionError, errors.BusyError):  # If the client is there, it tries again.
            pass
        except* SkerryError as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            with suppress(ConnectionError):
                await peer.send(pack(Refused(str(error))))

    async def _put_through(self, caller: Caller, id: str, opening: Open, lines: "_Lines") -> End:
        """Wait for the job's attempt, and pass on what its consoles say until all have ended."""
        for pause in _pauses():
            job = self._lookup.owned_job(caller, id)
            if job.state == JobState.INACTIVE or job.public["attempt"] >= opening.attempt:
                break
            await self._daemon.wait(job.id, pause)
        calls = self._calls(job, opening) if job.public["attempt"] == opening.attempt else {}
        if opening.command:
            fields = {"event": "exec", "job": job.public["id"], "user": caller.user.name}
            log.info("%s has a command in %s", fields["user"], fields["job"], extra=fields)
        end = None
        # A terminal is on one node, nearly always the first. Stdin goes to all at once.
        for group in [dict([each]) for each in calls.items()] if opening.size else [calls]:
            if group and not lines.has_opened:
                end = await self._follow_all(caller, group, lines)
        if not end and (opening.command or opening.port):
            raise errors.ConflictError(f"job {job.public['id']} is no longer running there")
        return end or End()

    def _calls(self, job: JobRecord, opening: Open) -> dict[str, Call]:
        """Return the calls that the opening stands for, by the names of their nodes."""
        shown, port = job.public, 0
        nodes = [each["node"] for each in shown["placement"] if each["tasks"]]
        if opening.port is not None and nodes:
            ports = job.ports
            if opening.port not in ports:
                raise errors.NotFoundError(f"job {shown['id']} has no port {quote(opening.port)}")
            nodes, port = [ports[opening.port]["node"]], ports[opening.port]["port"]
        elif opening.node is not None and nodes:
            if opening.node not in nodes:
                why = f"job {shown['id']} has no task on {quote(opening.node)}"
                hint = suggestion(opening.node, nodes[:20])
                if job.attributes.nested:
                    hint = f"`skerry run --instance {shown['id']}` runs a job on its other nodes"
                raise errors.NotFoundError(f"{why}; {hint}")
            nodes = [opening.node]
        elif opening.command:
            del nodes[1:]
        ranks = {node: self._table.cluster.rank_of(node) for node in nodes}
        keys = {node: (job.id, opening.attempt, r) for node, r in ranks.items() if r is not None}
        return {node: Call(key, opening, port) for node, key in keys.items()}

    async def _follow_all(
        self, caller: Caller, calls: dict[str, Call], lines: "_Lines"
    ) -> End | None:
        try:
            self._check_room(caller, len(calls) - 1)
        except errors.BusyError as error:
            why = f"it needs a channel for each of {len(calls)} nodes, and {error}"
            raise errors.TooManyError(f"{why}; give a file with --input") from None
        lines.expect(calls)
        with self._holding(caller, len(calls) - 1):
            async with asyncio.TaskGroup() as tasks:
                ends = [tasks.create_task(self._follow(*each, lines)) for each in calls.items()]
        return next(filter(None, (task.result() for task in ends)), None)

    async def _follow(self, node: str, call: Call, lines: "_Lines") -> End | None:
        """Pass on what a node's console says, and return its end; or None if the part is gone."""
        has_told = False
        for pause in _pauses():
            was_open = self._is_open(PartKey(*call.key))
            try:
                ours, theirs = socket.socketpair()
            except OSError as error:
                raise errors.BusyError(str(error)) from None
            is_reachable = self._router.put_through(call, theirs)
            if (end := await lines.pass_on_output(node, ours)) or not was_open:
                break
            if not (is_reachable or has_told) and pause == _LONGEST_PAUSE:
                await lines.peer.send(pack(channel.Note(f"waiting for {node}, which is down")))
                has_told = True
            await asyncio.sleep(pause)
        await lines.go_on_without(node)
        return end

    def _is_open(self, part: PartKey) -> bool:
        job = self._table.active.get(part.job)
        return bool(job and job.attempt == part.attempt and part.rank in (job.open_ranks or ()))

    def _check_room(self, caller: Caller, count: int) -> None:
        if self._held[caller.user.name] + count > limits.USERS_CHANNELS:
            raise errors.BusyError(f"a user may have {limits.USERS_CHANNELS} channels open at once")
        if self._held.total() + count > limits.CHANNELS:
            raise errors.BusyError(f"the daemon has {limits.CHANNELS:,} channels open, its limit")

    @contextmanager
    def _holding(self, caller: Caller, count: int) -> Iterator[None]:
        self._check_room(caller, count)
        self._held[caller.user.name] += count
        try:
            yield
        finally:
            self._held -= Counter({caller.user.name: count})


class _Lines:
    """A client's connections with consoles. Each gets all that it says."""

    def __init__(self, peer: Peer) -> None:
        self.peer, self.has_opened = peer, False
        self._writers: dict[str, asyncio.StreamWriter] = {}
        self._windows: dict[str, Window | None] = {}  # of the nodes that have not ended
        self._read = 0  # by the fastest, which may be on one that has

    def expect(self, nodes: dict[str, Call]) -> None:
        self._windows = dict.fromkeys(nodes)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    async def go_on_without(self, node: str) -> None:
        del self._windows[node]
        await self._send_window()

    async def pass_on_input(self) -> None:
        while True:
            message = await self.peer.receive()
            if not (is_data := channel.is_data(message)):
                if isinstance(control := _checked(message), Open):
                    raise errors.InvalidError("a channel is opened only once")
                message = pack(control)
            async for node, writer in TimeSlice().paced(list(self._writers.items())):
                with suppress(OSError):  # Its reader will tell.
                    if not writer.is_closing() and (node in self._windows or not is_data):
                        writer.writelines((LENGTH.pack(len(message)), message))
                        await writer.drain()

    async def pass_on_output(self, node: str, connection: socket.socket) -> End | None:
        """Return the console's end, or None if the connection closes without a word."""
        reader, writer = await asyncio.open_connection(sock=connection, limit=channel.CHUNK)
        self._writers[node] = writer
        while packed := await _next(reader):
            match message := None if channel.is_data(packed) else _typed(packed):
                case End():
                    return message
                case Refused(why):
                    raise errors.ConflictError(why)
                case Window():
                    self._windows[node], self._read = message, max(self._read, message.read)
                    await self._send_window()
                case _:
                    await self.peer.send(packed)
        if self._windows[node]:
            raise ConnectionResetError  # The client comes back, and knows where to go on.
        self._writers.pop(node).close()
        return None

    async def _send_window(self) -> None:
        if (windows := list(filter(None, self._windows.values()))) and all(self._windows.values()):
            received, _, room = map(min, zip(*windows, strict=True))
            self.has_opened = True
            await self.peer.send(pack(Window(received, self._read, room)))


async def _next(reader: asyncio.StreamReader) -> bytes:
    with suppress(EOFError, OSError):
        [size] = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        if size <= channel.LARGEST:
            return await reader.readexactly(size)
    return b""


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _typed(packed: bytes) -> channel.Message:
    """Return a message that is not `Data`. Raises InvalidError if its fields have wrong types."""
    message = channel.unpack(packed) if len(packed) <= channel.LARGEST_OPEN else None
    if not isinstance(message, Open | channel.Control | channel.Reply):
        most = f"{channel.LARGEST_OPEN >> 10} KiB"
        raise errors.InvalidError(f"that is no message of a channel, or is longer than {most}")
    try:
        return msgspec.convert(list(message), type(message))
    except msgspec.ValidationError as error:
        raise errors.InvalidError(f"a message of the channel is not valid: {error}") from None


def _checked(packed: bytes) -> channel.Message:
    """Return a client's message, which a console can take on trust."""
    match message := _typed(packed):
        case Open(client, attempt, offset, command, node, size, term, port):
            if not is_utf8(text := "".join((client, *command, node or "", term, port or ""))):
                raise errors.InvalidError("a command must be UTF-8")
            is_valid = bool(client) and len(client + term) <= _LONGEST_NAME and "\0" not in text
            is_valid &= attempt > 0 and 0 <= (offset or 0) < 1 << 63 and _is_size(*size or ())
        case channel.Resize():
            is_valid = _is_size(*message)
        case channel.Signal(number):
            is_valid = 0 < number < signal.NSIG
        case _:
            is_valid = isinstance(message, channel.Control)
    if not is_valid:
        raise errors.InvalidError(f"a message of the channel is not valid: {message!r:.200}")
    return message


def _is_size(*lengths: int) -> bool:
    return all(0 <= length <= 0xFFFF for length in lengths)
