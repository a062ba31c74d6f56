"""Serving the output that the daemon keeps, a chunk at a time, at the reader's pace."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.node.launch.output import StreamName, kept_path
from skerry.scheduler.service.errors import ConflictError
from skerry.scheduler.service.job_view import JobViewer
from skerry.scheduler.service.permissions import Caller, Lookup

_CHUNK_BYTES = 256 << 10
_TAIL_BYTES = 64 << 10
# Tasks write straight to the file, which may be on NFS, where nothing announces a write.
_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25


class OutputService:
    """Reads a job's output for its owner or an admin."""

    def __init__(
        self, daemon: Daemon, table: JobTable, lookup: Lookup, viewer: JobViewer, state: Path
    ) -> None:
        self._daemon, self._table, self._state = daemon, table, state
        self._lookup, self._viewer = lookup, viewer

    def read(
        self, caller: Caller, id: str, stream: StreamName, offset: int, *, follow: bool
    ) -> AsyncIterator[bytes]:
        """Return the output from `offset` on; with `follow`, until the job is inactive."""
        job = self._lookup.owned_job(caller, id)
        if job.is_redirected and (path := self._viewer.output_path(job, stream)):
            raise ConflictError(f"the {stream} of this job is not kept here: it goes to {path}")
        return self._chunks(job.id, kept_path(self._state, job.id, stream), offset, follow)

    async def tail(
        self, caller: Caller, id: str, stream: StreamName, after: int
    ) -> tuple[int, bytes]:
        """Return an offset and the output from there. It skips ahead, so no job floods a page."""
        path = kept_path(self._state, self._lookup.owned_job(caller, id).id, stream)
        offset = max(after, (end := _size(path)) - _TAIL_BYTES)
        return offset, await asyncio.to_thread(_read, path, offset, _TAIL_BYTES) if end else b""

    async def _chunks(
        self, job: int, path: Path, offset: int, follow: bool
    ) -> AsyncIterator[bytes]:
        pause = _FIRST_POLL_SECONDS
        while True:
            is_last = not follow or job not in self._table.active
            end = _size(path)  # A reader that went beyond it could be held for ever by a writer.
            while offset < end:
                size = min(_CHUNK_BYTES, end - offset)
                if not (chunk := await asyncio.to_thread(_read, path, offset, size)):
                    break
                offset, pause = offset + len(chunk), _FIRST_POLL_SECONDS
                yield chunk
            if is_last:
                return
            await self._daemon.wait(job, pause)
            pause = min(pause * 2, _LAST_POLL_SECONDS)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # The job has not started.
        return 0


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)
