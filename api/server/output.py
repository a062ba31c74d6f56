"""Serving a job's output from its file, a chunk at a time, at the pace of the reader."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi.responses import StreamingResponse

from skerry.scheduler.daemon.daemon import Daemon

_CHUNK_BYTES = 256 << 10

# Tasks write straight to the file, which may be on NFS, where nothing announces a write.
_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25


def stream_output(
    daemon: Daemon, job: int, path: Path, offset: int, *, follow: bool
) -> StreamingResponse:
    return StreamingResponse(
        _follow(daemon, job, path, offset) if follow else _written_so_far(path, offset),
        media_type="application/octet-stream",
        headers={"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"},
    )


async def _written_so_far(path: Path, offset: int) -> AsyncIterator[bytes]:
    """Stops at the present end, so that a job that writes fast cannot hold the reader for ever."""
    end = _size(path)
    while offset < end:
        chunk = await asyncio.to_thread(_read, path, offset, min(_CHUNK_BYTES, end - offset))
        if not chunk:
            return
        offset += len(chunk)
        yield chunk


async def _follow(daemon: Daemon, job: int, path: Path, offset: int) -> AsyncIterator[bytes]:
    pause = _FIRST_POLL_SECONDS
    while True:
        was_complete = job not in daemon.core.active
        async for chunk in _written_so_far(path, offset):
            offset += len(chunk)
            pause = _FIRST_POLL_SECONDS
            yield chunk
        if was_complete:
            return
        await daemon.wait(job, pause)
        pause = min(pause * 2, _LAST_POLL_SECONDS)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # The job has not started.
        return 0


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)
