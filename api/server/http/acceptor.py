"""Accepting connections: who is at the other end, TLS, and how many there may be.

The event loop's own server would count a connection only after its TLS handshake, and cannot
put TLS on one socket and leave it off another.
"""

import asyncio
import os
import resource
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from skerry.api.server.http.connection import Connection, raw_response
from skerry.api.server.problems import document
from skerry.scheduler.service import limits

TICK_SECONDS = 1.0

_BACKLOG = 2048
_ACCEPTS_A_TURN = 16
_OTHER_FILES = 256  # the store, output that is being read, the shepherd


class Acceptor:
    """The accept loop of all the server's sockets, and the connections that it has let in."""

    def __init__(self, connect: Callable[..., Connection]) -> None:
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._owner = os.geteuid()
        self._most = _room_for_connections()
        self._listeners: dict[socket.socket, ssl.SSLContext | None] = {}
        # Oldest first. One that has a task is still being set up.
        self._connections: dict[Connection, asyncio.Task[object] | None] = {}
        self._backlogged: dict[Connection, None] = {}  # longest first
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def open(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listeners[listener] = tls
        self._loop.add_reader(listener, self._accept, listener)

    def close(self) -> None:
        """Close the listeners. Open connections carry on."""
        self._timer.cancel()
        for listener in self._listeners:
            self._loop.remove_reader(listener)
            listener.close()
        self._listeners.clear()

    def adopt_socket(self, peer: socket.socket) -> None:
        """Serve a connection that an agent relays. Its uid is ours, not the caller's."""
        if self._listeners:
            self._admit(peer, None, None)
        else:
            peer.close()

    def cut_all(self) -> None:
        for connection in list(self._connections):
            self._cut(connection)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                peer, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of files or memory, and trying again at once would spin
                self._loop.remove_reader(listener)
                self._loop.call_later(TICK_SECONDS, self._reopen, listener)
                return
            uid = _uid_of(peer) if peer.family == socket.AF_UNIX else None
            self._admit(peer, self._listeners[listener], uid)

    def _reopen(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self.open(listener, self._listeners[listener])

    def _admit(self, peer: socket.socket, tls: ssl.SSLContext | None, uid: int | None) -> None:
        peer.setblocking(False)
        most = self._most + (limits.OWNERS_CONNECTIONS if uid == self._owner else 0)
        if len(self._connections) >= most and not self._make_room():
            self._refuse(peer, is_plain=tls is None)
            return
        connection = self._connect(
            app_state={"peer_uid": uid}, on_backlog=self._note_backlog, on_end=self._forget
        )
        seconds = limits.HEAD_SECONDS * TICK_SECONDS if tls else None
        connecting = self._loop.connect_accepted_socket(
            lambda: connection, peer, ssl=tls, ssl_handshake_timeout=seconds
        )
        setting_up = self._connections[connection] = self._loop.create_task(connecting)
        setting_up.add_done_callback(partial(self._on_set_up, connection))

    def _on_set_up(self, connection: Connection, setting_up: asyncio.Task[object]) -> None:
        if setting_up.cancelled() or setting_up.exception():  # as after a failed handshake
            self._forget(connection)
        elif connection in self._connections:
            self._connections[connection] = None

    def _make_room(self) -> bool:
        """Cut one idle connection, if there is one, so that it keeps out no busy one."""
        # Those that never asked go first, except the newest, which may not have been read yet.
        older = islice(self._connections, len(self._connections) // 2)
        for connection in chain((each for each in older if not each.cycle), self._connections):
            is_set_up = not self._connections[connection]
            is_idle = not connection.is_serving and not (is_set_up and connection.unread_bytes)
            if is_idle and connection.app_state["peer_uid"] != self._owner:
                self._cut(connection)
                return True
        return False

    def _refuse(self, peer: socket.socket, *, is_plain: bool) -> None:
        with peer, suppress(OSError):
            if is_plain:
                detail = f"the daemon is serving {self._most:,} connections, which is its limit"
                peer.send(raw_response(document(503, detail)))
                peer.recv(limits.HEAD_BYTES)  # Closing over unread bytes would reset it.

    def _note_backlog(self, connection: Connection) -> None:
        """Cut the connections that have lagged longest, while too much is unread in all."""
        self._backlogged.pop(connection, None)
        self._backlogged = {each: None for each in self._backlogged if each.flow.write_paused}
        excess = sum(each.unread_bytes for each in self._backlogged) - limits.UNREAD_BYTES
        for each in list(self._backlogged) if excess > 0 else ():
            excess -= each.unread_bytes
            self._cut(each)
            if excess <= 0:
                break
        self._backlogged[connection] = None

    def _cut(self, connection: Connection) -> None:
        setting_up = self._connections.get(connection)
        self._forget(connection)
        if connection.transport:
            connection.transport.abort()
        elif setting_up:
            setting_up.cancel()

    def _forget(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        self._backlogged.pop(connection, None)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        for connection, setting_up in list(self._connections.items()):
            if not setting_up:
                connection.tick()


def _uid_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[1])


def _room_for_connections() -> int:
    """Raise the limit on open files as far as connections need, and return how many then fit."""
    others = _OTHER_FILES + limits.OWNERS_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, limits.CONNECTIONS + others))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(limits.CONNECTIONS, soft - others))
