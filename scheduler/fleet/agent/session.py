"""An agent's sessions: it finds the daemon, keeps a session with it, and begins the next.

The daemon is first found by plain TCP: ZeroMQ tells neither why it cannot connect, nor from where.
"""

import asyncio
import contextlib
import logging
import random
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.link import Connection, FrameSink, Link, encode, read_frame
from skerry.scheduler.fleet.protocol import HubMessage, HubWork, Introduction, Timeouts, Welcome
from skerry.scheduler.fleet.transport import Dialer
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.node.shepherd.failure import SHORTAGES

log = logging.getLogger(__name__)

_JOIN_SECONDS = 30.0  # thousands of others may be joining too
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.5
_PINGS_A_TIMEOUT = 5
_REJECTIONS = 3  # in a row, since a daemon that is stopping also breaks off a handshake
_PARTING_SECONDS = 0.5
_LEASE_FRACTION = 0.9  # of the daemon's wait; the rest is for freezing, and for clocks' rates
_CONNECT_SECONDS = 3.0
_ZMTP_SIGNATURE = b"\xff"
_Addresses = Sequence[tuple[str, int]]


class Route(NamedTuple):
    """The two ends of a connection to the daemon."""

    own: str  # this end's address
    hub: str
    port: int


class UnreachableError(Exception):
    """No daemon answers. The message says where, and why."""


async def connect(
    addresses: _Addresses, dialer: Dialer, hub_key: bytes, timeout: float, on_frame: FrameSink
) -> tuple[Route, Connection]:
    """Begin a handshake with the first address that answers, or raise UnreachableError."""
    route = await find_daemon(addresses, timeout)
    try:
        return route, dialer.connect(route.hub, route.port, hub_key, on_frame)
    except OSError as error:
        if error.errno not in SHORTAGES:
            raise
        raise UnreachableError(f"{route.hub}:{route.port} ({error.strerror})") from None


async def find_daemon(addresses: _Addresses, timeout: float) -> Route:
    """Return the first route that works. A port that is silent for so long counts as stalled."""
    failures: dict[str, UnreachableError] = {}
    loop = asyncio.get_running_loop()
    for host, port in addresses:
        try:
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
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


# As `connect`, given all but its last two arguments.
Connect = Callable[[float, FrameSink], Awaitable[tuple[Route, Connection]]]


class JoinError(SkerryError):
    """The agent cannot join, and trying again would not help."""


class SessionHandler(Protocol):
    """The agent, as its sessions see it."""

    def introduce(self, route: Route) -> Introduction: ...

    def on_welcome(self, link: Link, welcome: Welcome) -> None: ...

    def on_message(self, message: HubWork, payload: bytes) -> None: ...

    def on_session_end(self) -> None: ...

    def on_lease(self, until: float) -> None:
        """The daemon will give up no job of this node before that uptime."""


