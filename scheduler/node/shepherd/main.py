"""The shepherd's start and its loop. Arguments: its own directory, and the runtime directory.

The process that was started exits once a shepherd is listening; else it says why on stderr.
"""

import ctypes
import errno
import fcntl
import gc
import os
import signal
import sys
from pathlib import Path

from .libc import IGNORED_SIGNALS, libc
from .link import Link
from .processes import now
from .protocol import REFUSAL
from .supervisor import Supervisor

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_FIRST_CALL_SECONDS = 10.0  # how long to wait for the daemon that started it


def main() -> None:
    directory, runtime = map(Path, sys.argv[1:])
    if os.fork():
        return  # the daemon waits for stderr to close
    os.umask(0o077)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _lock(directory / "lock")
        _become_shepherd()
        supervisor = Supervisor(directory)
        link = Link(directory, runtime, supervisor)
        log = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except OSError as error:
        sys.exit(f"{REFUSAL}{error}")
    os.dup2(log, 2)
    os.close(log)
    os.umask(0o022)
    signals = _child_signals()
    link.wake_on(signals, lambda: os.read(signals, 4096))
    link.wake_on(supervisor.carrier.poller.fileno(), supervisor.carrier.carry)
    link.wake_on(supervisor.switchboard.poller.fileno(), supervisor.switchboard.serve)
    gc.freeze()
    _serve(link, supervisor)
    link.close()
    supervisor.close()


def _lock(path: Path) -> None:
    # A POSIX lock works on NFS, and is not passed on to a forked starter that may outlive us.
    fd = os.open(path, os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            sys.exit()
        raise


def _become_shepherd() -> None:
    os.setsid()
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    libc.prctl(_PR_SET_NAME, b"skerry-shepherd")
    # Tasks would inherit whatever the daemon ignored or blocked, as under nohup.
    fixed = {signal.SIGKILL, signal.SIGSTOP, *IGNORED_SIGNALS}
    for signum in signal.valid_signals() - fixed:
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _child_signals() -> int:
    """A descriptor that becomes readable when a child exits."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reading


def _serve(link: Link, supervisor: Supervisor) -> None:
    give_up = now() + _FIRST_CALL_SECONDS
    supervisor.wake_by(give_up)
    while link.daemon or supervisor.parts or (not link.has_served and now() < give_up):
        link.wait(supervisor.patience())
        supervisor.turn()
        link.flush()
