"""This command's stdin, sent on to a job. Little is loaded until there is something to send."""

import fcntl
import os
import select
import signal
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from skerry.api.client.input import Input, UsedUpError
from skerry.api.client.rest import RestClient
from skerry.api.text import say
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.api.client.channel import Channel

_LOOK_SECONDS = 0.25
_IDLE_SECONDS = 240.0  # between calls, without which the job would take this command for gone
_REFUSED_SECONDS = 10.0  # until it tries again
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 5.0  # between looks for an attempt that has begun
_PARTING_SECONDS = 2.0


class TypedLines(Input):
    """A terminal that is left as it is, and so is shared with the shell, pagers and prompts."""

    def __init__(self) -> None:
        super().__init__(0, _reopened())
        # A program that asks for a password turns the echo off. Emacs never has it on.
        self._usual = termios.ICANON | termios.tcgetattr(0)[3] & termios.ECHO
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # It would stop this command.

    @property
    def is_ours(self) -> bool:
        with suppress(OSError, termios.error):  # It has hung up, or controls no process.
            if self._usual & ~termios.tcgetattr(0)[3] or os.tcgetpgrp(0) != os.getpgrp():
                return False
        return super().is_ours

    def _take(self, most: int) -> bytes:
        try:
            return super()._take(most)
        except OSError:  # This command has just been put in the background.
            raise BlockingIOError from None


def source(*, can_end: bool = True) -> Input | None:
    """Return stdin, or None if it is certain to be empty."""
    if sys.stdin is None:  # It was closed, and its number may be a connection's by now.
        return None
    if os.isatty(0):
        return TypedLines()
    about, poller = os.fstat(0), select.poll()
    if fcntl.fcntl(0, fcntl.F_GETFL) & 3 == os.O_WRONLY:  # as under nohup
        return None
    poller.register(0, select.POLLIN)
    is_empty = os.path.samestat(about, os.stat(os.devnull))  # noqa: PTH116
    is_empty |= stat.S_ISDIR(about.st_mode) or poller.poll(0) == [(0, select.POLLHUP)]
    if stat.S_ISREG(about.st_mode):
        is_empty = not os.pread(0, 1, os.lseek(0, 0, os.SEEK_CUR))
    if is_empty:
        return None
    return Input(0, _reopened() if stat.S_ISFIFO(about.st_mode) else None, can_end=can_end)


def source_or_empty(*, can_end: bool = True) -> Input:
    return source(can_end=can_end) or Input(os.open(os.devnull, os.O_RDONLY), can_end=can_end)


def _reopened() -> int | None:
    """Open a pipe or a terminal again, not to wait. Others share the flags of stdin itself."""
    with suppress(OSError):
        return os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return None


@contextmanager
def forwarding(
    client: RestClient, job: str, stdin: Input, give_up: Callable[[], None]
) -> Iterator[None]:
    """Send stdin to the job meanwhile. Call `give_up` if it can never be whole."""
    is_shut = threading.Event()
    is_shut.set()

    def on_open() -> None:
        stdin.rewind()
        is_shut.clear()

    def send() -> None:
        while not _await(stdin, _IDLE_SECONDS):
            _call(client, job)
        from skerry.api.client.channel import Channel

        try:
            for attempt in _attempts(client, job):
                _persist(Channel(client, job, attempt, on_note=say, on_open=on_open), stdin)
                is_shut.set()
        except (UsedUpError, OSError) as error:
            say(f"the job cannot have its input: {error}")
            is_shut.set()
            give_up()
        except SkerryError:  # The daemon is gone, as the main thread will say.
            pass

    threading.Thread(target=send, daemon=True).start()
    yield
    is_shut.wait(_PARTING_SECONDS)  # It may have yet to consume what it has only peeked at.


def _await(stdin: Input, seconds: float) -> bool:
    """Return whether there is input, or its end, within so long."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if select.select([stdin.fd] * stdin.is_ours, [], [], _LOOK_SECONDS)[0] and stdin.is_ours:
            return True
    return False


def _attempts(client: RestClient, job: str) -> Iterator[int]:
    """Yield the number of each once it has begun. Waiting jobs must not hold a user's channels."""
    last, pause = 0, _FIRST_PAUSE
    while (seen := client.job(job, wait=pause))["state"] != "INACTIVE":
        pause = min(1.3 * pause, _LONGEST_PAUSE)
        if seen["attempt"] > last:
            yield (last := seen["attempt"])


def _call(client: RestClient, job: str) -> None:
    """Show a running job that its client is still there. To stay would hold a user's channel."""
    from skerry.api.client.channel import Channel, running_attempt

    with suppress(SkerryError, OSError):
        call: Channel = Channel(
            client, job, running_attempt(client, job), on_open=lambda: call.close()
        )
        call.carry()


def _persist(channel: "Channel", stdin: Input) -> None:
    """Carry stdin, however often that is refused.

    That is no reason to cancel: most jobs never read, and a node fails one that waits in vain.
    """
    has_warned = False
    while True:
        try:
            channel.carry(stdin)
            return
        except UsedUpError:
            raise
        except SkerryError as error:
            if not has_warned:
                say(f"warning: stdin does not reach the job: {error}")
            has_warned = True
        time.sleep(_REFUSED_SECONDS)
