"""Listing and reading the files that an ended job has kept, from its nodes' archives."""

import asyncio
import os
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from skerry.jobspec.errors import quote
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.job import JobState
from skerry.scheduler.model.views.jobs import KeptFilesView, KeptFileView
from skerry.scheduler.node.launch.output import KEPT_FILES, archive_path, archived_parts
from skerry.scheduler.node.shepherd.archive import Entry
from skerry.scheduler.service import errors
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.queries import FileRange
from skerry.scheduler.store.jobspecs import JobspecCache

_CHUNK_BYTES = 1 << 20
_LONGEST_LINE = 32 << 10  # A byte of a path takes up to six in JSON.
_INDEXES = 4  # that are held, since a fetch takes many requests
_ENTRY = msgspec.json.Decoder(Entry)


class _File(msgspec.Struct, frozen=True, gc=False):
    path: str
    size: int
    mode: int
    mtime: int
    fingerprint: int
    node: str
    archive: Path
    offset: int  # of its bytes


class _Index(NamedTuple):
    attempt: int | None
    paths: list[str]  # under which the files are served, sorted
    files: list[_File]
    starts: list[int]  # of each, and of the end, if they were all joined


class KeptFileService:
    """Serves a job's kept files to its owner and to admins."""

    def __init__(self, state: Path, jobspecs: JobspecCache, lookup: Lookup) -> None:
        self._state, self._jobspecs, self._lookup = state, jobspecs, lookup
        self._index_of = lru_cache(_INDEXES)(self._read_index)  # An ended job's never changes.

    async def listing(self, caller: Caller, id: str, limit: int | None) -> KeptFilesView:
        attempt, paths, files, starts = await self._index(caller, id)
        listed = TimeSlice().paced(islice(zip(paths, files, strict=True), limit))
        views = [_view(path, file) async for path, file in listed]
        return {"files": views, "total": len(files), "size": starts[-1], "attempt": attempt}

    async def read(
        self, caller: Caller, id: str, path: str, wanted: FileRange
    ) -> tuple[int, AsyncIterator[bytes]]:
        """Return how many bytes there are in that range of the file, and those bytes."""
        index = await self._index(caller, id)
        if index.paths[(at := bisect_left(index.paths, path)) : at + 1] != [path]:
            raise errors.NotFoundError(f"the job has kept no file {quote(path)}")
        end = index.starts[-1 if wanted.onward else at + 1]
        start = min(index.starts[at] + wanted.offset, end)
        end = end if wanted.length is None else min(start + wanted.length, end)
        # Once the reply has begun, a fault can only break it off.
        first = await asyncio.to_thread(_read, index, start, end)

        async def chunks(chunk: bytes, position: int) -> AsyncIterator[bytes]:
            yield chunk
            while (position := position + len(chunk)) < end:
                yield (chunk := await asyncio.to_thread(_read, index, position, end))

        return end - start, chunks(first, start)

    async def _index(self, caller: Caller, id: str) -> _Index:
        job = self._lookup.owned_job(caller, id)
        if job.state != JobState.INACTIVE:
            message = f"job {job.public['id']} has not ended, and its files are kept only then"
            raise errors.ConflictError(message)
        jobspec = self._jobspecs.get(job.jobspec_id)
        if not jobspec.keep:
            return _Index(None, [], [], [0])
        return await asyncio.to_thread(
            self._index_of, job.id, job.public["attempt"], jobspec.scratch
        )

    def _read_index(self, job: int, attempts: int, is_scratch: bool) -> _Index:
        """Merge the archives of the last attempt that left any.

        Where nodes have different files of one path, the first node's has that path. But outside
        a scratch directory they may have seen one file as it grew, so there the newest has it.
        """
        # After a backup has been restored, there may be some of attempts that are not on record.
        parts = [part for part in archived_parts(self._state, job) if part.attempt <= attempts]
        attempt, files = parts[-1].attempt if parts else None, dict[str, _File]()
        others: dict[tuple[object, ...], _File] = {}

        def identity(file: _File) -> tuple[object, ...]:
            # No two nodes share a scratch directory, however alike their files are.
            return file.path, file.fingerprint, file.size, file.mtime, is_scratch and file.archive

        for part in (each for each in parts if each.attempt == attempt):
            for file in _files_in(archive_path(self._state, part)):
                held = files.setdefault(file.path, file)
                if held is not file and identity(held) != identity(file):
                    if not is_scratch and file.mtime > held.mtime:
                        files[file.path], file = file, held
                    others.setdefault(identity(file), file)
        for file in others.values():
            path = f"{file.path}@{file.node}"
            while files.setdefault(path, file) is not file:
                path += "@"
        paths = sorted(files)
        ordered = [files[path] for path in paths]
        return _Index(attempt, paths, ordered, [0, *accumulate(file.size for file in ordered)])


def _files_in(archive: Path) -> Iterator[_File]:
    """Yield the files that are there whole. If any is not, the job has a warning of that."""
    try:
        with archive.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            node = msgspec.json.decode(stream.readline(_LONGEST_LINE), type=str)
            for _ in range(KEPT_FILES):
                entry, offset = _ENTRY.decode(stream.readline(_LONGEST_LINE)), stream.tell()
                if not 0 <= entry.size <= size - offset:
                    return
                yield _File(*entry, node, archive, offset)
                stream.seek(offset + entry.size)
    except (msgspec.DecodeError, UnicodeDecodeError, FileNotFoundError):  # at its end, too
        return


def _view(path: str, file: _File) -> KeptFileView:
    mtime = file.mtime / 1e9
    return {"path": path, "size": file.size, "mode": file.mode, "mtime": mtime, "node": file.node}


def _read(index: _Index, start: int, end: int) -> bytes:
    """Return the next chunk of that range of the joined files."""
    chunk, end = bytearray(), min(end, start + _CHUNK_BYTES)
    while (position := start + len(chunk)) < end:
        at = bisect_right(index.starts, position) - 1
        file, size, piece = index.files[at], min(index.starts[at + 1], end) - position, b""
        with suppress(FileNotFoundError), file.archive.open("rb", buffering=0) as archive:
            piece = os.pread(archive.fileno(), size, file.offset + position - index.starts[at])
        if len(piece) < size:
            message = f"{quote(file.path)} has been deleted from the state directory"
            raise errors.NotFoundError(message)
        chunk += piece
    return bytes(chunk)
