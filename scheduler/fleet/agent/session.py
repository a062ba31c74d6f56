"""An agent's connection: it finds the daemon, keeps a session with it, and begins the next."""

import asyncio
import logging
import random
from collections.abc import Sequence
from typing import Any, Protocol

import zmq

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import keys, protocol
from skerry.scheduler.fleet.agent.probe import Route, UnreachableError, find_daemon
from skerry.scheduler.fleet.heartbeat import HeartbeatClock
from skerry.scheduler.fleet.protocol import Link, Message, Terms
from skerry.scheduler.fleet.zmq_loop import Context, Receiver, endpoint, monitor
from skerry.scheduler.node.shepherd import linux
from skerry.scheduler.node.shepherd.failure import SHORTAGES

log = logging.getLogger(__name__)

_JOIN_SECONDS = 30.0  # thousands of others may be joining too
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.5
_PINGS_A_TIMEOUT = 5
_REJECTIONS = 3  # in a row, since a daemon that is stopping also breaks off a handshake
_PARTING_MILLISECONDS = 500
_LEASE_SHARE = 0.9  # of the daemon's patience; the rest is for freezing, and for clocks' rates
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class JoinError(SkerryError):
    """Trying again would not help."""


class Party(Protocol):
    """The agent, as its connection sees it."""

    def hello(self) -> dict[str, Any]: ...

    def on_welcome(self, link: Link, daemon: str, terms: Terms) -> None: ...

    def hear(self, message: Message, data: bytes) -> None: ...

    def on_session_end(self) -> None: ...

    def on_lease(self, until: float) -> None:
        """The daemon will give up no job of this node before then, by the shepherds' clock."""


class Uplink:
    def __init__(
        self,
        addresses: Sequence[tuple[str, int]],
        secret: str,
        party: Party,
        context: Context,
        terms: Terms,
    ) -> None:
        self._addresses, self._party, self._context = addresses, party, context
        self._keys = keys.derive(secret)
        self._clock = HeartbeatClock(terms.timeout)
        self._grace = terms.grace
        self._link: Link | None = None
        self._ended: asyncio.Future[str] | None = None  # with the reason
        self._has_joined = self._is_welcome = self._has_shaken_hands = False
        self._heard_at = self._pinged_at = 0.0
        self._began_at = 0.0  # by the shepherds' clock, which never stalls
        self._dismissal: str | None = None
        self._complaint = ""

    async def run(self) -> str:
        """Returns why the daemon has dismissed the agent. Raises JoinError if it refuses it."""
        ticking = asyncio.create_task(self._clock.run(self._tick))
        pause, rejections = _FIRST_PAUSE, 0
        try:
            while True:
                try:
                    route = await find_daemon(
                        self._addresses, self._clock.timeout / _PINGS_A_TIMEOUT
                    )
                    why = await self._hold_session(route)
                    if self._dismissal is not None:
                        return self._dismissal
                    rejections = 0 if self._has_shaken_hands or not why else rejections + 1
                    self._explain(route, why, rejections)
                    pause = _FIRST_PAUSE if self._is_welcome else pause
                except UnreachableError as error:
                    self._complain(f"cannot reach the daemon at {error}; trying on")
                except zmq.ZMQError as error:
                    if error.errno not in SHORTAGES:
                        raise
                    self._complain(f"cannot connect to the daemon: {error}; trying on")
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

    async def _hold_session(self, route: Route) -> str:
        """Returns why it ended; nothing if it never began."""
        socket = self._context.socket(zmq.DEALER)
        socket.curve_serverkey = self._keys.hub.public
        socket.curve_publickey, socket.curve_secretkey = self._keys.agent
        socket.reconnect_ivl = -1  # A message meant for this session must not reach the next.
        socket.linger = _PARTING_MILLISECONDS  # from the start, or a failed one would wait for ever
        socket.sndhwm, socket.ipv6 = 0, ":" in route.hub
        self._ended = asyncio.get_running_loop().create_future()
        self._is_welcome = self._has_shaken_hands = False
        self._heard_at, self._began_at = self._clock.now, linux.now()
        try:
            events = monitor(socket, _EVENTS, self._on_event)
        except zmq.ZMQError:
            socket.close(0)
            raise
        receiver = self._receiver = Receiver(socket, self._receive)
        socket.connect(endpoint(route.hub, route.port))
        link = self._link = Link(self._transmit)
        self._pinged_at = self._clock.now
        addresses = {"address": route.own, "hub_address": route.hub}
        link.send("hello", protocol.VERSION, self._party.hello() | addresses)
        try:
            return await self._ended
        finally:
            is_parting = self._ended.cancelled()
            if is_parting:
                link.send("bye")
            link.close()
            socket.monitor(None, 0)
            events.close()
            receiver.close(_PARTING_MILLISECONDS * is_parting)
            if self._is_welcome:
                self._party.on_session_end()

    def _transmit(self, frame: bytes) -> None:
        try:
            self._receiver.socket.send(frame, zmq.DONTWAIT)
        except zmq.Again:  # The monitor is about to say the same.
            self._end_soon("the connection closed")
        self._receiver.look_soon()

    def _on_event(self, event: int, _: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._has_shaken_hands = True
        else:
            self._end_soon("the connection closed" if event == zmq.EVENT_DISCONNECTED else "")

    def _end_soon(self, why: str) -> None:
        """The daemon's last words may still be on their way to us."""
        asyncio.get_running_loop().call_later(_FIRST_PAUSE, _settle, self._ended, why)

    def _end(self, why: str) -> None:
        _settle(self._ended, why)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        assert self._ended, "a message came without a session"
        self._heard_at, self._has_shaken_hands = self._clock.now, True
        try:
            messages, data = protocol.decode(frames[0].bytes)
            for message in messages:
                if not self._ended.done():
                    self._obey(message, data if message is messages[-1] else b"")
        except Exception as error:  # The agent's picture may be wrong now; a restart mends it.
            if not self._ended.done():
                self._ended.set_exception(error)

    def _obey(self, message: Message, data: bytes) -> None:
        assert self._link, "a message came without a session"
        match message:
            case ["welcome", daemon, timeout, grace]:
                self._clock.timeout, self._grace = timeout, grace
                self._has_joined = self._is_welcome = True
                self._complaint = ""
                self._party.on_welcome(self._link, daemon, Terms(timeout, grace))
            case ["refused", why]:
                raise JoinError(f"the daemon refuses this agent: {why}")
            case ["dismissed", why]:
                self._dismissal = why
                self._end(why)
            case ["again"]:
                self._end("it has ended the session")
            case _:
                self._party.hear(message, data)
                # No sooner than "adopted", or parts that the daemon has given up would thaw.
                if message[0] in ("adopted", "pong"):
                    self._trust(message[1] if message[0] == "pong" else self._began_at)

    def _tick(self) -> None:
        now, timeout = self._clock.now, self._clock.timeout
        if self._link and self._link.is_open:
            patience = (
                timeout if self._is_welcome else min(timeout + self._grace / 2, _JOIN_SECONDS)
            )
            if now - self._heard_at > patience:
                self._end("it is silent" if self._has_shaken_hands else "")
            elif self._is_welcome and now - self._pinged_at >= timeout / _PINGS_A_TIMEOUT:
                self._pinged_at = now
                self._link.send("ping", linux.now())

    def _trust(self, since: float) -> None:
        """The daemon's count of our silence began no sooner."""
        self._party.on_lease(since + _LEASE_SHARE * (self._clock.timeout + self._grace))


def _settle(ended: asyncio.Future[str] | None, why: str) -> None:
    if ended and not ended.done():
        ended.set_result(why)
