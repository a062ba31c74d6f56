"""Appends nodes' output to jobs' kept files, and knows after a crash how much of each is there.

Several nodes write to one file, so its size does not tell. Before each append a receipt says
whose bytes go where; whether they got there then shows in the file's size.
"""

import asyncio
import contextlib
import errno
import logging
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from skerry.scheduler.fleet.link import ProtocolError
from skerry.scheduler.fleet.spool import SpoolSender
from skerry.scheduler.model.events import (
    PartEnded,
    PartFailed,
    PartKey,
    PartNoted,
    PartReturned,
    Report,
)
from skerry.scheduler.node.launch.output import (
    ARCHIVE,
    archive_path,
    destination,
    settle_archive,
)
from skerry.scheduler.node.shepherd.limits import Reserve
from skerry.scheduler.node.shepherd.linux import write_all
from skerry.scheduler.node.shepherd.output import (
    SPOOLED,
    WRITE,
    Dropped,
    Limit,
    open_kept,
    unwritten,
)

log = logging.getLogger(__name__)

# job, attempt, rank, stream; the offset in the part's output, that in the file, and the length
_RECEIPT = struct.Struct("<QIII QQI")
_COMPACT_AFTER = 1 << 20  # bytes of growth
_OF_THE_NODE = ("exec", "lost", "oom")  # failures that another node might not have had


@dataclass(slots=True)
class _Part:
    limit: Limit
    node: str | None  # its name, if that is known
    is_here: bool  # so that the daemon itself reads its spool
    dropped: set[Dropped] = field(default_factory=set)  # what has been reported


class OutputCollector:
    """Takes spooled parts' output, and all parts' reports. It adds reports of what was dropped."""

    report: Callable[[Report], None]  # the daemon's

    def __init__(self, state: Path) -> None:
        self.parts: dict[PartKey, _Part] = {}  # that are spooled, until they are forgotten
        self._state, self._receipts = state, Receipts(state)
        self.offsets = self._receipts.offsets
        self._own_spools = SpoolSender(state, self._receive_own)
        self._settling: set[asyncio.Task[None]] = set()

    def expect(self, part: PartKey, limit: Limit, node: str | None, *, is_here: bool) -> None:
        self.parts[part] = _Part(limit, node, is_here)
        if is_here:
            self._own_spools.follow(part, self.offsets(part))

    def receive(self, part: PartKey, stream: int, offset: int, data: bytes) -> None:
        if offset != self.offsets(part)[stream]:
            raise ProtocolError("it sent output out of order")
        if dropped := self._receipts.append(part, stream, data, self.parts[part].limit):
            self._note(part, dropped)

    def on_report(self, report: Report) -> None:
        """Pass the report on: an end after its output, and a failure with its node's name."""
        part = self.parts.get(report.part)
        if part and isinstance(report, PartEnded) and part.is_here:
            self._own_spools.finish(report.part, partial(self._report_end, report))
        elif part and isinstance(report, PartEnded):
            self._report_end(report)
        elif isinstance(report, PartEnded):
            self._pass_end_on(report)
        elif part and isinstance(report, PartFailed) and report.type in _OF_THE_NODE and part.node:
            self.report(replace(report, note=f"on {part.node}, {report.note}"))
        else:
            if part and isinstance(report, PartReturned):
                self.forget(report.part)
            self.report(report)

    def forget(self, part: PartKey) -> None:
        self._receipts.forget(part)
        if self.parts.pop(part).is_here:
            self._own_spools.discard(part)

    def discard_stale(self) -> None:
        """Drop the receipts and the spools of all parts that are not expected."""
        self._receipts.keep_only(self.parts)
        self._own_spools.discard_all_but(self.parts)

    def close(self) -> None:
        for task in self._settling:  # The next daemon is told of those ends again.
            task.cancel()
        self._own_spools.reset()
        self._receipts.close()

    def _receive_own(self, part: PartKey, stream: int, offset: int, data: bytes) -> None:
        self.receive(part, stream, offset, data)
        asyncio.get_running_loop().call_soon(self._own_spools.credit, len(data))

    def _report_end(self, end: PartEnded) -> None:
        part = self.parts[end.part]
        if any(end.spooled) and not any(dropped.is_loss for dropped in part.dropped):
            for dropped in self._receipts.missing(end.part, end.spooled, part.limit):
                self._note(end.part, dropped)
        self._pass_end_on(end)

    def _pass_end_on(self, end: PartEnded) -> None:
        is_retry = end.part.attempt > 1
        if end.spooled[ARCHIVE] or (is_retry and archive_path(self._state, end.part).exists()):
            self._settling.add(task := asyncio.create_task(self._settle_archive(end)))
            task.add_done_callback(self._settling.discard)
        else:
            self.report(end)

    async def _settle_archive(self, end: PartEnded) -> None:
        """Report the end once a power cut would spare its files, as the node then deletes them."""
        try:
            await asyncio.to_thread(settle_archive, self._state, end.part)
        except FileNotFoundError:
            pass  # `_report_end` has said so.
        except OSError as error:
            self.report(PartNoted(end.part, *unwritten(SPOOLED[ARCHIVE], error)))
        self.report(end)

    def _note(self, part: PartKey, dropped: Dropped) -> None:
        if dropped not in self.parts[part].dropped:
            self.parts[part].dropped.add(dropped)
            self.report(PartNoted(part, *dropped))  # At once, or a restart would forget the gap.


