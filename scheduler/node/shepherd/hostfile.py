"""Reads a job's hostfile for the daemon: in a fork, which may block, and as the job's user."""

import os
import signal
import stat

from . import users
from .failure import LaunchError
from .forking import Mailbox, fork
from .protocol import READ_SECONDS, Message

_MOST_BYTES = 1 << 22


class Reading:
    def __init__(self, number: int, path: str, uid: int | None) -> None:
        self._number = number
        self._mailbox = Mailbox()
        try:
            self.pid = fork(lambda: self._mailbox.post(_read(path, uid)), [self._mailbox.fd])
        except OSError:
            self._mailbox.close()
            raise

    def answer(self) -> Message:
        """For when the process has exited."""
        events = self._mailbox.collect() or [[None, f"no answer within {READ_SECONDS} s"]]
        self._mailbox.close()
        return ["answer", self._number, events[0]]


def _read(path: str, uid: int | None) -> Message:
    signal.alarm(READ_SECONDS)
    try:
        users.become(uid)
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            about = os.fstat(file.fileno())
            if not stat.S_ISREG(about.st_mode) or about.st_size > _MOST_BYTES:
                return [None, "it must be a regular file of at most 4 MiB"]
            return [file.read(_MOST_BYTES).decode(errors="replace").removeprefix("\ufeff"), None]
    except (OSError, ValueError, LaunchError) as error:
        return [None, getattr(error, "strerror", str(error))]
