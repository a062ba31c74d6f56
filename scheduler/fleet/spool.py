"""Sends on what parts have written to their spool files, in turn and at the receiver's pace."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skerry.scheduler.model.events import PartKey
from skerry.scheduler.node.launch.output import ARCHIVE, SPOOL, spool_stem
from skerry.scheduler.node.shepherd.failure import SHORTAGES
from skerry.scheduler.node.shepherd.output import SPOOLED

log = logging.getLogger(__name__)

CHUNK = 128 << 10
_WINDOW = 1 << 20  # the most that a heartbeat or a report has to wait behind
_POLL_SECONDS = 0.05  # the state directory may be on NFS, where nothing announces a write
_POLL_SECONDS_A_PART = 0.002  # so that polling takes under a hundredth of a core
_LINE_SECONDS = 0.5

Stream = Literal[0, 1, 2]  # stdout, stderr and the archive
Send = Callable[[PartKey, Stream, int, bytes], None]  # with the offset of the bytes


@dataclass(slots=True)
class _Spool:
    paths: list[str]
    offsets: list[int]
    unfinished: dict[int, float] = field(default_factory=dict)  # by stream, since when a line is
    when_sent: Callable[[], None] | None = None  # set once nothing more will be written


class SpoolSender:
    """Polls the spools that it follows, and calls `send` for as long as it has credit."""

    def __init__(self, state: Path, send: Send) -> None:
        self._state, self._send = state, send
        self._loop = asyncio.get_running_loop()
        self._spools: dict[PartKey, _Spool] = {}  # the one that has waited longest first
        self._room = _WINDOW
        self._timer: asyncio.Handle | None = None

    def follow(self, part: PartKey, offsets: Sequence[int] = (0, 0, 0)) -> None:
        self._spools[part] = _Spool(self._paths(part), list(offsets))
        self._poll_later()

    def finish(self, part: PartKey, when_sent: Callable[[], None]) -> None:
        self._spools[part].when_sent = when_sent
        self._serve(part)

    def credit(self, size: int) -> None:
        was_full, self._room = self._room <= 0, self._room + size
        if was_full:
            self._poll()

    def discard(self, part: PartKey) -> None:
        self._spools.pop(part, None)
        for path in self._paths(part):
            with contextlib.suppress(OSError):
                Path(path).unlink()

    def discard_all_but(self, parts: Collection[PartKey]) -> None:
        wanted = {path for part in parts for path in self._paths(part)}
        with contextlib.suppress(OSError):  # Short of descriptors, they are left for the next time.
            for path in (self._state / SPOOL).glob("*"):
                if str(path) not in wanted:
                    path.unlink(missing_ok=True)

    def reset(self) -> None:
        """Stop following all parts, as the receiver is gone. The next says how much it has."""
        self._spools.clear()
        self._room = _WINDOW

    def _paths(self, part: PartKey) -> list[str]:
        return [f"{spool_stem(self._state, part)}.{stream}" for stream in SPOOLED]

    def _poll_later(self) -> None:
        if self._spools and not self._timer:
            pause = max(_POLL_SECONDS, _POLL_SECONDS_A_PART * len(self._spools))
            self._timer = self._loop.call_later(pause, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._poll()
        self._poll_later()

    def _poll(self) -> None:
        for part in list(self._spools):
            if self._room <= 0:
                return
            self._spools[part] = self._spools.pop(part)
            self._serve(part)

    def _serve(self, part: PartKey) -> None:
        spool = self._spools[part]
        has_more = True
        with contextlib.suppress(OSError):  # A shortage passes, and the next poll tries again.
            while has_more and self._room > 0:
                has_more = self._send_chunk(part, spool, 0) | self._send_chunk(part, spool, 1)
                if spool.when_sent:  # Until then, a file may be taken out of the archive again.
                    has_more |= self._send_chunk(part, spool, ARCHIVE)
        if spool.when_sent and not has_more:
            del self._spools[part]
            spool.when_sent()

    def _send_chunk(self, part: PartKey, spool: _Spool, stream: Stream) -> bool:
        """Send the stream's next chunk, and return whether another may be ready."""
        offset = spool.offsets[stream]
        try:
            if os.stat(spool.paths[stream]).st_size <= offset:  # noqa: PTH116
                return False
            with open(spool.paths[stream], "rb", buffering=0) as file:  # noqa: PTH123
                chunk = os.pread(file.fileno(), CHUNK, offset)
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            if not isinstance(error, FileNotFoundError):  # It is made at the first write.
                log.warning("cannot read a job's output: %s", error)
            return False
        is_full = len(chunk) == CHUNK
        if stream != ARCHIVE and (is_full or not spool.when_sent):
            # Another node's output may come next, so a line waits a little for its end.
            if lines := chunk.rfind(b"\n") + 1:
                chunk = chunk[:lines]
            elif not is_full:
                now = self._loop.time()
                if now - spool.unfinished.setdefault(stream, now) < _LINE_SECONDS:
                    return False
        spool.unfinished.pop(stream, None)
        spool.offsets[stream] += len(chunk)
        self._room -= len(chunk)
        self._send(part, stream, offset, chunk)
        return is_full