class Receipts:
    """Writes the kept files, and the record of how much of each part's output they have."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._path = state / "output-receipts"
        self._received: dict[PartKey, list[int]] = defaultdict(lambda: [0] * len(SPOOLED))
        self._fd = -1
        self._room = 0
        self._reserve = Reserve()
        self._load()

    def offsets(self, part: PartKey) -> list[int]:
        return self._received[part]

    def append(self, part: PartKey, stream: int, data: bytes, limit: Limit) -> Dropped | None:
        """Append the data to the job's file, and return why some was dropped, if any was."""
        name = SPOOLED[stream]
        try:
            try:
                kept = self._write(part, stream, data, limit.size)
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                with self._reserve.lent():
                    kept = self._write(part, stream, data, limit.size)
        except OSError as error:
            self._room = 0  # The receipt may be torn.
            return unwritten(name, error)
        finally:
            self._received[part][stream] += len(data)
        if kept == len(data):
            return None
        return _missing(name) if stream == ARCHIVE else limit.passed(name)

    def missing(self, part: PartKey, spooled: Sequence[int], limit: Limit) -> Iterator[Dropped]:
        """Yield what an ended part's files lack. Either side's may have been deleted."""
        for stream, (written, received) in enumerate(zip(spooled, self.offsets(part), strict=True)):
            there = 0
            with contextlib.suppress(OSError):
                there = written and destination(self._state, part, stream).stat().st_size
            if received < written or there < min(written, limit.size):
                yield _missing(SPOOLED[stream])

    def forget(self, part: PartKey) -> None:
        self._received.pop(part, None)

    def keep_only(self, parts: Collection[PartKey]) -> None:
        """Forget all other parts, before any append whose bytes would pass for a receipt's."""
        for part in self._received.keys() - parts:
            del self._received[part]
        try:
            if self._path.exists():
                self._compact()
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)

    def close(self) -> None:
        self._reserve.close()
        self._close_file()

    def _close_file(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1

    def _write(self, part: PartKey, stream: int, data: bytes, limit: int) -> int:
        """Return how much was within the limit."""
        if self._room <= 0:
            self._compact()
        file = open_kept(str(destination(self._state, part, stream)))
        try:
            offset, position = self._received[part][stream], os.fstat(file).st_size
            if stream == ARCHIVE and position < offset:
                return 0  # After a gap, one file's bytes would pass for another's.
            if stream == ARCHIVE and position > offset:  # Its receipts were lost.
                os.ftruncate(file, position := offset)
            if kept := data[: max(limit - position, 0)]:
                self._room -= _RECEIPT.size
                write_all(self._fd, _RECEIPT.pack(*part, stream, offset, position, len(kept)))
                write_all(file, kept)
            return len(kept)
        finally:
            os.close(file)

    def _load(self) -> None:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            return
        sizes: dict[Path, int] = defaultdict(int)
        whole = data[: len(data) - len(data) % _RECEIPT.size]
        for job, attempt, rank, stream, offset, position, length in _RECEIPT.iter_unpack(whole):
            if stream >= len(SPOOLED):
                continue
            file = destination(self._state, part := PartKey(job, attempt, rank), stream)
            if file not in sizes:
                with contextlib.suppress(OSError):
                    sizes[file] = file.stat().st_size
            if (there := sizes[file] - position) >= 0:
                self._received[part][stream] = offset + min(there, length)

    def _compact(self) -> None:
        summary = b"".join(
            _RECEIPT.pack(*part, stream, offset, 0, 0)
            for part, offsets in self._received.items()
            for stream, offset in enumerate(offsets)
            if offset
        )
        fresh = self._path.with_suffix(".new")
        fd = os.open(fresh, WRITE | os.O_TRUNC, 0o600)
        try:
            write_all(fd, summary)
            fresh.replace(self._path)
        except OSError:
            os.close(fd)
            raise
        self._close_file()
        self._fd, self._room = fd, _COMPACT_AFTER + len(summary)


def _missing(stream: str) -> Dropped:
    return Dropped(f"some {stream} went missing from a state directory")
