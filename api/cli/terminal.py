"""The user's terminal, joined to one in a job. However this command ends, it is restored."""

import io
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from skerry.api.cli import stdin
from skerry.api.cli.attach import STDERR, STDOUT, attach, write_all
from skerry.api.client.channel import Channel, attempts
from skerry.api.client.input import Input
from skerry.api.client.rest import RestClient
from skerry.api.submit.submitter import system_of
from skerry.api.text import say
from skerry.jobspec import duration
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd.channel import DETACH_SECONDS, End, Resize
from skerry.scheduler.node.shepherd.screen import Modes

_DETACH_KEY = b"\x1c"  # Ctrl-\, as in Flux
_RESTORED = b"restored"


class DetachedError(SkerryError):
    """The user has left the terminal."""


class _Keyboard(Input):
    def _take(self, most: int) -> bytes:
        try:
            keys = super()._take(most)
        except BlockingIOError:
            raise
        except OSError:  # It has hung up.
            keys = b""
        if not keys or _DETACH_KEY in keys:
            raise DetachedError
        return keys


def size() -> tuple[int, int]:
    """Return the rows and columns of the user's terminal, or zeros."""
    for fd in 0, STDOUT, STDERR:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows, columns
    return 0, 0


class Terminal:
    """A context manager for the main thread, to enter before any other thread starts.

    Without `can_end`, the end of a stdin that is no terminal is not typed as Ctrl-D.
    """

    def __init__(self, *, can_end: bool) -> None:
        self._saved = termios.tcgetattr(0) if os.isatty(0) else None
        self._keys = _Keyboard(0) if self._saved else stdin.source_or_empty(can_end=can_end)
        self._channel: Channel | None = None
        self._modes, self._leaving = Modes(), b""
        self._lock, self._is_raw, self._is_closed = threading.RLock(), False, False
        self._tell_guardian: Callable[[bytes], object] = lambda _: None

    def __enter__(self) -> Self:
        if self._saved:
            self._tell_guardian = _fork_guardian(self._saved)
        signal.signal(signal.SIGWINCH, lambda *_: self._resize())
        signal.signal(signal.SIGCONT, lambda *_: self._is_raw and self._make_raw())
        for number in signal.SIGHUP, signal.SIGTERM:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._restore()

    def attach(self, client: RestClient, job: str, first: int, offset: int | None) -> int:
        """Be the terminal of the job's attempts from `first` on, and return its exit code."""
        timeout = system_of(client.jobspec(job)).get("detach-timeout")

        def join_each() -> None:
            for attempt in attempts(client, job, first):
                self.join(client, job, attempt, offset=offset if attempt == first else 0)

        try:
            return attach(client, job, True, join_each)
        except DetachedError:
            within = duration.describe(DETACH_SECONDS if timeout is None else timeout)
            say(f"detached; the job ends unless `skerry attach {job}` comes within {within}")
            return 0

    def join(self, client: RestClient, job: str, attempt: int, **opening: Any) -> End:
        """Be the terminal of one channel. `opening` is as for `Channel`."""
        make = partial(Channel, client, job, attempt, on_note=say, on_open=self._on_open)
        self._channel = make(size=size(), **opening)
        try:
            return self._channel.carry(self._keys, self._show)
        finally:
            self._restore()

    def _on_open(self) -> None:
        self._keys.rewind()
        self._make_raw()

    def _resize(self) -> None:
        if self._channel:
            self._channel.post(Resize(*size()))

    def _show(self, _: int, output: bytes) -> None:
        self._modes.follow(output)
        if (leaving := self._modes.leaving()) != self._leaving and os.isatty(STDOUT):
            self._leaving = leaving
            self._tell_guardian(leaving)
        if not self._is_closed:
            write_all(STDOUT, output)

    def _make_raw(self) -> None:
        with self._lock, suppress(termios.error):
            if self._saved and not self._is_closed:
                self._is_raw = True
                self._tell_guardian(self._leaving)
                tty.setraw(0, termios.TCSADRAIN)  # What has been typed ahead is kept.
                _end_lines_with("\r\n")

    def _restore(self) -> None:
        with self._lock, suppress(OSError, termios.error):  # It has hung up.
            leaving, self._leaving, self._modes = self._leaving, b"", Modes()
            if self._saved and self._is_raw:
                self._is_raw = False
                termios.tcsetattr(0, termios.TCSADRAIN, self._saved)
                _end_lines_with("\n")
            write_all(STDOUT, leaving)
            self._tell_guardian(_RESTORED)


def _end_lines_with(newline: str) -> None:
    if isinstance(sys.stderr, io.TextIOWrapper) and sys.stderr.isatty():
        sys.stderr.reconfigure(newline=newline)


def _fork_guardian(saved: list[Any]) -> Callable[[bytes], object]:
    """Fork what restores the terminal after a SIGKILL. Return how to tell it what to write then."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(reading)
        return partial(_tell, writing)
    try:
        os.close(writing)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGTTOU:
            signal.signal(number, signal.SIG_IGN)
        last = _RESTORED
        for line in os.fdopen(reading, "rb"):
            last = line.removesuffix(b"\n")
        if last != _RESTORED:
            write_all(STDOUT, last)
            # A shell that edits lines has set the terminal itself by now, with signals on.
            if not termios.tcgetattr(0)[3] & termios.ISIG:
                termios.tcsetattr(0, termios.TCSANOW, saved)
    finally:
        os._exit(0)


def _tell(guardian: int, output: bytes) -> None:
    with suppress(OSError):
        os.write(guardian, output + b"\n")
