"""What the daemon wants done with a user's files: in a fork, which may block, and as that user."""

import contextlib
import os
import signal
import stat
from collections.abc import Callable, Iterable

from .failure import LaunchError
from .forking import Forks, Mailbox, become, fork, is_mailbox
from .linux import now, write_all
from .mounts import append_locked, is_on_nfs
from .output import WRITE, open_kept, truncate
from .protocol import REPLIES, Errand, ErrandDone, Plan

_HOSTFILE_BYTES = 1 << 22
_TAIL_BYTES = 1 << 16
_CAUTIOUSLY = os.O_NONBLOCK | os.O_NOCTTY  # A path may lead to a FIFO or a terminal.


def start(errand: Errand, forks: Forks, reply: Callable[[ErrandDone], None]) -> None:
    """Fork for an errand. It does nothing after `until`, when the daemon goes on without it."""

    def work() -> None:
        if (left := errand.until - now()) > 0:
            signal.setitimer(signal.ITIMER_REAL, left)
            mailbox.post(_perform(errand))

    def on_exit() -> None:
        late = ErrandDone(errand.number, "its file system did not answer in time")
        with contextlib.closing(mailbox):
            reply(next((one for one in mailbox.collect() if isinstance(one, ErrandDone)), late))

    try:
        with contextlib.ExitStack() as undo:
            undo.callback((mailbox := Mailbox(REPLIES)).close)
            forks[fork(work, [mailbox.fd])] = on_exit
            undo.pop_all()
    except OSError as error:
        reply(ErrandDone(errand.number, error.strerror))


def _perform(errand: Errand) -> ErrandDone:
    try:
        become(errand.uid, errand.group)
        if errand.umask is not None:
            os.umask(errand.umask)
        truncate(errand.empty)
        unwritten = [n for n, file in enumerate(errand.append) if not _append_lines(*file)]
        text = "" if errand.read is None else _read(errand.read)
    except (OSError, ValueError, LaunchError) as error:
        return ErrandDone(errand.number, getattr(error, "strerror", None) or str(error))
    return ErrandDone(errand.number, None, text, unwritten)


def _read(hostfile: str) -> str:
    with os.fdopen(os.open(hostfile, os.O_RDONLY | _CAUTIOUSLY), "rb") as file:
        about = os.fstat(file.fileno())
        if not stat.S_ISREG(about.st_mode) or about.st_size > _HOSTFILE_BYTES:
            raise LaunchError("it must be a regular file of at most 4 MiB")
        return file.read(_HOSTFILE_BYTES).decode(errors="replace").removeprefix("\ufeff")


def _append_lines(path: str, lines: Iterable[str]) -> bool:
    """Append to a regular file the lines that are not near its end. Returns False on a fault."""
    printable = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    encoded, tail = (f"{line}\n".encode() for line in printable), b""
    try:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if not stat.S_ISREG((about := os.stat(path)).st_mode):
                return True
            with os.fdopen(os.open(path, os.O_RDONLY | _CAUTIOUSLY), "rb") as file:
                tail = os.pread(file.fileno(), _TAIL_BYTES, max(about.st_size - _TAIL_BYTES, 0))
        text = b"".join(line for line in encoded if line not in tail)
        with os.fdopen(fd := os.open(path, WRITE | _CAUTIOUSLY, 0o666), "ab"):
            if text and not is_mailbox(fd):
                write = append_locked if is_on_nfs(fd) else write_all
                write(fd, text if tail[-1:] in b"\n" else b"\n" + text)
    except OSError:
        return False
    return True


def fork_postscript(plan: Plan, words: str) -> int:
    """Append the daemon's words, such as which jobs were canceled, to a script's stderr.

    Returns the pid of the fork. If that fails, the job's warnings say the same.
    """
    sink = plan["tasks"][0]["stderr"]

    def work() -> None:
        with contextlib.suppress(OSError, LaunchError):
            if sink["kept"]:
                open_kept(sink["path"])  # which makes it, if the script wrote nothing
            else:
                become(plan.get("user"))
                os.chdir(plan["cwd"])
            if os.access(sink["path"], os.F_OK):  # One that the script has removed stays so.
                _append_lines(sink["path"], [f"skerry: {words}"])

    return fork(work)
