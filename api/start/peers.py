"""The other ranks, as the first one sees them: gathered, given their nodes, and dismissed."""

import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import NamedTuple, TypeVar

from skerry.api.start import channel, sharing
from skerry.api.start.channel import FollowerMessage, LeaderChannel
from skerry.api.start.rendezvous import AbsenceError, open_board
from skerry.api.start.request import Request
from skerry.api.start.sharing import Offer
from skerry.api.text import say
from skerry.jobspec import idset
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.listing import inventory_from
from skerry.scheduler.model.inventory import Inventory

_PING_SECONDS = 0.5
_FAREWELL_SECONDS = 15.0

_M = TypeVar("_M", channel.Hello, channel.Offered)


class Member(NamedTuple):
    rank: int  # the launcher's
    name: str  # of its node
    inventory: Inventory


class Crew:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._size = request.place.size
        self.deadline = time.monotonic() + request.join_timeout
        self.hosts = {0: socket.gethostname()}
        self.members: list[Member] = []  # those with a node, from the first rank on
        self._unread: list[tuple[int, FollowerMessage]] = []  # of ranks that are ahead of others
        self.join_secret = secrets.token_urlsafe(32)
        self._has_dismissed = False
        self.channel = LeaderChannel(request.place, request.settings.agents)

    async def call(self) -> None:
        """Returns when every rank is connected."""
        request = self._request
        with closing(open_board(request.place, request.rendezvous, request.join_timeout)) as board:
            self.channel.open(board)
            await self._gather(channel.Hello, range(1, self._size), board.hint)

    async def survey(self, own: Offer) -> None:
        offers = {0: own.inventory} | await self._offers(range(1, self._size))
        if len(own.site.cluster.nodes) > 1 or (own.site.rehearsal and not own.settings.topology):
            raise SkerryError(
                "under a launcher each rank is one node; rehearse a whole cluster without one"
            )
        if own.site.rehearsal:
            self.members = [Member(rank, f"node{rank}", offers[rank]) for rank in sorted(offers)]
            return
        shares = self._divide({rank: offer for rank, offer in offers.items() if offer.cores})
        others = [rank for rank, share in shares.items() if rank and share.cpus]
        for rank in others:
            self.channel.send(rank, channel.Narrow(shares[rank]))
        if 0 in shares:
            own.narrow_to(shares[0])
        offers |= {0: own.inventory} | await self._offers(others)
        ranks = [rank for rank in sorted(offers) if rank not in shares or shares[rank].cpus]
        names = _names({rank: self.hosts[rank] for rank in ranks} | {0: own.name})
        self.members = [Member(rank, names[rank], offers[rank]) for rank in ranks]

    def invite(self, port: int) -> None:
        for member in self.members[1:]:
            self.channel.send(member.rank, channel.Join(member.name, port, self.join_secret))

    def check_on(self, ranks: Collection[int]) -> None:
        if gone := [rank for rank in ranks if not self.channel.is_connected(rank)]:
            raise SkerryError(f"{self.describe(gone)} exited before the instance was complete")

    async def ending(self) -> tuple[int, int]:
        """A rank that was told to stop, and the signal. A rank's failure is raised."""
        while True:
            match await self._receive(None):
                case rank, channel.Ending(number):
                    return rank, number

    async def dismiss(self) -> None:
        """Returns when all have left, or the time is up."""
        if self._has_dismissed:
            return
        self._has_dismissed = True
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for rank in range(1, self._size):
            self.channel.send(rank, channel.Leave())
        staying = set(filter(self.channel.is_connected, range(1, self._size)))
        while staying and time.monotonic() < deadline:
            if not (heard := await self.channel.receive(_PING_SECONDS)):
                staying = set(filter(self.channel.is_connected, staying))
            elif isinstance(heard[1], channel.Left):
                staying.discard(heard[0])
        if staying:
            say(f"no farewell came from {self.describe(staying)}")

    def close(self) -> None:
        self.channel.close()

    def absence(self, ranks: Collection[int], hint: str = "") -> AbsenceError:
        return AbsenceError(ranks, self._size, self._request.join_timeout, hint)

    def describe(self, ranks: Collection[int]) -> str:
        if len(ranks) > 1:
            return f"ranks {idset.encode(ranks)}"
        return f"rank {min(ranks)} on {self.hosts.get(min(ranks), 'its host')}"

    def _divide(self, offers: Mapping[int, Inventory]) -> dict[int, sharing.Share]:
        by_host: dict[str, dict[int, Inventory]] = defaultdict(dict)
        for rank, inventory in offers.items():
            by_host[self.hosts[rank]][rank] = inventory
        shared = [grants for grants in by_host.values() if len(grants) > 1]
        return {rank: share for grants in shared for rank, share in sharing.divide(grants).items()}

    async def _offers(self, ranks: Collection[int]) -> dict[int, Inventory]:
        offers = await self._gather(channel.Offered, ranks)
        return {rank: inventory_from(offer.inventory) for rank, offer in offers.items()}

    async def _gather(
        self, kind: type[_M], ranks: Collection[int], hint: str = ""
    ) -> dict[int, _M]:
        """Returns one message of that kind from each. A quick rank's next one is kept for later."""
        gathered = {rank: each for rank, each in self._unread if isinstance(each, kind)}
        self._unread = []
        while len(gathered) < len(ranks):
            if heard := await self._receive(_PING_SECONDS):
                rank, message = heard
                if isinstance(message, kind):
                    gathered[rank] = message
                elif isinstance(message, channel.Ending):
                    raise SkerryError(f"{self.describe([rank])} was told to stop")
                else:
                    self._unread.append(heard)
                continue
            missing = [rank for rank in ranks if rank not in gathered]
            if time.monotonic() > self.deadline:
                raise self.absence(missing, hint)
            if kind is not channel.Hello:
                self.check_on(missing)
        return gathered

    async def _receive(self, seconds: float | None) -> tuple[int, FollowerMessage] | None:
        match heard := await self.channel.receive(seconds):
            case rank, channel.Failed(why):
                raise SkerryError(f"{self.describe([rank])}: {why}")
            case rank, channel.Hello(host):
                self.hosts[rank] = host
        return heard


def _names(hosts: Mapping[int, str]) -> dict[int, str]:
    """The first rank on a host has the host's name."""
    short = {rank: host.partition(".")[0] for rank, host in hosts.items()}
    firsts = {name: rank for rank, name in reversed(short.items())}
    return {
        rank: name if firsts[name] == rank else f"{name}-rank{rank}" for rank, name in short.items()
    }
