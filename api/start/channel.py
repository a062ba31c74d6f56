"""The connection from each rank to the first, and what is said on it.

Both ends prove the keys on their cards, so the join secret may cross it.
"""

import asyncio
import re
import secrets
import socket
import time
from asyncio import FIRST_COMPLETED
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.json import Decoder

from skerry.api.start.launchers import Place
from skerry.api.start.rendezvous import AbsenceError, Board
from skerry.api.start.sharing import Share
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.link import Connection, Link, Message, read_frame
from skerry.scheduler.fleet.transport import Dialer, KeyPair, Listener

_MOST_ADDRESSES = 16  # a card must fit in a PMI value
_WILDCARDS = "0.0.0.0", "::"
_LOOK_SECONDS = 0.05
_HEAD_START_SECONDS = 0.1  # of each address before the next, so that ranks choose alike
_FIRST_TRY_SECONDS = 1.0
_LAST_WORDS_SECONDS = 2.0


class Hello(Message):
    """A follower's first message."""

    host: str


class Offered(Message):
    """What a follower has discovered. It is sent again after `Narrow`."""

    inventory: Mapping[str, object]  # as in a resource listing


class Failed(Message):
    """The follower cannot go on."""

    why: str


class Ending(Message):
    """The launcher has sent the follower that signal."""

    signal: int


class Left(Message):
    """The follower's jobs and shepherds are gone."""


class Narrow(Message):
    """For a follower that is on one host with others."""

    to: Share


class Join(Message):
    """The follower is to become an agent. One for which nothing is left is not told so."""

    name: str
    port: int
    secret: str


class Leave(Message):
    """The follower is to end its jobs, and exit."""


FollowerMessage = Hello | Offered | Failed | Ending | Left
LeaderMessage = Narrow | Join | Leave
_FROM_FOLLOWER, _FROM_LEADER = Decoder(list[FollowerMessage]), Decoder(list[LeaderMessage])


class LeaderChannel:
    """The first rank's end. `agents` is where the user wants the hub, if not on every interface."""

    def __init__(self, place: Place, agents: tuple[str, int] | None) -> None:
        self._followers = range(1, place.size)
        self._ranks: dict[str, int] = {}  # by card
        self._links: dict[int, Link] = {}
        self._inbox: asyncio.Queue[tuple[int, FollowerMessage]] = asyncio.Queue()
        self._board: Board | None = None
        is_chosen = agents and agents[0] not in _WILDCARDS
        addresses = [agents[0]] if agents and is_chosen else _own_addresses()
        everywhere = _WILDCARDS[":" in addresses[0]], 0
        self.agents = agents or everywhere
        keys = KeyPair.of(secrets.token_bytes(32))
        self._listener = Listener(everywhere, keys, self._admit, self._on_frame)
        port = str(self._listener.address[1])
        self._card = ",".join([keys.public.hex(), port, *addresses[:_MOST_ADDRESSES]])

    def open(self, board: Board) -> None:
        self._board = board
        board.post(self._card)

    async def receive(self, seconds: float | None = None) -> tuple[int, FollowerMessage] | None:
        """Returns a rank and its message, or None after that many seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._inbox.get()
        return None

    def send(self, rank: int, message: LeaderMessage) -> None:
        if link := self._links.get(rank):
            link.send(message)
            link.flush()  # This rank may be about to discover its hardware, which blocks.

    def is_connected(self, rank: int) -> bool:
        return rank in self._links and self._links[rank].probe()

    def close(self) -> None:
        self._listener.close(_LAST_WORDS_SECONDS)

    def _admit(self, key: bytes) -> bool:
        if self._board and key.hex() not in self._ranks:
            for rank in self._followers:
                if rank not in self._links and (card := self._board.read(rank)):
                    self._ranks[card] = rank
        return key.hex() in self._ranks

    def _on_frame(self, link: Link, key: bytes, frame: bytes) -> None:
        rank = self._ranks[key.hex()]
        self._links[rank] = link
        try:
            for message, _ in read_frame(frame, _FROM_FOLLOWER):
                self._inbox.put_nowait((rank, message))
        except SkerryError as error:
            self._inbox.put_nowait((rank, Failed(f"{error}; install the same Skerry everywhere")))


class FollowerChannel:
    """Any other rank's end."""

    def __init__(self) -> None:
        keys = KeyPair.of(secrets.token_bytes(32))
        self.card = keys.public.hex()
        self._dialer = Dialer(keys)
        self._connection: Connection | None = None
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def dial(self, place: Place, board: Board, seconds: float) -> str:
        """Returns the address at which the first rank answered."""
        deadline, timeout, card = time.monotonic() + seconds, _FIRST_TRY_SECONDS, None
        while (left := deadline - time.monotonic()) > 0:
            if not (card := board.read(0) or card):
                # Ever more rarely, since thousands may be looking at one file server.
                await asyncio.sleep(min(_LOOK_SECONDS + (seconds - left) / 20, left))
            elif address := await self._try(card, min(timeout, left)):
                return address
            else:
                timeout *= 1.5
        if not card:
            raise AbsenceError([0], place.size, seconds, board.hint)
        _, port, *addresses = card.split(",")
        raise SkerryError(
            f"rank {place.rank} on {socket.gethostname()} could not reach rank 0 on port {port} "
            f"of {' or '.join(addresses)} within {seconds:g} s; ranks need TCP between their hosts"
        )

    async def messages(self) -> AsyncIterator[LeaderMessage]:
        """Yields the first rank's messages, until that rank is gone."""
        while (frame := await self._inbox.get()) is not None:
            for message, _ in read_frame(frame, _FROM_LEADER):
                yield message

    def send(self, message: FollowerMessage) -> None:
        if self._connection:
            self._connection.link.send(message)
            self._connection.link.flush()  # as for the first rank

    def close(self) -> None:
        if self._connection:
            self._connection.close(_LAST_WORDS_SECONDS)
        self._dialer.close()

    async def _try(self, card: str, seconds: float) -> str | None:
        """Calls all addresses. Only the right host can finish a handshake, on any network."""
        key, port, *addresses = card.split(",")
        calls: dict[asyncio.Future[None], tuple[Connection, str]] = {}
        try:
            for address in addresses:
                call = self._dialer.connect(
                    address, int(port), bytes.fromhex(key), self._inbox.put_nowait
                )
                calls[call.handshake] = call, address
                wait = seconds if len(calls) == len(addresses) else _HEAD_START_SECONDS
                done, _ = await asyncio.wait(calls, timeout=wait, return_when=FIRST_COMPLETED)
                if done:
                    self._connection, address = calls.pop(next(filter(done.__contains__, calls)))
                    self._connection.ended.add_done_callback(lambda _: self._inbox.put_nowait(None))
                    return address
            return None
        finally:
            for call, _ in calls.values():
                call.close()


def _own_addresses() -> list[str]:
    """Returns those of IPv4, if any. Loopback would mislead other hosts, so it comes last."""
    found = re.findall(r"-- (\S+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    if addresses := [each for each in dict.fromkeys(found) if not each.startswith("127.")]:
        return addresses
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        packed = [bytes.fromhex(address) for address, _, _, scope, *_ in rows if scope == "00"]
        addresses = [socket.inet_ntop(socket.AF_INET6, each) for each in packed]
    return addresses or ["127.0.0.1"]
