"""The shepherd's end of its connection with the daemon."""

import contextlib
import os
import select
import socket
from collections.abc import Callable
from pathlib import Path

from .protocol import ADDRESS_FILE, REVISION, VERSION, Decoder, Message, encode, peer_uid
from .supervisor import Supervisor


class Link:
    """Listens twice: a path reaches across network namespaces, and a name outlives any file."""

    def __init__(self, directory: Path, runtime: Path, supervisor: Supervisor) -> None:
        self.daemon: socket.socket | None = None
        self.has_served = False
        self._supervisor = supervisor
        self._poller = select.poll()
        self._decoder = Decoder()
        self._unsent = bytearray()
        self._listeners: dict[int, socket.socket] = {}
        self._handlers: dict[int, Callable[[], object]] = {}
        name = f"shepherd-{os.urandom(8).hex()}"
        self._path = runtime / name
        addresses = [self._listen(f"\0skerry-{name}")]
        with contextlib.suppress(OSError):  # the directory is missing, or its name too long
            addresses.append(self._listen(str(self._path)))
        fresh = directory / f"{ADDRESS_FILE}.new"
        where = {"version": VERSION, "host": socket.gethostname(), "pid": os.getpid()}
        fresh.write_bytes(encode(where | {"sockets": addresses}))
        fresh.replace(directory / ADDRESS_FILE)

    def _listen(self, address: str) -> str:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        listener.bind(address)
        listener.listen()
        self._listeners[listener.fileno()] = listener
        self._poller.register(listener, select.POLLIN)
        return address

    def wake_on(self, fd: int, handle: Callable[[], object]) -> None:
        self._handlers[fd] = handle
        self._poller.register(fd, select.POLLIN)

    def wait(self, seconds: float | None) -> None:
        """Passes the daemon's messages on, after waiting at most so long for something to stir."""
        for fd, _ in self._poller.poll(None if seconds is None else min(seconds, 3600) * 1000):
            if fd in self._listeners:
                self._accept(self._listeners[fd])
                return
            if self.daemon and fd == self.daemon.fileno():
                self._receive(self.daemon)
            else:
                self._handlers[fd]()

    def flush(self) -> None:
        if self._supervisor.outbox:
            self._queue(self._supervisor.outbox)
            self._supervisor.outbox.clear()
        if not self.daemon or not self._unsent:
            return
        try:
            del self._unsent[: self.daemon.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # its last messages are still there to be read
        self._poller.modify(self.daemon, select.POLLIN | (select.POLLOUT if self._unsent else 0))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _queue(self, messages: list[Message]) -> None:
        self._unsent += encode(messages)

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError:
            return
        if peer_uid(peer) != os.geteuid():
            peer.close()
            return
        while self.daemon and self._receive(self.daemon):  # the last words of the one before
            pass
        self._hang_up()
        peer.setblocking(False)
        self.daemon, self.has_served = peer, True
        self._poller.register(peer, select.POLLIN)
        self._queue([["hello", VERSION, REVISION]])

    def _receive(self, daemon: socket.socket) -> bool:
        """Returns whether there may be more."""
        try:
            chunk = daemon.recv(1 << 16)
            messages = self._decoder.feed(chunk)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            chunk, messages = b"", []
        for message in messages:
            self._supervisor.obey(message)
        if not chunk:
            self._hang_up()
        return bool(chunk)

    def _hang_up(self) -> None:
        if self.daemon:
            self._poller.unregister(self.daemon)
            self.daemon.close()
        self.daemon, self._decoder = None, Decoder()
        self._unsent.clear()
        self._supervisor.on_connection_change()
