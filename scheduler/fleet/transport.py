"""ZeroMQ with CURVE, on the event loop: between agents and the hub, and between launched ranks.

Both ends prove a key, and all traffic is encrypted. No other module imports ZeroMQ, and a daemon
without agents does not import this one.
"""

import asyncio
import hashlib
import hmac
import resource
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import NamedTuple

import zmq
from zmq.utils import z85

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.link import LARGEST_FRAME, Connection, FrameSink, Link, OnFrame, OnLost

_BACKLOG = 4096  # all agents call at once after a restart
_UNREAD_FRAMES = 16  # of one peer; TCP then holds it back
_UNSENT_FRAMES = 50_000  # a peer that falls so far behind loses its link
_HANDSHAKE_SECONDS = 20
_KEEPALIVE_SECONDS = 30
_SETTLING_SECONDS = 0.05  # from the news of a closed connection until its last frame has been read
_TURN_SECONDS = 0.005  # then others get theirs, however much is waiting
_LINGER_MILLISECONDS = 500
_POLLIN = int(zmq.POLLIN)
_EVENT = struct.Struct("=HI")
_CALLERS_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED

_Socket = zmq.Socket[bytes]


class KeyPair(NamedTuple):
    """A CURVE key pair, of 32 bytes each."""

    public: bytes
    secret: bytes

    @staticmethod
    def of(secret: bytes) -> "KeyPair":
        return KeyPair(z85.decode(zmq.curve_public(z85.encode(secret))), secret)


class JoinKeys(NamedTuple):
    """The two key pairs that follow from a join secret."""

    hub: KeyPair
    agent: KeyPair


@cache
def join_keys(secret: str) -> JoinKeys:
    # Whoever overhears a handshake can try guesses against it, so each must be costly.
    password = secret.encode(errors="surrogateescape")
    seed = hashlib.scrypt(password, salt=b"skerry join", n=1 << 14, r=8, p=1)
    return JoinKeys(KeyPair.of(seed[:32]), KeyPair.of(seed[32:]))


class Listener:
    """Accepts the peers whose public keys `admit` approves, and keeps a link to each.

    `on_frame` gets the link, the peer's key and the frame. A frame that comes after the link was
    closed begins a new one. `on_lost` gets a link that has broken, and why; no send calls it.
    """

    def __init__(
        self,
        where: tuple[str, int],
        keys: KeyPair,
        admit: Callable[[bytes], bool],
        on_frame: Callable[[Link, bytes, bytes], None],
        on_lost: OnLost = lambda link, why: None,
    ) -> None:
        self._admit, self._on_frame, self._on_lost = admit, on_frame, on_lost
        self._loop = asyncio.get_running_loop()
        self._links: dict[bytes, tuple[Link, bytes]] = {}  # and keys, by ZeroMQ's name for the peer
        self._by_file: dict[int, Link] = {}
        listener = _listen(*where)
        self.address: tuple[str, int] = listener.getsockname()[:2]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._context: zmq.Context[_Socket] = zmq.Context()
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self._gate = _Receiver(gate, self._authenticate)
        router = self._router = _tcp_socket(self._context, zmq.ROUTER, self.address[0])
        router.curve_server, router.curve_secretkey = True, z85.encode(keys.secret)
        router.zap_domain = b"skerry"
        router.router_mandatory = True
        router.maxmsgsize = LARGEST_FRAME
        router.rcvhwm, router.sndhwm = _UNREAD_FRAMES, _UNSENT_FRAMES
        router.handshake_ivl = _HANDSHAKE_SECONDS * 1000
        self._monitor = _monitor(router, zmq.EVENT_DISCONNECTED, self._on_disconnect)
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(_endpoint(*self.address))
        self._receiver = _Receiver(router, self._receive)

    def close(self, linger: float = 0.2) -> None:
        """Stop listening. Frames that are still unsent may take `linger` seconds."""
        for link, _ in list(self._links.values()):
            link.close()
        self._router.monitor(None, 0)
        self._monitor.close()
        self._receiver.close(linger)
        self._gate.close()
        self._context.term()

    def _authenticate(self, request: list[zmq.Frame]) -> None:
        """Answer by RFC 27. The peer has proved that it holds the secret half of the key."""
        version, number, *_, key = (frame.bytes for frame in request)
        status = b"200" if self._admit(key) else b"400"
        self._gate.socket.send_multipart([version, number, status, b"", key.hex().encode(), b""])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        peer, frame = frames[0].bytes, frames[1]
        if peer not in self._links:
            file = int(frame.get(zmq.SRCFD))
            link = Link(partial(self._transmit, peer), partial(self._forget, peer, file))
            self._links[peer] = link, bytes.fromhex(str(frame.get("User-Id")))
            self._by_file[file] = link
        # Several frames in one message break every protocol, and so does an empty one.
        self._on_frame(*self._links[peer], frame.bytes if len(frames) == 2 else b"")

    def _forget(self, peer: bytes, file: int) -> None:
        if self._by_file.get(file) is self._links.pop(peer)[0]:
            del self._by_file[file]

    def _transmit(self, peer: bytes, frame: bytes) -> None:
        try:
            self._router.send(peer, zmq.SNDMORE | zmq.DONTWAIT)
            self._router.send(frame, zmq.DONTWAIT)
        except zmq.ZMQError as error:
            link, is_full = self._links[peer][0], error.errno == zmq.EAGAIN
            link.abort()
            why = "its agent does not keep up" if is_full else "its agent's connection closed"
            self._loop.call_soon(self._on_lost, link, why)
        self._receiver.look_soon()

    def _on_disconnect(self, _: int, file: int) -> None:
        # The number may have passed to a new connection already, so only a send can tell.
        if link := self._by_file.get(file):
            self._loop.call_later(_SETTLING_SECONDS, link.probe)


