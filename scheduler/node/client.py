"""The daemon's side of one shepherd: its health, and what it must be told again if it is new."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model import events
from skerry.scheduler.model.events import PartKey, Report
from skerry.scheduler.node.contact import Connection, Handshake, Place, reach_shepherd, silence_of
from skerry.scheduler.node.shepherd import journal, linux, protocol
from skerry.scheduler.node.shepherd.protocol import Answer, ErrandDone, Key, Plan, Request

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_CHECK_SECONDS = 1.0
_SILENT_CHECKS = 10  # Counted, so that a shepherd is not blamed for a stall of this process.


@dataclass(slots=True)
class _Part:
    plan: Plan | str | None  # kept for as long as the part may still have to be started
    is_sent: bool  # whether any shepherd may have heard of it
    stop: protocol.Stop | None = None
    has_ended: bool = False


class ShepherdClient:
    """The connection to the shepherd of one place. It starts another shepherd if that dies."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        place: Place,
        report: Callable[[Report], None],
        on_trouble: Callable[[], None],
    ) -> None:
        self.place = place
        self.parts: dict[Key, _Part] = {}  # until they are forgotten
        self.handshake = Handshake()
        self.trouble: str | None = None  # why it can start nothing
        self._loop, self._report, self._on_trouble = loop, report, on_trouble
        self._silence = 0  # intervals since a check that is still unanswered was sent
        self._questions: dict[int, asyncio.Future[Answer | ErrandDone]] = {}
        # An answer to an earlier daemon must not pass for one to us.
        self._numbers = itertools.count(time.time_ns() // 1000)
        self._has_adopted = False
        self._renewal: protocol.Renew | None = None
        self._outbox: list[Request] = []
        self._writer: asyncio.StreamWriter | None = None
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

    def send(self, request: Request) -> None:
        """Send the request if there is a connection, and keep what the next one must repeat."""
        match request:
            case protocol.Forget():
                del self.parts[request.key]
            case protocol.Adopt(key, plan):
                self.parts[key] = _Part(plan, is_sent=True)
            case protocol.Stop(key):
                self.parts[key].stop = request
            case protocol.Adopted():
                self._has_adopted = True
            case protocol.Renew():
                self._renewal = request
        self._queue(request)

    async def ask(
        self, question: protocol.Inspect | protocol.Errand, seconds: float
    ) -> Answer | ErrandDone | None:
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

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._flush()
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

    def _resume(self, connection: Connection) -> asyncio.StreamReader:
        """Tell a shepherd, new or old, all that it may have missed."""
        reader, self._writer, self.handshake = connection
        self._check()
        if self._renewal:
            self._queue(self._renewal)
        for key, part in self.parts.items():
            if part.is_sent or part.plan is None:
                self._queue(protocol.Adopt(key, part.plan))
            else:
                self._queue(protocol.Launch(key, part.plan))
            part.is_sent = True
            if part.stop:
                self._queue(part.stop)
        if self._has_adopted:
            self._queue(protocol.Adopted())
        return reader

    async def _listen(self, reader: asyncio.StreamReader) -> None:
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
        writer = self._writer
        reading = asyncio.to_thread(journal.begun_by, self.handshake.pid, self.place.directory)
        with contextlib.suppress(OSError, ValueError):
            begun = await asyncio.wait_for(reading, _RETRY_SECONDS)
            for key, part in list(self.parts.items()) if self._writer is writer else ():
                if part.plan and key not in begun:
                    self.send(protocol.Forget(key))
                    self._refuse(key)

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
            case protocol.Health(trouble, answers_check):
                self._silence *= not answers_check
                self._set_trouble(trouble)
            case Answer(number) | ErrandDone(number):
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
            part.plan, part.has_ended = None, isinstance(report, protocol.Ended)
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
        return events.PartStarted(key, report.at)
    if isinstance(report, protocol.Ended):
        _, at, status, notes, usage, spooled = report
        return events.PartEnded(key, at, status, (*notes,), usage and events.Usage(*usage), spooled)
    if isinstance(report, protocol.Failed):
        return events.PartFailed(key, report.at, report.type, report.note, (*report.bad_cpus,))
    if isinstance(report, protocol.Noted):
        return events.PartNoted(key, report.note, report.is_loss)
    if isinstance(report, protocol.Barrier):
        return events.PartAtBarrier(key, report.round, report.pairs, report.parties)
    assert_never(report)
