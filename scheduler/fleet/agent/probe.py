"""Finding the daemon by plain TCP: ZeroMQ tells neither why it cannot connect, nor from where."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from typing import NamedTuple

_CONNECT_SECONDS = 3.0
_ZMTP_SIGNATURE = b"\xff"


class Route(NamedTuple):
    own: str  # this end's address
    hub: str
    port: int


class UnreachableError(Exception):
    pass


async def find_daemon(addresses: Sequence[tuple[str, int]], patience: float) -> Route:
    """A port that says nothing for `patience` seconds is taken for that of a stalled daemon."""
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
                return await _probe(str(where[0]), port, patience)
            except UnreachableError as error:
                failures.setdefault(f"{host}:{port}", error)
    raise UnreachableError(" or ".join(f"{where} ({why})" for where, why in failures.items()))


async def _probe(address: str, port: int, patience: float) -> Route:
    writer = None
    try:
        async with asyncio.timeout(_CONNECT_SECONDS) as limit:
            reader, writer = await asyncio.open_connection(address, port)
            with contextlib.closing(writer):
                own, hub = (writer.get_extra_info(name) for name in ("sockname", "peername"))
                if not hub or own == hub:  # TCP may connect a free port to itself
                    raise ConnectionRefusedError
                limit.reschedule(asyncio.get_running_loop().time() + patience)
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
