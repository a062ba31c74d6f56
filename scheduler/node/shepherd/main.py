"""The shepherd's start and its loop. Arguments: its own directory, and the runtime directory.

The process that was started exits once a shepherd is listening; else it says why on stderr.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .failure import unexpected
from .home import Home, TakenError
from .libc import IGNORED_SIGNALS, libc, set_name
from .link import Link
from .processes import SHEPHERD, now
from .protocol import REFUSAL
from .supervisor import Supervisor

_PR_SET_CHILD_SUBREAPER = 36
_FIRST_CALL_SECONDS = 10.0  # how long to wait for the daemon that started it
_PAUSE_AFTER_ERROR = 0.2


def main() -> None:
    directory, runtime = map(Path, sys.argv[1:])
    os.umask(0o077)
    try:
        if os.fork():
            return  # the daemon waits for stderr to close
        directory.parent.mkdir(parents=True, exist_ok=True)
        home = Home(directory)
        _become_shepherd()
        supervisor = Supervisor(home)
        link = Link(home, runtime, supervisor)
        signals = _child_signals()
    except TakenError:
        return
    except OSError as error:
        sys.exit(f"{REFUSAL}{error}")
    with contextlib.suppress(OSError):  # It will be found by its name, and say what is wrong.
        home.keep()
    try:
        home.open_log()
    except OSError:
        os.dup2(1, 2)
    os.umask(0o022)
    link.wake_on(signals, lambda: os.read(signals, 4096))
    link.wake_on(supervisor.carrier.poller.fileno(), supervisor.carrier.carry)
    link.wake_on(supervisor.switchboard.poller.fileno(), supervisor.switchboard.serve)
    gc.freeze()
    _serve(link, supervisor)
    link.close()
    supervisor.close()


def _become_shepherd() -> None:
    os.setsid()
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    set_name(SHEPHERD)
    # Tasks would inherit whatever the daemon ignored or blocked, as under nohup.
    fixed = {signal.SIGKILL, signal.SIGSTOP, *IGNORED_SIGNALS}
    for signum in signal.valid_signals() - fixed:
        signal.signal(signum, signal.SIG_DFL)
    for signum in signal.SIGUSR1, signal.SIGUSR2:  # A launcher may warn every process of a step.
        signal.signal(signum, lambda *_: None)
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
    steps: list[Callable[[], None]] = [
        lambda: link.wait(supervisor.patience()),
        supervisor.turn,
        link.flush,
    ]
    while link.daemon or supervisor.parts or (not link.has_served and now() < give_up):
        for step in steps:
            try:
                step()
            except Exception as error:  # Its death would be that of every job.
                unexpected(error)
                time.sleep(_PAUSE_AFTER_ERROR)
