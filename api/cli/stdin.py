"""This command's stdin, sent on to a job. Little is loaded until there is something to send."""

import fcntl
import os
import select
import signal
import stat
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from skerry.api.client.input import Input
from skerry.api.client.rest import RestClient
from skerry.api.text import say
from skerry.jobspec.errors import SkerryError

_LOOK_SECONDS = 0.25
_IDLE_SECONDS = 300.0  # Then it opens its channel anyway, or the job would take it for gone.
_PARTING_SECONDS = 2.0


class TypedLines(Input):
    """A terminal that is left as it is, and so is shared with the shell and with pagers."""

    def __init__(self) -> None:
        super().__init__(0)
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # It would stop this command.

    @property
    def is_ours(self) -> bool:
        with suppress(OSError, termios.error):  # It has hung up, or controls no process.
            if not termios.tcgetattr(0)[3] & termios.ICANON or os.tcgetpgrp(0) != os.getpgrp():
                return False
        return super().is_ours

    def rewind(self) -> bool:
        super().rewind()
        return True

    def _take(self) -> bytes:
        try:
            return super()._take()
        except OSError:  # This command has just been put in the background.
            raise BlockingIOError from None


def source() -> Input | None:
    """Return stdin, or None if it is certain to be empty."""
    with suppress(OSError):  # It is closed.
        if os.isatty(0):
            return TypedLines()
        about, is_open_to_read = os.fstat(0), fcntl.fcntl(0, fcntl.F_GETFL) & 3 != os.O_WRONLY
        poller = select.poll()
        poller.register(0, select.POLLIN)
        is_empty = os.path.samestat(about, os.stat(os.devnull))  # noqa: PTH116
        is_empty |= stat.S_ISDIR(about.st_mode) or poller.poll(0) == [(0, select.POLLHUP)]
        if stat.S_ISREG(about.st_mode):
            is_empty = not os.pread(0, 1, os.lseek(0, 0, os.SEEK_CUR))
        if is_open_to_read and not is_empty:
            return Input(0)
    return None


@contextmanager
def forwarding(
    client: RestClient, job: str, stdin: Input, give_up: Callable[[str], None]
) -> Iterator[None]:
    """Send stdin to the job meanwhile. `give_up` is told why the job cannot get what there is."""
    has_opened = threading.Event()

    def on_open() -> None:
        if has_opened.is_set() and not stdin.rewind():
            raise SkerryError("its last attempt has used it up; give a file, with < or --input")
        has_opened.set()

    def send() -> None:
        from skerry.api.client.channel import Channel, attempts

        for attempt in attempts(client, job):
            Channel(client, job, attempt, on_note=say, on_open=on_open).carry(
                stdin, lambda *_: None
            )
            is_between_attempts.set()

    def run() -> None:
        while True:
            has_input = _await(stdin, _IDLE_SECONDS)
            try:
                return send()
            except (SkerryError, OSError) as error:
                if has_input or has_opened.is_set():
                    return give_up(f"the job cannot have this command's stdin: {error}")

    is_between_attempts = threading.Event()
    threading.Thread(target=run, daemon=True).start()
    yield
    if has_opened.is_set():  # It has yet to consume what it had only peeked at.
        is_between_attempts.wait(_PARTING_SECONDS)


def _await(stdin: Input, seconds: float) -> bool:
    """Return whether there is input, or its end, within so long."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if select.select([stdin.fd] * stdin.is_ours, [], [], _LOOK_SECONDS)[0] and stdin.is_ours:
            return True
    return False
