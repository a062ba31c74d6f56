"""Runs jobs on this machine, through the shepherd of the state directory."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.contact import Connection, reach_shepherd
from skerry.scheduler.node.interface import (
    Containment,
    Enforcement,
    Launch,
    Live,
    PartEnded,
    PartFailed,
    PartKey,
    PartStarted,
    Process,
    Report,
    Usage,
    unenforced,
)
from skerry.scheduler.node.output import KEPT_LIMIT
from skerry.scheduler.node.plan import Amendment, Settings, plans_for
from skerry.scheduler.node.shepherd.protocol import Decoder, Message, Plan, encode

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_ANSWER_SECONDS = 3.0


@dataclass(slots=True)
class _Part:
    plan: Plan | str | None  # kept for as long as the part may still have to be started
    sent: bool  # whether any shepherd may have heard of it
    stopped: bool = False
    ended: bool = False


class LocalRunner:
    """A Runner. `grace` is the time between asking a job to stop and killing it."""

    def __init__(
        self,
        state_dir: Path,
        runtime_dir: Path,
        *,
        pinned: bool,
        containment: Containment = "off",
        grace: float = 5.0,
        kept_limit: int = KEPT_LIMIT,
        amendments: Sequence[Amendment] = (),
    ) -> None:
        self._settings = Settings(state_dir.resolve(), pinned, grace, kept_limit, amendments)
        self._directories = self._settings.state_dir / "shepherd", runtime_dir.absolute()
        self._parts: dict[PartKey, _Part] = {}  # until they are forgotten
        self._containment = containment
        self._questions: dict[int, asyncio.Future[list[Message]]] = {}
        self._numbers = itertools.count()
        self._adopted = False
        self._outbox: list[Message] = []
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None

    async def open(self, report: Callable[[Report], None]) -> None:
        if self._containment == "required":
            raise SkerryError("containment is required, but nothing can be enforced here")
        self._report = report
        self._loop = asyncio.get_running_loop()
        reader = self._resume(await reach_shepherd(*self._directories))
        self._listener = asyncio.create_task(self._listen(reader))

    def launch(self, launch: Launch) -> None:
        for key, plan in self._plans(launch).items():
            self._parts[key] = _Part(plan, sent=self._writer is not None)
            self._send(["launch", key, plan])

    def adopt(self, parts: Sequence[PartKey], launch: Launch | None, started: float | None) -> None:
        # All parts are sent at once, so once any has started, one with no record is in doubt.
        plans = self._plans(launch) if launch and started is None else {}
        for key in parts:
            self._parts[key] = _Part(plans.get(key), sent=True)
            self._send(["adopt", key, plans.get(key)])

    def adopted(self) -> None:
        self._adopted = True
        self._send(["adopted"])

    def stop(self, part: PartKey) -> None:
        if part in self._parts:
            self._parts[part].stopped = True
            self._send(["stop", part])

    def forget(self, part: PartKey) -> None:
        if self._parts.pop(part, None):
            self._send(["forget", part])

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        if not self._writer or not self._parts:
            return {}
        number = next(self._numbers)
        answer = self._questions[number] = self._loop.create_future()
        self._send(["inspect", number, None if jobs is None else list(jobs)])
        try:
            parts = await asyncio.wait_for(answer, _ANSWER_SECONDS)
        except TimeoutError:
            return {}
        finally:
            del self._questions[number]
        return {
            PartKey(*key): Live(
                tuple(Process(pid, name, tuple(cpus)) for pid, name, cpus in found), Usage(*usage)
            )
            for key, found, usage in parts
        }

    def enforcement(self) -> Enforcement:
        return unenforced("containment is off")

    async def close(self) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        self._flush()
        if writer := self._writer:
            self._writer = None
            writer.close()
            try:
                await asyncio.wait_for(writer.wait_closed(), _RETRY_SECONDS)
            except OSError:
                writer.transport.abort()

    def _plans(self, launch: Launch) -> dict[PartKey, Plan | str]:
        keys = [PartKey(launch.job, launch.attempt, one.rank) for one in launch.allocation.grants]
        try:
            return dict(zip(keys, plans_for(launch, self._settings), strict=True))
        except SkerryError as error:
            return dict.fromkeys(keys, str(error))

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
        reader, self._writer = connection
        for key, part in self._parts.items():
            self._send(["adopt" if part.sent else "launch", key, part.plan])
            part.sent = True
            if part.stopped:
                self._send(["stop", key])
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
                return await reach_shepherd(*self._directories)
            except (SkerryError, OSError) as error:
                log.error("no job can start: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _hear(self, message: Message) -> None:
        if message[0] == "live":
            answer = self._questions.get(message[1])
            if answer and not answer.done():
                answer.set_result(message[2])
            return
        kind, key, at, *details = message
        key = PartKey(*key)
        part = self._parts.get(key)
        if not part or part.ended:
            return
        part.plan = None
        report: Report
        if kind == "started":
            report = PartStarted(key, at)
        elif kind == "failed":
            report = PartFailed(key, at, details[0], details[1], tuple(details[2]))
        else:
            part.ended = True
            status, notes, usage = details
            report = PartEnded(key, at, status, tuple(notes), usage and Usage(*usage))
        try:
            self._report(report)
        except Exception:
            log.exception("could not handle %s", report)


def _encode(messages: list[Message]) -> bytes:
    try:
        return orjson.dumps(messages, default=tuple, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:  # a path that is not UTF-8
        return encode(messages)
