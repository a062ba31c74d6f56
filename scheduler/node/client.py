"""The daemon's side of one shepherd: what it must be told again if it is new, and how it is."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.events import (
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartKey,
    PartNoted,
    PartStarted,
    Report,
    Usage,
)
from skerry.scheduler.model.parts import Halt
from skerry.scheduler.node.contact import (
    Connection,
    Introduction,
    Place,
    reach_shepherd,
    silence_of,
)
from skerry.scheduler.node.shepherd import journal, processes
from skerry.scheduler.node.shepherd.protocol import (
    NODE_UNFIT,
    REVISION,
    Decoder,
    Message,
    Plan,
    encode,
)

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_CHECK_SECONDS = 1.0
_SILENT_CHECKS = 10  # Counted, so that a shepherd is not blamed for a stall of this process.


@dataclass(slots=True)
class _Part:
    plan: Plan | str | None  # kept for as long as the part may still have to be started
    sent: bool  # whether any shepherd may have heard of it
    halt: Halt | None = None
    ended: bool = False


class ShepherdClient:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        place: Place,
        report: Callable[[Report], None],
        on_trouble: Callable[[], None],
    ) -> None:
        self.parts: dict[PartKey, _Part] = {}  # until they are forgotten
        self.introduction: Introduction
        self.is_outdated = False  # it keeps its jobs, but would not understand every new plan
        self.trouble: str | None = None  # why it can start nothing
        self.place = place
        self._report, self._on_trouble = report, on_trouble
        self._silence = 0  # intervals since a check that is still unanswered was sent
        self._loop = loop
        self._questions: dict[int, asyncio.Future[Any]] = {}
        # An answer to an earlier daemon must not pass for one to us.
        self._numbers = itertools.count(time.time_ns() // 1000)
        self._adopted = False
        self._lease_ends: float | None = None
        self._outbox: list[Message] = []
        self._writer: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    async def open(self, connection: Connection) -> None:
        reader = self._resume(connection)
        self._tasks = list(map(asyncio.create_task, (self._listen(reader), self._keep_watch())))

    def launch(self, key: PartKey, plan: Plan | str) -> None:
        if self.trouble:
            self._refuse(key)
        else:
            self.parts[key] = _Part(plan, self._writer is not None)
            self._send(["launch", tuple(key), plan])

    def adopt(self, key: PartKey, plan: Plan | str | None) -> None:
        self.parts[key] = _Part(plan, sent=True)
        self._send(["adopt", key, plan])

    def adopted(self) -> None:
        self._adopted = True
        self._send(["adopted"])

    def disown(self, key: PartKey) -> None:
        self._send(["disown", key])

    def give_up_cleanups(self) -> None:
        self._send(["give up"])

    def renew_lease(self, until: float | None) -> None:
        self._lease_ends = until
        if until is not None:
            self._send(["renew", until])

    def stop(self, key: PartKey, how: Halt) -> None:
        if key in self.parts:
            self.parts[key].halt = how
            self._send(["stop", key] if self.is_outdated else ["stop", key, *how])

    def warn(self, key: PartKey, number: int) -> None:
        if key in self.parts and not self.is_outdated:
            self._send(["warn", key, number])

    def kill(self, key: PartKey, kind: str, note: str) -> None:
        if key in self.parts and not self.is_outdated:
            self._send(["kill", key, kind, note])

    def forget(self, key: PartKey) -> None:
        if self.parts.pop(key, None):
            self._send(["forget", tuple(key)])

    def pass_barrier(self, key: PartKey, number: int, pairs: dict[str, str]) -> None:
        if key in self.parts:
            self._send(["pass", key, number, pairs])

    async def ask(self, kind: str, *details: object, seconds: float) -> Any:
        """The shepherd's answer, or None if it gives none in time."""
        number = next(self._numbers)
        answer = self._questions[number] = self._loop.create_future()
        self._send([kind, number, *details])
        try:
            return await asyncio.wait_for(answer, seconds)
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

    def _send(self, message: Message) -> None:
        if self._writer:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._writer and not self._writer.is_closing():
            self._writer.write(_encode(messages))

    def _resume(self, connection: Connection) -> asyncio.StreamReader:
        """Tells a shepherd, new or old, all that it may have missed."""
        reader, self._writer, self.introduction = connection
        self.is_outdated = self.introduction.revision < REVISION
        if self.is_outdated:
            self._set_trouble(None)
        else:
            self._check()
        self.renew_lease(self._lease_ends)
        for key, part in self.parts.items():
            self._send(["adopt" if part.sent else "launch", key, part.plan])
            part.sent = True
            if part.halt:
                self.stop(key, part.halt)
        if self._adopted:
            self._send(["adopted"])
        return reader

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while True:
            decoder = Decoder()
            with contextlib.suppress(OSError):
                while chunk := await reader.read(1 << 18):
                    for message in decoder.feed(chunk):
                        self._hear(message)
            if self._writer:
                self._writer.close()
            self._writer, self._outbox = None, []
            log.warning("lost the shepherd; reaching it again, or starting another")
            reader = self._resume(await self._reconnect())

    async def _reconnect(self) -> Connection:
        while True:
            try:
                return await reach_shepherd(self.place, lambda pid: self._lack(silence_of(pid)))
            except (SkerryError, OSError) as error:
                self._lack(f"it has no shepherd: {str(error).splitlines()[-1]}")
                await asyncio.sleep(_RETRY_SECONDS)

    def _lack(self, why: str) -> None:
        self._set_trouble(why)
        for key in [key for key, part in self.parts.items() if not part.sent]:
            self._refuse(key)

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._writer or self.is_outdated:
                continue
            if not self._silence:
                self._check()
                continue
            self._silence += 1
            if self._silence == _SILENT_CHECKS + 1:
                self._set_trouble(silence_of(self.introduction.pid))
                await self._take_back_launches()

    def _check(self) -> None:
        self._silence = 1
        self._send(["check", processes.now() + (_SILENT_CHECKS - 1) * _CHECK_SECONDS])

    async def _take_back_launches(self) -> None:
        """The last check has expired, so what is not in the journal by now will never start."""
        writer = self._writer
        reading = asyncio.to_thread(journal.begun_by, self.introduction.pid, self.place.directory)
        with contextlib.suppress(OSError, ValueError):
            begun = await asyncio.wait_for(reading, _RETRY_SECONDS)
            for key, part in list(self.parts.items()) if self._writer is writer else ():
                if part.plan and key not in begun:
                    self.forget(key)
                    self._refuse(key)

    def _refuse(self, key: PartKey) -> None:
        self.parts.pop(key, None)  # No shepherd is to hear of it again.
        now, why = time.time(), self.trouble or "its shepherd did not answer"
        self._loop.call_soon(self._report, PartFailed(key, now, NODE_UNFIT, why))
        self._loop.call_soon(self._report, PartEnded(key, now, None))

    def _set_trouble(self, why: str | None) -> None:
        if why != self.trouble:
            self.trouble = why
            self._on_trouble()

    def _hear(self, message: Message) -> None:
        if message[0] == "health":
            _, why, is_answer = message
            self._silence *= not is_answer
            self._set_trouble(why)
            return
        if message[0] == "answer":
            answer = self._questions.get(message[1])
            if answer and not answer.done():
                answer.set_result(message[2])
            return
        kind, key, *details = message
        key = PartKey(*key)
        part = self.parts.get(key)
        if not part or part.ended:
            return
        part.plan = None
        report: Report
        if kind == "started":
            report = PartStarted(key, *details)
        elif kind == "failed":
            at, failure, note, bad_cpus = details
            report = PartFailed(key, at, failure, note, tuple(bad_cpus))
        elif kind == "barrier":
            report = PartAtBarrier(key, *details)
        elif kind == "noted":
            report = PartNoted(key, *details)
        else:
            part.ended = True
            at, status, notes, usage, *spooled = details  # An older shepherd tells no sizes.
            report = PartEnded(key, at, status, tuple(notes), usage and Usage(*usage), *spooled)
        try:
            self._report(report)
        except Exception:
            log.exception("could not handle %s", report)


def _encode(messages: list[Message]) -> bytes:
    try:
        return orjson.dumps(messages, default=tuple, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:  # a path that is not UTF-8
        return encode(messages)