class Sessions:
    """Holds one session after another. `timeouts` are those of the last daemon, if any."""

    def __init__(
        self, connect: Connect, handler: SessionHandler, timeouts: Timeouts, clock: Clock
    ) -> None:
        self._connect, self._handler, self._uptime = connect, handler, clock.uptime
        self._heartbeat, self._grace = protocol.HeartbeatClock(timeouts.timeout), timeouts.grace
        self._connection: Connection | None = None
        self._has_joined = self._is_welcome = False
        self._heard_at = self._pinged_at = 0.0
        self._began_at = 0.0  # as an uptime, which never stalls
        self._dismissal: str | None = None
        self._complaint = ""

    async def run(self) -> str:
        """Return why the daemon has dismissed the agent. Raises JoinError if it refuses it."""
        ticking = asyncio.create_task(self._heartbeat.run(self._tick))
        pause, rejections = _FIRST_PAUSE, 0
        try:
            while True:
                try:
                    timeout = self._heartbeat.timeout / _PINGS_A_TIMEOUT
                    route, connection = await self._connect(timeout, self._on_frame)
                except UnreachableError as error:
                    self._complain(f"cannot reach the daemon at {error}; trying on")
                else:
                    why = await self._hold_session(route, connection)
                    if self._dismissal is not None:
                        return self._dismissal
                    rejections = 0 if connection.handshake.done() or not why else rejections + 1
                    self._explain(route, why, rejections)
                    pause = _FIRST_PAUSE if self._is_welcome else pause
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            ticking.cancel()

    def _explain(self, route: Route, why: str, rejections: int) -> None:
        if self._is_welcome:
            self._complain(f"lost the daemon: {why}; joining again")
        elif rejections >= _REJECTIONS:
            message = (
                f"the daemon at {route.hub}:{route.port} does not have this join secret; give the "
                "agent its SKERRY_JOIN_TOKEN, or the file `join-token` of its state directory"
            )
            if not self._has_joined:
                raise JoinError(message)
            self._complain(message)

    def _complain(self, message: str) -> None:
        if message != self._complaint:
            self._complaint = message
            log.warning("%s", message, extra={"event": "no_daemon"})

    async def _hold_session(self, route: Route, connection: Connection) -> str:
        """Return why the session ended, or "" if it never began."""
        self._connection, self._is_welcome = connection, False
        self._heard_at = self._pinged_at = self._heartbeat.now
        self._began_at = self._uptime()
        try:
            introduction = encode(self._handler.introduce(route))
            connection.link.send(protocol.Hello(protocol.VERSION, introduction))
            return await connection.ended
        finally:
            if is_parting := connection.ended.cancelled():
                connection.link.send(protocol.Bye())
            connection.close(_PARTING_SECONDS * is_parting)
            self._connection = None
            if self._is_welcome:
                self._handler.on_session_end()

    def _on_frame(self, frame: bytes) -> None:
        connection = self._connection
        assert connection, "a frame came without a connection"
        self._heard_at = self._heartbeat.now
        try:
            for message, payload in read_frame(frame, protocol.FROM_HUB):
                if not connection.ended.done():
                    self._on_message(connection, message, payload)
        except Exception as error:  # The agent's picture may be wrong now; a restart mends it.
            if not connection.ended.done():
                connection.ended.set_exception(error)

    def _on_message(self, connection: Connection, message: HubMessage, payload: bytes) -> None:
        match message:
            case Welcome():
                self._heartbeat.timeout, self._grace = message.timeouts
                self._has_joined = self._is_welcome = True
                self._complaint = ""
                self._handler.on_welcome(connection.link, message)
            case protocol.Refused(why):
                raise JoinError(f"the daemon refuses this agent: {why}")
            case protocol.Dismissed(why):
                self._dismissal = why
                connection.end(why)
            case protocol.Again():
                connection.end("it has ended the session")
            case _:
                self._handler.on_message(message, payload)
                # No sooner than `Adopted`, or parts that the daemon has given up would thaw.
                if isinstance(message, protocol.Adopted):
                    self._renew_lease(self._began_at)
                elif isinstance(message, protocol.Pong):
                    self._renew_lease(message.stamp)

    def _tick(self) -> None:
        now, timeout = self._heartbeat.now, self._heartbeat.timeout
        if connection := self._connection:
            limit = timeout if self._is_welcome else min(timeout + self._grace / 2, _JOIN_SECONDS)
            if now - self._heard_at > limit:
                connection.end("it is silent" if connection.handshake.done() else "")
            elif self._is_welcome and now - self._pinged_at >= timeout / _PINGS_A_TIMEOUT:
                self._pinged_at = now
                connection.link.send(protocol.Ping(self._uptime()))

    def _renew_lease(self, since: float) -> None:
        """Renew the lease from a time before which the daemon has counted no silence."""
        self._handler.on_lease(since + _LEASE_FRACTION * (self._heartbeat.timeout + self._grace))
