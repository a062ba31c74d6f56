"""Where agents connect: it lets in only those that hold the join secret."""

import asyncio
import hmac
import logging
import resource
import socket
from collections.abc import Callable
from functools import partial

import zmq
from zmq.utils import z85

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import keys, protocol
from skerry.scheduler.fleet.protocol import Link, Message, ProtocolError
from skerry.scheduler.fleet.zmq_loop import Context, Receiver, endpoint, monitor

log = logging.getLogger(__name__)

_BACKLOG = 4096  # all agents call at once after a restart
_UNREAD_FRAMES = 16  # of one agent; TCP then holds it back
_UNSENT_FRAMES = 50_000  # an agent that falls so far behind loses its session
_HANDSHAKE_SECONDS = 20
_KEEPALIVE_SECONDS = 30  # ZeroMQ cannot be told to close one connection, so TCP must find the dead
_SETTLING_SECONDS = 0.05  # from the news of a closed connection until sending to it fails
_PARTING_MILLISECONDS = 200

Hear = Callable[[Link, Message, bytes], None]


class Port:
    """`hear` may raise SkerryError, which ends the session. No send calls `on_end`."""

    def __init__(
        self, where: tuple[str, int], secret: str, hear: Hear, on_end: Callable[[Link, str], None]
    ) -> None:
        self._hear, self._on_end = hear, on_end
        self._loop = asyncio.get_running_loop()
        self._keys = keys.derive(secret)
        self._links: dict[bytes, Link] = {}
        self._peers: dict[Link, tuple[bytes, int]] = {}  # ZeroMQ's name for each, and its file
        self._by_file: dict[int, Link] = {}
        listener = _listen(*where)
        self.address: tuple[str, int] = listener.getsockname()[:2]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._context = Context()
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self._gate = Receiver(gate, self._judge)
        router = self._router = self._make_router()
        router.ipv6 = listener.family == socket.AF_INET6
        self._monitor = monitor(router, zmq.EVENT_DISCONNECTED, self._suspect)
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(endpoint(*self.address))
        self._receiver = Receiver(router, self._receive)

    def end(self, link: Link) -> None:
        """Whatever else comes on its connection is answered with "again"."""
        link.close()
        if link in self._peers:
            peer, file = self._peers.pop(link)
            del self._links[peer]
            if self._by_file.get(file) is link:
                del self._by_file[file]

    def is_connected(self, link: Link) -> bool:
        """As far as TCP knows."""
        if link in self._peers:
            self._transmit(self._peers[link][0], b"[]\n")
        return link.is_open

    def close(self) -> None:
        for link in list(self._peers):
            self.end(link)
        self._router.monitor(None, 0)
        self._monitor.close()
        self._receiver.close(_PARTING_MILLISECONDS)
        self._gate.close()
        self._context.term()

    def _make_router(self) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.linger = _PARTING_MILLISECONDS
        router.curve_server = True
        router.curve_secretkey = self._keys.hub.secret
        router.zap_domain = b"skerry"
        router.router_mandatory = True
        router.maxmsgsize = protocol.LARGEST_FRAME
        router.rcvhwm, router.sndhwm = _UNREAD_FRAMES, _UNSENT_FRAMES
        router.handshake_ivl = _HANDSHAKE_SECONDS * 1000
        router.tcp_keepalive = 1
        router.tcp_keepalive_idle = router.tcp_keepalive_intvl = _KEEPALIVE_SECONDS
        return router

    def _judge(self, request: list[zmq.Frame]) -> None:
        """By RFC 27. The peer has proved that it holds the secret half of the key."""
        version, number, *_, key = (frame.bytes for frame in request)
        expected = z85.decode(self._keys.agent.public)
        status = b"200" if hmac.compare_digest(key, expected) else b"400"
        self._gate.socket.send_multipart([version, number, status, b"", b"", b""])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        peer = frames[0].bytes
        link = self._links.get(peer)
        try:
            if len(frames) != 2:
                raise ProtocolError("it sent several frames as one message")
            messages, data = protocol.decode(frames[1].bytes)
            if link is None:
                if not messages or messages[0][0] != "hello":
                    raise ProtocolError("it did not begin with hello")
                link = self._begin(peer, int(frames[1].get(zmq.SRCFD)))
            for message in messages:
                if link.is_open:
                    self._hear(link, message, data if message is messages[-1] else b"")
        except SkerryError as error:
            self._transmit(peer, b'[["again"]]\n')
            if link:
                self._break(link, f"its agent broke the protocol: {error}")

    def _begin(self, peer: bytes, file: int) -> Link:
        link = self._links[peer] = self._by_file[file] = Link(partial(self._transmit, peer))
        self._peers[link] = peer, file
        return link

    def _transmit(self, peer: bytes, frame: bytes) -> None:
        try:
            self._router.send(peer, zmq.SNDMORE | zmq.DONTWAIT)
            self._router.send(frame, zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if link := self._links.get(peer):
                link.is_open = False
                is_full = error.errno == zmq.EAGAIN
                why = "its agent does not keep up" if is_full else "its agent's connection closed"
                self._break(link, why)
        self._receiver.look_soon()

    def _break(self, link: Link, why: str) -> None:
        self.end(link)
        self._loop.call_soon(self._on_end, link, why)

    def _suspect(self, _: int, file: int) -> None:
        """The number may have passed to a new connection already, so only a send can tell."""
        if link := self._by_file.get(file):
            self._loop.call_later(_SETTLING_SECONDS, self.is_connected, link)


def _listen(host: str, port: int) -> socket.socket:
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(options, key=lambda option: option[0] != socket.AF_INET)
        return socket.create_server(where, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise SkerryError(f"cannot listen for agents on {host}:{port} (--agents): {why}") from None
