"""What the daemon wants done with a user's files: in a fork, which may block, and as that user."""

import contextlib
import os
import signal
import stat
from collections.abc import Callable
from typing import Any

from . import nfs, users
from .failure import LaunchError
from .forking import Mailbox, fork, is_mailbox
from .journal import write_all
from .processes import now
from .protocol import Message

_HOSTFILE_BYTES = 1 << 22
_TAIL_BYTES = 1 << 16
_CAUTIOUSLY = os.O_NONBLOCK | os.O_NOCTTY  # A path may lead to a FIFO or a terminal.


class Errand:
    """Nothing is done after `until`, when the daemon goes on without it."""

    def __init__(
        self,
        number: int,
        until: float,
        uid: int | None,
        group: str | None,
        verb: str,
        *details: Any,
    ) -> None:
        self._number = number
        self._mailbox = Mailbox()

        def work() -> None:
            if (left := until - now()) > 0:
                signal.setitimer(signal.ITIMER_REAL, left)
                self._mailbox.post(_as_user(uid, group, _VERBS[verb], details))

        try:
            self.pid = fork(work, [self._mailbox.fd])
        except OSError:
            self._mailbox.close()
            raise

    def answer(self) -> Message:
        """For when the process has exited."""
        events = self._mailbox.collect() or [[None, "its file system did not answer in time"]]
        self._mailbox.close()
        return ["answer", self._number, events[0]]


def _as_user(
    uid: int | None, group: str | None, action: Callable[..., object], details: tuple[Any, ...]
) -> Message:
    try:
        users.become(uid, users.group_id(group, uid) if group else None)
        return [action(*details), None]
    except (OSError, ValueError, LaunchError) as error:
        return [None, getattr(error, "strerror", str(error))]


def _read(hostfile: str) -> str:
    with os.fdopen(os.open(hostfile, os.O_RDONLY | _CAUTIOUSLY), "rb") as file:
        about = os.fstat(file.fileno())
        if not stat.S_ISREG(about.st_mode) or about.st_size > _HOSTFILE_BYTES:
            raise LaunchError("it must be a regular file of at most 4 MiB")
        return file.read(_HOSTFILE_BYTES).decode(errors="replace").removeprefix("\ufeff")


def _empty(paths: list[str]) -> None:
    for path in paths:
        # What is missing or is no regular file needs none; other faults show at the launch.
        with contextlib.suppress(OSError):
            os.truncate(path, 0)


def _append(files: list[tuple[str, list[str]]], umask: int | None) -> list[int]:
    """Returns the positions of the files that could not be written."""
    if umask is not None:
        os.umask(umask)
    failed = []
    for position, (path, lines) in enumerate(files):
        try:
            append_lines(path, lines)
        except OSError:
            failed.append(position)
    return failed


def append_lines(path: str, lines: list[str]) -> None:
    """To a regular file, each on a line of its own. One that is sent twice is written once."""
    tail = b""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if not stat.S_ISREG((about := os.stat(path)).st_mode):  # noqa: PTH116
            return
        with os.fdopen(os.open(path, os.O_RDONLY | _CAUTIOUSLY), "rb") as file:
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(about.st_size - _TAIL_BYTES, 0))
    text = b"".join(line for line in map(_encoded, lines) if line not in tail)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _CAUTIOUSLY, 0o666)
    try:
        if text and not is_mailbox(fd):
            write = nfs.append if nfs.is_on_nfs(fd) else write_all
            write(fd, text if tail[-1:] in b"\n" else b"\n" + text)
    finally:
        os.close(fd)


def _encoded(line: str) -> bytes:
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    return f"{printable}\n".encode()


_VERBS: dict[str, Callable[..., object]] = {"read": _read, "empty": _empty, "append": _append}
