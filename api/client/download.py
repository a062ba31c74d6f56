"""Writing a job's kept files into a directory, and nowhere else.

The names come from a daemon, and the directory may hold links that anyone has put there. So each
step is taken from the descriptor of the last, and follows no link.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.api.client.rest import FILE_PIECE, RestClient
from skerry.jobspec.errors import SkerryError, quote

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import KeptFileView

_NAMED = 3  # files in an error


def download(
    client: RestClient, job_id: str, directory: Path, warn: Callable[[str], None]
) -> Iterator[Path]:
    """Write the job's files, and yield their paths. Raises SkerryError at the end if any failed.

    `warn` is told the job's warnings, which say what it could not keep.
    """
    kept, job = client.files(job_id), client.job(job_id)
    for warning in job["warnings"]:
        warn(warning)
    if kept["files"] and kept["attempt"] != job["attempt"]:
        warn(f"its files are those of attempt {kept['attempt']}: no later one could keep any")
    faults, contents, start = [], _Contents(client, job_id, kept["size"]), 0
    for file in kept["files"]:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            _write(directory, file, contents.of(file, start))
        except OSError as error:
            faults.append(f"{quote(file['path'])} ({error.strerror})")
        else:
            yield directory / file["path"]
        start += file["size"]
    if faults:
        more = f" and {len(faults) - _NAMED:,} more" if faults[_NAMED:] else ""
        raise SkerryError(f"cannot write {', '.join(faults[:_NAMED])}{more} in {directory}")


class _Contents:
    """Reads a job's files as if they were joined, so that small ones share a request."""

    def __init__(self, client: RestClient, job_id: str, size: int) -> None:
        self._client, self._job_id, self._size = client, job_id, size
        self._held, self._held_from = b"", 0

    def of(self, file: KeptFileView, start: int) -> Iterator[bytes]:
        position, end = start, start + file["size"]
        while position < end:
            if position >= self._held_from + len(self._held):
                self._held_from, path = position, file["path"]
                self._held = self._client.file(self._job_id, path, position - start, onward=True)
                if not 0 < len(self._held) == min(FILE_PIECE, self._size - position):
                    raise SkerryError(f"the daemon sent {quote(path)} in another size than listed")
            yield (piece := self._held[position - self._held_from : end - self._held_from])
            position += len(piece)


def _write(directory: Path, file: KeptFileView, pieces: Iterable[bytes]) -> None:
    """Put the file in place once it is whole. A link of its name is replaced, not followed."""
    *parents, name = names = file["path"].encode(errors="replace").split(b"/")
    if not {b"", b".", b".."}.isdisjoint(names) or "\0" in file["path"]:
        raise OSError(errno.EINVAL, "it is no plain relative path")
    with ExitStack() as stack:
        stack.callback(os.close, parent := os.open(directory, os.O_PATH | os.O_DIRECTORY))
        for each in parents:
            stack.callback(os.close, parent := _enter(parent, each))
        draft, mode = f".skerry-fetch-{os.urandom(6).hex()}", file["mode"] & 0o777 | 0o400
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
        try:
            with os.fdopen(fd, "wb") as stream:
                stream.writelines(pieces)
            with suppress(OSError, OverflowError):  # Some file systems keep no such time.
                os.utime(draft, (file["mtime"],) * 2, dir_fd=parent, follow_symlinks=False)
            os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=parent)
            raise


def _enter(parent: int, name: bytes) -> int:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    try:
        return os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except NotADirectoryError:
        raise OSError(errno.ENOTDIR, "a link or a file is in the place of its directory") from None
