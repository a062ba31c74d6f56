"""Carries connections through a session: tasks' to the daemon, and channels to consoles."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from socket import socket, socketpair
from typing import assert_never, cast

from skerry.scheduler.fleet.link import Link, Message, ProtocolError
from skerry.scheduler.fleet.protocol import Close, Data, Open, Relayed, Taken

_MOST_CONNECTIONS = 512  # of one node
_WINDOW = 256 << 10  # a slow reader holds up only its own connection
_LARGEST_READ = 256 << 10  # of the event loop, by which a sender may overshoot the window
_SESSION_SECONDS = 10.0  # for which callers wait for the next session, as through a restart
_CROWDED_SECONDS = 0.1
_BACKLOG = 2048


class Relay:
    """One side's connections, for as long as the session lasts. The hub's own have odd numbers."""

    def __init__(self, link: Link, *, is_hub: bool = False) -> None:
        self._link = link
        self._ends: dict[int, _End] = {}
        self._numbers = itertools.count(int(is_hub), 2)

    @property
    def is_full(self) -> bool:
        return len(self._ends) >= _MOST_CONNECTIONS

    def accept(self, peer: socket, request: Callable[[int], Message] = Open) -> None:
        """Have the other side open a connection that leads to this socket."""
        self._link.send(request(number := next(self._numbers)))
        self._carry(number, peer)

    def open(self, number: int, serve: Callable[[socket], None]) -> None:
        """Give `serve` a socket that leads to the other side's connection of that number."""
        if not self.is_full:
            with contextlib.suppress(OSError):  # out of files
                ours, theirs = socketpair()
                serve(theirs)
                self._carry(number, ours)
                return
        self._link.send(Close(number))

    def receive(self, message: Relayed, payload: bytes) -> None:
        if not (end := self._ends.get(message.number)):
            return
        match message:
            case Data():
                end.write(payload)
            case Taken():
                end.credit(message.size)
            case Close():
                end.finish()
            case _:
                assert_never(message)

    def close(self) -> None:
        for end in list(self._ends.values()):
            end.cut()

    def _carry(self, number: int, peer: socket) -> None:
        if number in self._ends:
            peer.close()
            raise ProtocolError("it opened a connection twice")
        self._ends[number] = _End(self._link, number, peer, self._ends)


class _End(asyncio.Protocol):
    def __init__(self, link: Link, number: int, peer: socket, ends: dict[int, "_End"]) -> None:
        self._link, self._number, self._ends = link, number, ends
        self._transport: asyncio.Transport | None = None
        self._early: list[bytes] = []  # until there is a transport
        self._is_finished = self._is_blocked = False
        self._sent = self._received = 0  # and not yet acknowledged
        loop = asyncio.get_running_loop()
        self._setting_up = loop.create_task(loop.connect_accepted_socket(lambda: self, peer))

    def write(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > _WINDOW + _LARGEST_READ:
            raise ProtocolError("it sent more on a connection than there was room for")
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)
            self._acknowledge()

    def credit(self, size: int) -> None:
        was_full, self._sent = self._sent >= _WINDOW, max(self._sent - size, 0)
        if was_full and self._sent < _WINDOW and self._transport and not self._is_finished:
            self._transport.resume_reading()

    def finish(self) -> None:
        """Close the connection. What has been written is still delivered."""
        self._is_finished = True
        if self._transport:
            self._transport.close()

    def cut(self) -> None:
        self._is_finished = True
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.writelines(self._early)
        self._early.clear()
        self._acknowledge()
        if self._is_finished:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._link.send(Data(self._number), data)
        self._sent += len(data)
        if self._sent >= _WINDOW and self._transport:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._is_blocked = True

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._acknowledge()

    def connection_lost(self, exc: Exception | None) -> None:
        del self._ends[self._number]
        if not self._is_finished:
            self._is_finished = True
            self._link.send(Close(self._number))

    def _acknowledge(self) -> None:
        if self._received >= _WINDOW // 4 and not self._is_blocked:
            self._link.send(Taken(self._number, self._received))
            self._received = 0


class TaskSocket:
    """Relays each caller to the daemon. Callers wait in the backlog while there is no room."""

    def __init__(self, listener: socket, path: Path) -> None:
        self.url = f"unix:{path}"
        self.relay: Relay | None = None
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._pause(_SESSION_SECONDS)

    def begin_session(self, link: Link) -> None:
        self.relay = Relay(link)
        self._pause(0)

    def end_session(self) -> None:
        if self.relay:
            self.relay.close()
        self.relay = None
        self._pause(_SESSION_SECONDS)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        if self._timer:
            self._timer.cancel()

    def _pause(self, seconds: float) -> None:
        self.close()
        loop = self._loop
        self._timer = loop.call_later(seconds, loop.add_reader, self._listener, self._accept)

    def _accept(self) -> None:
        if self.relay and self.relay.is_full:
            self._pause(_CROWDED_SECONDS)
            return
        try:
            peer, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of files
            self._pause(_CROWDED_SECONDS)
            return
        if self.relay:
            self.relay.accept(peer)
        else:
            peer.close()
