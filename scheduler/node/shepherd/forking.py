"""Forks of the shepherd, and how they report to it."""

import gc
import os
import resource
import signal
import stat
import traceback
from collections.abc import Callable, Iterable

from .descriptors import out_of_the_way
from .libc import memory_file, set_name
from .protocol import Decoder, Message, encode


class Mailbox:
    """Events from forks. It is a file in memory, so it never fills up."""

    def __init__(self) -> None:
        self.fd = out_of_the_way(memory_file(b"events"))
        # A starter opens its job's files, which could name this one as /dev/fd/N.
        os.fchmod(self.fd, 0)
        self._offset = 0

    def post(self, event: Message) -> None:
        os.write(self.fd, encode([event]))

    def collect(self) -> list[Message]:
        text = os.pread(self.fd, os.fstat(self.fd).st_size, self._offset)
        self._offset += text.rfind(b"\n") + 1
        return Decoder().feed(text)

    def close(self) -> None:
        os.close(self.fd)


def is_mailbox(fd: int) -> bool:
    """For root, whom a mailbox's mode does not keep out."""
    about = os.fstat(fd)
    return about.st_mode == stat.S_IFREG and not about.st_nlink


def fork(work: Callable[[], None], keep: Iterable[int] = ()) -> int:
    """Runs `work` in a child that holds no descriptor but the standard ones and `keep`."""
    pid = os.fork()
    if pid:
        return pid
    try:
        set_name("skerry-helper")  # Or it would pass for the shepherd, alive or dead.
        gc.disable()  # a collected socket would close a number that has been used again
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        low = 3
        for fd in sorted(keep):
            os.closerange(low, fd)
            low = fd + 1
        os.closerange(low, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        work()
    except BaseException:
        try:
            traceback.print_exc()
        finally:  # On a full disk that fails, and the child must not go on as a shepherd.
            os._exit(1)
    os._exit(0)