@contextmanager
def listen_for_agents(
    where: tuple[str, int], secret: str, on_frame: OnFrame, on_lost: OnLost
) -> Iterator[tuple[str, int]]:
    """Let in those who hold the join secret, and yield the address at which it listens."""
    hub, agent = join_keys(secret)
    admit = partial(hmac.compare_digest, agent.public)
    listener = Listener(where, hub, admit, lambda link, _, frame: on_frame(link, frame), on_lost)
    with closing(listener):
        yield listener.address


class Dialer:
    """Makes connections under one key pair. Close them before it."""

    def __init__(self, keys: KeyPair, most_connections: int = 256) -> None:
        self._keys = keys
        self._context: zmq.Context[_Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 4 * most_connections)  # three each, and some closing

    def connect(self, host: str, port: int, public_key: bytes, on_frame: FrameSink) -> Connection:
        """Begin to connect to the listener with that key. Raises OSError if short of files."""
        try:
            dealer = _tcp_socket(self._context, zmq.DEALER, host)
            dealer.curve_serverkey = z85.encode(public_key)
            dealer.curve_publickey, dealer.curve_secretkey = map(z85.encode, self._keys)
            dealer.reconnect_ivl = -1  # A frame meant for this connection must not reach the next.
            dealer.sndhwm = 0
            return _Call(dealer, _endpoint(host, port), on_frame)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None

    def close(self) -> None:
        """Return when the last frames of closed connections are sent, or overdue."""
        self._context.term()


class _Call(Connection):
    def __init__(self, dealer: _Socket, endpoint: str, on_frame: FrameSink) -> None:
        super().__init__(self._transmit)
        self._on_frame = on_frame
        with ExitStack() as undo:  # A socket that is left open would hang `Dialer.close`.
            undo.callback(dealer.close, 0)
            self._monitor = _monitor(dealer, _CALLERS_EVENTS, self._on_event)
            undo.callback(self._monitor.close)
            dealer.connect(endpoint)
            undo.pop_all()
        self._receiver = _Receiver(dealer, self._receive)

    def close(self, linger: float = 0) -> None:
        super().close()
        self._receiver.socket.monitor(None, 0)
        self._monitor.close()
        self._receiver.close(linger)

    def _transmit(self, frame: bytes) -> None:
        try:
            self._receiver.socket.send(frame, zmq.DONTWAIT)
        except zmq.Again:  # The monitor is about to say the same.
            self._end_soon("the connection closed")
        self._receiver.look_soon()

    def _receive(self, frames: list[zmq.Frame]) -> None:
        self.note_handshake()
        self._on_frame(frames[0].bytes)

    def _on_event(self, event: int, _: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.note_handshake()
        else:
            self._end_soon("the connection closed" if event == zmq.EVENT_DISCONNECTED else "")

    def _end_soon(self, why: str) -> None:
        # The listener's last words may still be on their way to us.
        asyncio.get_running_loop().call_later(_SETTLING_SECONDS, self.end, why)


class _Receiver:
    """Calls `receive` with the frames of each message, without a future for each."""

    def __init__(self, source: _Socket, receive: Callable[[list[zmq.Frame]], None]) -> None:
        self.socket = source
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._fd = source.fileno()
        self._is_due = False
        self._loop.add_reader(self._fd, self._read)
        self.look_soon()

    def look_soon(self) -> None:
        """Must follow each send, which may swallow the signal that a message has come."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._read)

    def close(self, linger: float = 0) -> None:
        self._loop.remove_reader(self._fd)
        self.socket.close(int(linger * 1000))

    def _read(self) -> None:
        self._is_due = False
        source, deadline = self.socket, time.monotonic() + _TURN_SECONDS
        is_empty = False
        try:
            while not (is_empty := source.closed or not int(source.get(zmq.EVENTS)) & _POLLIN):
                self._receive(source.recv_multipart(zmq.DONTWAIT, copy=False))
                if time.monotonic() > deadline:
                    break
        finally:
            if not is_empty:
                self.look_soon()


def _monitor(watched: _Socket, events: int, on_event: Callable[[int, int], None]) -> _Receiver:
    """Call `on_event` with each of those events of the socket's connections, and its value."""
    address = f"inproc://monitor-{id(watched)}-{time.monotonic_ns()}"
    watched.monitor(address, events)
    pair = watched.context.socket(zmq.PAIR)
    pair.rcvhwm = 0  # ZeroMQ's one thread would wait for room, and all traffic with it
    pair.connect(address)
    return _Receiver(pair, lambda frames: on_event(*_EVENT.unpack(frames[0].bytes)))


def _tcp_socket(context: zmq.Context[_Socket], kind: int, host: str) -> _Socket:
    made = context.socket(kind)
    made.ipv6 = ":" in host
    made.linger = _LINGER_MILLISECONDS  # from the start, or a failed one would wait for ever
    # ZeroMQ cannot be told to close one connection, so TCP must find the dead. Kernels answer
    # its probes, so a suspended process is not taken for a host that has vanished.
    made.tcp_keepalive = 1
    made.tcp_keepalive_idle = made.tcp_keepalive_intvl = _KEEPALIVE_SECONDS
    return made


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(options, key=lambda option: option[0] != socket.AF_INET)
        return socket.create_server(where, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise SkerryError(f"cannot listen for agents on {host}:{port} (--agents): {why}") from None
