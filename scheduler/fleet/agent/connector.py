"""Connects an agent to its daemon.

The daemon is first found by plain TCP: ZeroMQ tells neither why it cannot connect, nor from where.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from skerry.scheduler.fleet.link import Connection
from skerry.scheduler.fleet.transport import Dialer, join_keys
from skerry.scheduler.node.shepherd.failure import SHORTAGES

_CONNECT_SECONDS = 3.0
_ZMTP_SIGNATURE = b"\xff"


class Route(NamedTuple):
    """The two ends of a connection to the daemon."""

    own: str  # this end's address
    hub: str
    port: int


class UnreachableError(Exception):
    """No daemon answers. The message says where, and why."""


class Connector:
    """Connects to whichever of the daemon's addresses answers first, under the join secret."""

    def __init__(self, addresses: Sequence[tuple[str, int]], secret: str, dialer: Dialer) -> None:
        self._addresses, self._dialer = addresses, dialer
        self._hub_key = join_keys(secret).hub.public

    async def connect(
        self, timeout: float, on_frame: Callable[[bytes], None]
    ) -> tuple[Route, Connection]:
        """Returns a connection whose handshake has begun, or raises UnreachableError."""
        route = await find_daemon(self._addresses, timeout)
        try:
            return route, self._dialer.connect(route.hub, route.port, self._hub_key, on_frame)
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
            raise UnreachableError(f"{route.hub}:{route.port} ({error.strerror})") from None


async def find_daemon(addresses: Sequence[tuple[str, int]], timeout: float) -> Route:
    """Returns the first route that works. A port that is silent for so long counts as stalled."""
    failures: dict[str, UnreachableError] = {}
    for host, port in addresses:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError):
            failures[f"{host}:{port}"] = UnreachableError("that name does not resolve")
            continue
        for *_, where in sorted(found, key=lambda option: option[0] != socket.AF_INET):
            try:
                return await _probe(str(where[0]), port, timeout)
            except UnreachableError as error:
                failures.setdefault(f"{host}:{port}", error)
    raise UnreachableError(" or ".join(f"{where} ({why})" for where, why in failures.items()))


async def _probe(address: str, port: int, timeout: float) -> Route:
    writer = None
    try:
        async with asyncio.timeout(_CONNECT_SECONDS) as limit:
            reader, writer = await asyncio.open_connection(address, port)
            with contextlib.closing(writer):
                own, hub = (writer.get_extra_info(name) for name in ("sockname", "peername"))
                if not hub or own == hub:  # TCP may connect a free port to itself
                    raise ConnectionRefusedError
                limit.reschedule(asyncio.get_running_loop().time() + timeout)
                greeting = await reader.read(1)
    except ConnectionRefusedError:
        raise UnreachableError("nothing listens there; is it running, with --agents?") from None
    except OSError as error:
        if writer and isinstance(error, TimeoutError):
            raise UnreachableError("it is stalled, or that is not its --agents port") from None
        raise UnreachableError(error.strerror or "no answer") from None
    if greeting != _ZMTP_SIGNATURE:
        raise UnreachableError("what answers there is not a daemon's --agents port")
    return Route(own[0], hub[0], port)
