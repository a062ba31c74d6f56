"""The shepherd's start, its loop, and its connection with the daemon.

Its arguments are its own directory and the runtime directory. The process that was started exits
once a shepherd is listening; else it says why on stderr.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import protocol
from .channel import Call, Open
from .console import receive_with
from .failure import SHORTAGES, unexpected
from .home import Home, TakenError, directory_prefix, lineage_prefix
from .linux import IGNORED_SIGNALS, SHEPHERD, libc, now, set_name
from .protocol import REFUSAL, REPLIES, REQUESTS, peer_pid, peer_uid
from .supervisor import Supervisor

_PR_SET_CHILD_SUBREAPER = 36
_FIRST_CALL_SECONDS = 10.0  # how long to wait for the daemon that started it
_PAUSE_AFTER_ERROR = 0.2


class Link:
    """Serves one daemon at a time. It listens under its names, and at a path for other networks."""

    def __init__(self, home: Home, runtime: Path, supervisor: Supervisor) -> None:
        self.daemon: socket.socket | None = None
        self.has_served = False
        self.is_dismissed = False  # by the end of `skerry start`, after which no client comes
        self._calls: socket.socket | None = None  # the daemon's second socket
        self._supervisor = supervisor
        self._poller = select.poll()
        self._unread, self._unsent = bytearray(), bytearray()
        self._is_backed_up = False  # whether it waits for room to send
        self._listeners: dict[int, socket.socket] = {}
        self._handlers: dict[int, Callable[[], object]] = {}
        self._suffix = os.urandom(8).hex()
        self.path = runtime / f"shepherd-{self._suffix}"
        self._home = home
        self._named: dict[str, socket.socket] = {}  # by prefix
        self._listen_only_as(directory_prefix(home.directory))
        with contextlib.suppress(OSError):  # the directory is missing, or its name too long
            self._listen(str(self.path))

    def _listen(self, address: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        listener.bind(address)
        listener.listen()
        self._listeners[listener.fileno()] = listener
        self._poller.register(listener, select.POLLIN)
        self._home.announce([os.fsdecode(one.getsockname()) for one in self._listeners.values()])
        return listener

    def _listen_only_as(self, *prefixes: str) -> None:
        for prefix in self._named.keys() - prefixes:
            with self._named.pop(prefix) as listener:
                self._poller.unregister(listener)
                del self._listeners[listener.fileno()]
        for prefix in set(prefixes) - self._named.keys():
            self._named[prefix] = self._listen(f"\0{prefix}{self._suffix}")

    def wake_on(self, fd: int, handle: Callable[[], object]) -> None:
        self._handlers[fd] = handle
        self._poller.register(fd, select.POLLIN)

    def wait(self) -> None:
        """Wait for work, and handle the daemon's requests and whatever else is ready."""
        for fd, _ in self._poller.poll(self._supervisor.idle_seconds() * 1000):
            if fd in self._listeners:
                self._accept(self._listeners[fd])
                return
            if handle := self._handlers.get(fd):
                handle()

    def flush(self) -> None:
        if self._supervisor.outbox:
            self._unsent += REPLIES.encode(self._supervisor.outbox)
            self._supervisor.outbox.clear()
        if not self.daemon or not self._unsent:
            return
        try:
            del self._unsent[: self.daemon.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # its last messages are still there to be read
        if self._unsent or self._is_backed_up:
            self._is_backed_up = bool(self._unsent)
            self._poller.modify(self.daemon, select.POLLIN | select.POLLOUT * self._is_backed_up)

    def _accept(self, listener: socket.socket) -> None:
        try:
            with self._supervisor.reserve.lent():
                peer, _ = listener.accept()
        except OSError:
            return
        if peer_uid(peer) != os.geteuid():
            peer.close()
            return
        while self.daemon and self._receive(self.daemon):  # the last words of the one before
            pass
        peer.setblocking(False)
        if self.daemon:
            with peer, contextlib.suppress(OSError):
                peer.send(REPLIES.encode([protocol.Busy(peer_pid(self.daemon))]))
            return
        self.daemon, self.has_served = peer, True
        self.wake_on(peer.fileno(), partial(self._receive, peer))
        self._unsent += REPLIES.encode([protocol.Hello(protocol.VERSION, protocol.REVISION)])

    def _receive(self, daemon: socket.socket) -> bool:
        """Handle what the daemon has sent. Returns whether there may be more."""
        try:
            chunk = daemon.recv(1 << 16) if self._calls else self._receive_first(daemon)
            requests = REQUESTS.decode(chunk, self._unread)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            chunk, requests = b"", []
        try:
            for request in requests:
                if isinstance(request, protocol.Open):
                    prefix = directory_prefix(Path(request.directory))
                    self._listen_only_as(prefix, lineage_prefix(request.lineage))
                elif isinstance(request, protocol.Adopted):
                    self.is_dismissed = not self._calls  # Only a daemon or an agent brings that.
                self._supervisor.handle(request)
        except Exception as error:  # The daemon says everything again on its next connection.
            if getattr(error, "errno", None) not in SHORTAGES:
                unexpected(error)
            chunk = b""
        if not chunk:
            for connection in filter(None, (daemon, self._calls)):
                self._ignore(connection)
                connection.close()
            self.daemon = self._calls = None
            self._unread, self._unsent = bytearray(), bytearray()
            self._supervisor.on_disconnection()
        return bool(chunk)

    def _receive_first(self, daemon: socket.socket) -> bytes:
        chunk, fds, _, _ = socket.recv_fds(daemon, 1 << 16, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
            self._calls = socket.socket(fileno=fd)
            self.wake_on(fd, partial(self._take_call, self._calls))
        return chunk

    def _take_call(self, calls: socket.socket) -> None:
        try:
            (key, opening, port), fd = receive_with(calls)
        except BlockingIOError:
            return
        except (EOFError, OSError):
            self._ignore(calls)
            return
        if fd is not None:  # or there was no room for it
            try:
                self._supervisor.take_call(Call(tuple(key), Open(*opening), port), fd)
            finally:
                os.close(fd)

    def _ignore(self, connection: socket.socket) -> None:
        if self._handlers.pop(connection.fileno(), None):
            self._poller.unregister(connection)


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
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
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
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    link.wake_on(signals, partial(os.read, signals, 4096))
    for poller in supervisor.node.pipes, supervisor.node.pmi_sockets:
        link.wake_on(poller.fd, poller.serve)
    gc.freeze()
    _serve(link, supervisor)
    with contextlib.suppress(OSError):
        link.path.unlink()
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
    # These only wake it. A launcher may warn every process of a step with the last two.
    for signum in signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _serve(link: Link, supervisor: Supervisor) -> None:
    give_up = now() + _FIRST_CALL_SECONDS
    supervisor.node.wake_by(give_up)
    steps = link.wait, supervisor.turn, link.flush, supervisor.node.tmpdirs.unpin
    parts, consoles = supervisor.node.parts, supervisor.node.switchboard.controls

    def is_awaited() -> bool:
        return bool(consoles) and not link.is_dismissed if link.has_served else now() < give_up

    while link.daemon or parts or is_awaited():
        for step in steps:
            try:
                step()
            except Exception as error:  # Its death would be that of every job.
                unexpected(error)
                time.sleep(_PAUSE_AFTER_ERROR)
