"""A part's private temporary directory, and the jobspec's files in it."""

import binascii
import contextlib
import os
import shutil
import stat
from pathlib import Path

from .failure import LaunchError, trying_to


def unpack(directory: str, files: list[tuple[str, int, str, int | None]]) -> None:
    # Links come last, so that nothing is written through one.
    for name, mode, data, _ in sorted(files, key=lambda file: stat.S_ISLNK(file[1])):
        path = Path(directory, name)
        if not path.parent.resolve().is_relative_to(Path(directory).resolve()):
            raise LaunchError(f"the file {name!r} lies outside the job's temporary directory")
        with trying_to(f"unpack the file {name!r}"):
            _create(path, mode, binascii.a2b_base64(data))
    # Deepest first, since a directory's mode may shut us out of it.
    for name, mode, _, mtime in sorted(files, key=lambda file: file[0], reverse=True):
        path = Path(directory, name)
        with trying_to(f"unpack the file {name!r}"):
            if mtime is not None:
                os.utime(path, (mtime, mtime), follow_symlinks=False)
            if not stat.S_ISLNK(mode):
                path.chmod(mode & 0o777)


def _create(path: Path, mode: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(mode):
        path.mkdir(exist_ok=True)
    elif stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(data))
    else:
        path.write_bytes(data)


def remove_if_empty(directory: str) -> bool:
    try:
        os.rmdir(directory)  # noqa: PTH106
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def remove(directory: str) -> None:
    """Removes even what the job made read-only. This may take long."""
    _open_up(Path(directory))
    for parent, children, _ in os.walk(directory):
        for child in children:
            _open_up(Path(parent, child))
    shutil.rmtree(directory, ignore_errors=True)


def _open_up(directory: Path) -> None:
    with contextlib.suppress(OSError):
        if not directory.is_symlink():
            directory.chmod(0o700)
