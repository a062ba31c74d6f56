"""The socket on which an agent's tasks reach the daemon."""

import asyncio
import itertools
import socket
from pathlib import Path

from skerry.scheduler.fleet.link import Link
from skerry.scheduler.fleet.protocol import Open
from skerry.scheduler.fleet.relay import Relay

_SESSION_SECONDS = 10.0  # for which callers wait for the next session, as through a restart
_CROWDED_SECONDS = 0.1
_BACKLOG = 2048


class TaskSocket:
    """Relays each caller to the daemon. Callers wait in the backlog while there is no room."""

    def __init__(self, listener: socket.socket, path: Path) -> None:
        self.url = f"unix:{path}"
        self.relay: Relay | None = None
        self._listener = listener
        self._link: Link | None = None
        self._numbers = itertools.count()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._pause(_SESSION_SECONDS)

    def begin_session(self, link: Link) -> None:
        self._link, self.relay = link, Relay(link)
        self._pause(0)

    def end_session(self) -> None:
        if self.relay:
            self.relay.close()
        self._link = self.relay = None
        self._pause(_SESSION_SECONDS)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        if self._timer:
            self._timer.cancel()

    def _pause(self, seconds: float) -> None:
        self.close()
        self._timer = self._loop.call_later(
            seconds, self._loop.add_reader, self._listener, self._accept
        )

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
        if self._link and self.relay:
            number = next(self._numbers)
            self._link.send(Open(number))
            self.relay.carry(number, peer)
        else:
            peer.close()
