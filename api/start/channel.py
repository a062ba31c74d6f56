"""The connection from each rank to the first, over ZeroMQ with CURVE.

Both ends prove the keys on their cards, so the join secret may cross it. Messages are JSON lists:

    rank    ["hello", host]
            ["offer", inventory]          what it has discovered; again after "narrow"
    first   ["narrow", share]             to ranks that are on one host with others
            ["join", name, port, secret]  unless nothing is left for that rank
    rank    ["failed", why]
            ["ending", signal]            the launcher has told it to stop
    first   ["leave"]
    rank    ["left"]                      its jobs and shepherds are gone
    first   ["ping"]                      only to learn whether the connection is still there
"""

import asyncio
import json
import re
import resource
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from skerry.api.start.launchers import Place
from skerry.api.start.rendezvous import AbsenceError, Board
from skerry.jobspec.errors import SkerryError

Message = list[Any]

_MOST_ADDRESSES = 16  # a card must fit in a PMI value
_WILDCARDS = "0.0.0.0", "::"
_LOOK_SECONDS = 0.05
_HEAD_START_SECONDS = 0.1  # of each address before the next, so that ranks choose alike
_FIRST_TRY_SECONDS = 1.0
_LAST_WORDS_MS = 2000


class Switchboard:
    """The first rank's end."""

    def __init__(self, place: Place, agents: tuple[str, int] | None) -> None:
        """`agents` is where the user wants the daemon's hub; else it is on every interface."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._others = range(1, place.size)
        self._ranks: dict[str, int] = {}  # by public key
        self._routes: dict[int, bytes] = {}
        self._context = zmq.asyncio.Context()
        self._guard = self._context.socket(zmq.REP)
        self._guard.bind("inproc://zeromq.zap.01")
        self._guarding: asyncio.Task[None] | None = None
        public, secret = zmq.curve_keypair()
        self._socket = _socket(self._context, zmq.ROUTER)
        self._socket.curve_secretkey, self._socket.curve_server = secret, True
        self._socket.router_mandatory = True
        self._socket.backlog = place.size + 100
        is_chosen = agents and agents[0] not in _WILDCARDS
        addresses = [agents[0]] if agents and is_chosen else _own_addresses()
        self._socket.ipv6 = is_ipv6 = ":" in addresses[0]
        self.agents = agents or (_WILDCARDS[is_ipv6], 0)
        port = self._socket.bind_to_random_port("tcp://*")
        self._card = ",".join([z85.decode(public).hex(), str(port), *addresses[:_MOST_ADDRESSES]])

    def open(self, board: Board) -> None:
        board.post(self._card)
        self._guarding = asyncio.create_task(self._check_keys(board))

    async def hear(self, seconds: float | None = None) -> tuple[int, Message] | None:
        """A rank and its message, or None after that many seconds."""
        if not await self._socket.poll(None if seconds is None else int(seconds * 1000)):
            return None
        route, frame = await self._socket.recv_multipart(copy=False)
        rank = int(frame["User-Id"])
        self._routes[rank] = route.bytes
        return rank, json.loads(frame.bytes)

    async def tell(self, rank: int, *message: object) -> bool:
        """Whether that rank is connected."""
        try:
            await self._socket.send_multipart([self._routes[rank], json.dumps(message).encode()])
        except (KeyError, zmq.ZMQError):
            return False
        return True

    def close(self) -> None:
        if self._guarding:
            self._guarding.cancel()
        self._context.destroy(_LAST_WORDS_MS)

    async def _check_keys(self, board: Board) -> None:
        while True:
            version, request, *_, key = await self._guard.recv_multipart()
            if key.hex() not in self._ranks:
                self._read_cards(board)
            rank = self._ranks.get(key.hex())
            verdict = [b"400", b"", b""] if rank is None else [b"200", b"", b"%d" % rank]
            await self._guard.send_multipart([version, request, *verdict, b""])

    def _read_cards(self, board: Board) -> None:
        for rank in self._others:
            if rank not in self._routes and (card := board.read(rank)):
                self._ranks[card] = rank


class Line:
    """Any other rank's end."""

    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._keys = zmq.curve_keypair()
        self.card = z85.decode(self._keys[0]).hex()

    async def dial(self, place: Place, board: Board, seconds: float) -> str:
        """Returns the address at which the first rank answered."""
        deadline, patience, card = time.monotonic() + seconds, _FIRST_TRY_SECONDS, None
        while (left := deadline - time.monotonic()) > 0:
            if not (card := board.read(0) or card):
                # Ever more rarely, since thousands may be looking at one file server.
                await asyncio.sleep(min(_LOOK_SECONDS + (seconds - left) / 20, left))
            elif address := await self._try(card, min(patience, left)):
                return address
            else:
                patience *= 1.5
        if not card:
            raise AbsenceError([0], place.size, seconds, board.hint)
        _, port, *addresses = card.split(",")
        raise SkerryError(
            f"rank {place.rank} on {socket.gethostname()} could not reach rank 0 on port {port} "
            f"of {' or '.join(addresses)} within {seconds:g} s; ranks need TCP between their hosts"
        )

    async def hear(self) -> Message | None:
        """None once the first rank is gone."""
        poller = zmq.asyncio.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._events, zmq.POLLIN)
        await poller.poll()
        if not await self._socket.poll(0):
            return None
        message: Message = json.loads(await self._socket.recv())
        return await self.hear() if message == ["ping"] else message

    def tell(self, *message: object) -> None:
        with suppress(zmq.Again):
            zmq.Socket.shadow(self._socket).send(json.dumps(message).encode(), zmq.NOBLOCK)

    def close(self) -> None:
        self._context.destroy(_LAST_WORDS_MS)

    async def _try(self, card: str, seconds: float) -> str | None:
        """Calls all addresses. Only the right host can finish a handshake, on any network."""
        key, port, *addresses = card.split(",")
        calls: dict[zmq.asyncio.Socket, tuple[zmq.asyncio.Socket, str]] = {}
        poller = zmq.asyncio.Poller()
        deadline = time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0 or addresses:
                if addresses:
                    address, left = addresses.pop(0), _HEAD_START_SECONDS
                    call, events = self._call(key, address, port)
                    calls[events] = call, address
                    poller.register(events, zmq.POLLIN)
                for events, _ in await poller.poll(int(left * 1000) + 1):
                    event = parse_monitor_message(await events.recv_multipart())["event"]
                    if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                        self._events, (self._socket, address) = events, calls.pop(events)
                        return address
            return None
        finally:
            for events, (call, _) in calls.items():
                call.disable_monitor()
                events.close(0)
                call.close(0)

    def _call(
        self, key: str, address: str, port: str
    ) -> tuple[zmq.asyncio.Socket, zmq.asyncio.Socket]:
        call = _socket(self._context, zmq.DEALER)
        call.curve_publickey, call.curve_secretkey = self._keys
        call.curve_serverkey = z85.encode(bytes.fromhex(key))
        call.reconnect_ivl = -1
        call.ipv6 = ":" in address
        events = call.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        call.connect(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}")
        return call, events


def _socket(context: zmq.asyncio.Context, kind: int) -> zmq.asyncio.Socket:
    made = context.socket(kind)
    made.maxmsgsize = 1 << 24
    # Kernels answer these, so a suspended job is not taken for a host that has vanished.
    made.tcp_keepalive = 1
    made.tcp_keepalive_idle, made.tcp_keepalive_intvl, made.tcp_keepalive_cnt = 60, 10, 24
    return made


def _own_addresses() -> list[str]:
    """IPv4 if there is any. Loopback would mislead other hosts, so it is the last resort."""
    found = re.findall(r"-- (\S+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    if addresses := [each for each in dict.fromkeys(found) if not each.startswith("127.")]:
        return addresses
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        packed = [bytes.fromhex(address) for address, _, _, scope, *_ in rows if scope == "00"]
        addresses = [socket.inet_ntop(socket.AF_INET6, each) for each in packed]
    return addresses or ["127.0.0.1"]
