"""How ranks find each other, and what the leader and its followers say on their connections.

Each rank posts one card, in the launcher's PMI store or in a shared directory. Cards hold public
keys and addresses, so they need not be secret. Both ends of a connection prove the keys on their
cards, so the join secret may cross it.
"""

import asyncio
import os
import re
import secrets
import socket
import time
from asyncio import FIRST_COMPLETED
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Container, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from msgspec.json import Decoder

from skerry.api.start.launchers import Request, World
from skerry.api.start.offer import Offer, Portion, divide
from skerry.api.text import say
from skerry.jobspec import idset
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import inventory_from
from skerry.scheduler.fleet.link import Connection, Link, Message, read_frame
from skerry.scheduler.fleet.transport import Dialer, KeyPair, Listener
from skerry.scheduler.model.inventory import Inventory

_ROLL_SECONDS = 0.2
_PMI_SECONDS = 60.0  # for what a PMI server can answer without the other ranks
_MOST_ADDRESSES = 16  # a card must fit in a PMI value
_WILDCARDS = "0.0.0.0", "::"
_LOOK_SECONDS = 0.05
_HEAD_START_SECONDS = 0.1  # of each address before the next, so that ranks choose alike
_FIRST_TRY_SECONDS = 1.0
_LINGER_SECONDS = 2.0
_PING_SECONDS = 0.5
_LEAVE_SECONDS = 15.0


class AbsenceError(SkerryError):
    """Some ranks have not joined in time."""

    def __init__(self, ranks: Collection[int], size: int, seconds: float, hint: str = "") -> None:
        which = f"rank{'s' if len(ranks) > 1 else ''} {idset.encode(ranks)}" if ranks else "some"
        super().__init__(
            f"{which} of {size} did not join within {seconds:g} s (--join-timeout); every rank "
            f"must run skerry start, unless it is given --alone{hint}"
        )


class FileRendezvous:
    """A directory with a file for each rank. A card may be stale: read it again if it fails."""

    def __init__(self, rank: int, parent: Path, name: str) -> None:
        self._directory = parent / quote(name, safe="@", errors="replace")
        self._own = self._directory / str(rank)
        self.hint = (
            f". The ranks meet in {parent}, which all hosts must share; name another directory "
            "with --rendezvous or, under Slurm, use srun --mpi=pmi2"
        )

    def post(self, card: str) -> None:
        fresh = self._own.with_suffix(".new")
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            fresh.unlink(missing_ok=True)
            fresh.touch(0o600, exist_ok=False)
            fresh.write_text(card)
            fresh.replace(self._own)
        except OSError as error:
            raise SkerryError(f"cannot write {fresh}: {error.strerror}{self.hint}") from None

    def read(self, rank: int) -> str | None:
        with suppress(OSError):
            # NFS remembers for a minute that a file was missing, unless its directory is opened.
            os.close(os.open(self._directory, os.O_RDONLY))
            with (self._directory / str(rank)).open() as card:
                if os.fstat(card.fileno()).st_uid == os.geteuid():
                    return card.read()
        return None

    def close(self) -> None:
        with suppress(OSError):
            self._own.unlink()
            self._directory.rmdir()


class PmiRendezvous:
    """A client of the PMI-1 wire protocol."""

    hint = ""

    def __init__(self, world: World, directory: Path, seconds: float) -> None:
        assert world.pmi_fd is not None
        self._world, self._directory, self._seconds = world, directory, seconds
        self._socket = socket.socket(fileno=world.pmi_fd)
        self._socket.settimeout(_PMI_SECONDS)
        self._ask("init pmi_version=1 pmi_subversion=1")
        self._store = self._ask("get_my_kvsname")["kvsname"]
        self._is_stuck = False

    def post(self, card: str) -> None:
        """Return once every rank has posted."""
        self._ask(f"put kvsname={self._store} key=skerry-{self._world.rank} value={card}")
        self._socket.settimeout(self._seconds / 2)
        self._is_stuck = True
        try:
            self._ask("barrier_in")
        except TimeoutError:
            self._wait_or_name_absent(self._seconds / 2)
        self._is_stuck = False
        self._socket.settimeout(_PMI_SECONDS)

    def read(self, rank: int) -> str | None:
        return self._ask(f"get kvsname={self._store} key=skerry-{rank}")["value"]

    def close(self) -> None:
        if self._is_stuck:
            self._socket.detach()  # If it closed now, mpiexec would kill us before we said why.
            return
        with self._socket, suppress(OSError):
            self._ask("finalize")

    def _wait_or_name_absent(self, seconds: float) -> None:
        """Wait on at the barrier. That does not say for whom, so those who wait post a file."""
        rank, size = self._world.rank, self._world.size
        waiting = FileRendezvous(rank, self._directory, f"roll-{self._world.id or self._store}")
        absent = set(range(size))
        deadline = time.monotonic() + seconds
        self._socket.settimeout(_ROLL_SECONDS)
        try:
            with suppress(SkerryError):
                waiting.post("here")
            while True:
                with suppress(TimeoutError):
                    self._reply()
                    return
                absent = {other for other in absent if not waiting.read(other)}
                if time.monotonic() > deadline:
                    break
        finally:
            waiting.close()
        hint = f". Hosts that do not share {self._directory} are counted as absent"
        raise AbsenceError(() if rank in absent else absent, size, self._seconds, hint)

    def _ask(self, request: str) -> dict[str, str]:
        self._socket.sendall(f"cmd={request}\n".encode())
        return self._reply()

    def _reply(self) -> dict[str, str]:
        line = b""
        while not line.endswith(b"\n"):
            if not (chunk := self._socket.recv(4096)):
                raise ConnectionError("the launcher closed its PMI socket")
            line += chunk
        text = line.decode(errors="replace")
        fields = dict(word.partition("=")[::2] for word in text.split())
        if fields.get("rc", "0") != "0":
            raise ConnectionError(f"the launcher's PMI server answered {text.strip()!r:.200}")
        return fields


Rendezvous = FileRendezvous | PmiRendezvous  # Its `hint` says why else a rank may be absent.


def open_rendezvous(request: Request) -> Rendezvous:
    """Return the launcher's PMI store if that answers, and otherwise a shared directory."""
    world = request.world
    directory = request.rendezvous_dir or Path.home() / ".cache" / "skerry" / "rendezvous"
    if world.pmi_fd is not None:
        with suppress(OSError):
            return PmiRendezvous(world, directory, request.join_timeout)
    if world.id is not None:
        return FileRendezvous(world.rank, directory, world.id)
    if world.pmi_fd is not None:
        raise SkerryError(
            "the launcher's PMI server does not answer; it serves only one program "
            "of each launch, so call the launcher again for each skerry start"
        )
    raise SkerryError(
        f"this is rank {world.rank} of {world.size}, but the launcher offers neither PMI-1 "
        "nor an id by which the ranks could find each other; pass --alone to do without them"
    )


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
    """The follower is on one host with others, and is to offer only this."""

    to: Portion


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
    """The leader's end. `agents` is where the user wants the hub, if not on every interface."""

    def __init__(self, world: World, agents: tuple[str, int] | None) -> None:
        self._followers = range(1, world.size)
        self._ranks: dict[str, int] = {}  # by card
        self._links: dict[int, Link] = {}
        self._inbox: asyncio.Queue[tuple[int, FollowerMessage]] = asyncio.Queue()
        self._rendezvous: Rendezvous | None = None
        addresses = [agents[0]] if agents and agents[0] not in _WILDCARDS else _own_addresses()
        everywhere = _WILDCARDS[":" in addresses[0]], 0
        self.agents = agents or everywhere
        keys = KeyPair.of(secrets.token_bytes(32))
        self._listener = Listener(everywhere, keys, self._admit, self._on_frame)
        port = str(self._listener.address[1])
        self._card = ",".join([keys.public.hex(), port, *addresses[:_MOST_ADDRESSES]])

    def open(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        rendezvous.post(self._card)

    async def receive(self, seconds: float | None = None) -> tuple[int, FollowerMessage] | None:
        """Return a rank and its message, or None after that many seconds."""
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
        self._listener.close(_LINGER_SECONDS)

    def _admit(self, key: bytes) -> bool:
        if self._rendezvous and key.hex() not in self._ranks:
            for rank in self._followers:
                if rank not in self._links and (card := self._rendezvous.read(rank)):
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
    """A follower's end."""

    def __init__(self) -> None:
        keys = KeyPair.of(secrets.token_bytes(32))
        self.card = keys.public.hex()
        self._dialer = Dialer(keys)
        self._connection: Connection | None = None
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def dial(self, world: World, rendezvous: Rendezvous, seconds: float) -> str:
        """Return the address at which the leader answered."""
        deadline, timeout, card = time.monotonic() + seconds, _FIRST_TRY_SECONDS, None
        while (left := deadline - time.monotonic()) > 0:
            if not (card := rendezvous.read(0) or card):
                # Ever more rarely, since thousands may be looking at one file server.
                await asyncio.sleep(min(_LOOK_SECONDS + (seconds - left) / 20, left))
            elif address := await self._try(card, min(timeout, left)):
                return address
            else:
                timeout *= 1.5
        if not card:
            raise AbsenceError([0], world.size, seconds, rendezvous.hint)
        _, port, *addresses = card.split(",")
        raise SkerryError(
            f"rank {world.rank} on {socket.gethostname()} could not reach rank 0 on port {port} "
            f"of {' or '.join(addresses)} within {seconds:g} s; ranks need TCP between their hosts"
        )

    async def messages(self) -> AsyncIterator[LeaderMessage]:
        """Yield the leader's messages, until that rank is gone."""
        while (frame := await self._inbox.get()) is not None:
            for message, _ in read_frame(frame, _FROM_LEADER):
                yield message

    def send(self, message: FollowerMessage) -> None:
        if self._connection:
            self._connection.link.send(message)
            self._connection.link.flush()  # as for the leader

    def close(self) -> None:
        if self._connection:
            self._connection.close(_LINGER_SECONDS)
        self._dialer.close()

    async def _try(self, card: str, seconds: float) -> str | None:
        """Call all addresses. Only the right host can finish a handshake, on any network."""
        key, port, *addresses = card.split(",")
        receive = self._inbox.put_nowait
        calls: dict[asyncio.Future[None], tuple[Connection, str]] = {}
        try:
            for address in addresses:
                call = self._dialer.connect(address, int(port), bytes.fromhex(key), receive)
                calls[call.handshake] = call, address
                wait = seconds if len(calls) == len(addresses) else _HEAD_START_SECONDS
                done, _ = await asyncio.wait(calls, timeout=wait, return_when=FIRST_COMPLETED)
                if done:
                    self._connection, address = calls.pop(next(filter(done.__contains__, calls)))
                    self._connection.ended.add_done_callback(lambda _: receive(None))
                    return address
            return None
        finally:
            for call, _ in calls.values():
                call.close()


def _own_addresses() -> list[str]:
    """Return those of IPv4, if any. Loopback would mislead other hosts, so it comes last."""
    found = re.findall(r"-- (\S+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    if addresses := [each for each in dict.fromkeys(found) if not each.startswith("127.")]:
        return addresses
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        packed = [bytes.fromhex(address) for address, _, _, scope, *_ in rows if scope == "00"]
        addresses = [socket.inet_ntop(socket.AF_INET6, each) for each in packed]
    return addresses or ["127.0.0.1"]


_M = TypeVar("_M", Hello, Offered)


class Peers:
    """The leader's view of all ranks: it gathers them, gives them nodes, and dismisses them."""

    def __init__(self, request: Request, channel: LeaderChannel) -> None:
        self._request, self._channel = request, channel
        self._followers = range(1, request.world.size)
        self._deadline = time.monotonic() + request.join_timeout
        self.hosts = {0: socket.gethostname()}
        self.nodes: dict[int, tuple[str, Inventory]] = {}  # with their names, in order of rank
        self.agents, self.join_secret = channel.agents, secrets.token_urlsafe(32)
        self._unread: list[tuple[int, FollowerMessage]] = []  # of ranks that are ahead of others
        self._has_dismissed = False

    async def connect(self) -> None:
        """Return when every rank is connected."""
        with closing(open_rendezvous(self._request)) as rendezvous:
            self._channel.open(rendezvous)
            await self._gather(Hello, self._followers, rendezvous.hint)

    async def collect_offers(self, own: Offer) -> None:
        """Find each rank's node, and divide the hosts that have several ranks."""
        offers = {0: own.inventory} | await self._offers(self._followers)
        rehearsal = own.machines.rehearsal
        if len(own.machines.cluster.nodes) > 1 or (rehearsal and not own.settings.topology):
            raise SkerryError(
                "under a launcher each rank is one node; rehearse a whole cluster without one"
            )
        if rehearsal:
            self.nodes = {rank: (f"node{rank}", offers[rank]) for rank in sorted(offers)}
            return
        portions = self._divide({rank: offer for rank, offer in offers.items() if offer.cores})
        others = [rank for rank, portion in portions.items() if rank and portion.cpus]
        for rank in others:
            self._channel.send(rank, Narrow(portions[rank]))
        if 0 in portions:
            own.narrow_to(portions[0])
        offers |= {0: own.inventory} | await self._offers(others)
        ranks = [rank for rank in sorted(offers) if rank not in portions or portions[rank].cpus]
        names = _names({rank: self.hosts[rank] for rank in ranks} | {0: own.name})
        self.nodes = {rank: (names[rank], offers[rank]) for rank in ranks}

    def invite(self, port: int) -> None:
        for rank, (name, _) in [*self.nodes.items()][1:]:
            self._channel.send(rank, Join(name, port, self.join_secret))

    def check_late(self, down: Container[int]) -> None:
        """Raise SkerryError if a rank whose node is among those down has gone, or is too late."""
        late = [rank for node, rank in enumerate(self.nodes) if node in down]
        self._check_connected(late)
        if late and time.monotonic() > self._deadline:
            raise self._absence(late)

    def _check_connected(self, ranks: Collection[int]) -> None:
        if gone := [rank for rank in ranks if not self._channel.is_connected(rank)]:
            raise SkerryError(f"{self.describe(gone)} exited before the instance was complete")

    async def ending(self) -> tuple[int, int]:
        """Wait for a rank to get a signal, and return both. A rank's failure is raised."""
        while True:
            match await self._receive(None):
                case rank, Ending(number):
                    return rank, number

    async def dismiss(self) -> None:
        """Tell the followers to leave, and return when they have, or the time is up."""
        if self._has_dismissed:
            return
        self._has_dismissed = True
        deadline = time.monotonic() + _LEAVE_SECONDS
        for rank in self._followers:
            self._channel.send(rank, Leave())
        staying = set(filter(self._channel.is_connected, self._followers))
        while staying and time.monotonic() < deadline:
            if not (received := await self._channel.receive(_PING_SECONDS)):
                staying = set(filter(self._channel.is_connected, staying))
            elif isinstance(received[1], Left):
                staying.discard(received[0])
        if staying:
            say(f"no farewell came from {self.describe(staying)}")

    def _absence(self, ranks: Collection[int], hint: str = "") -> AbsenceError:
        return AbsenceError(ranks, self._request.world.size, self._request.join_timeout, hint)

    def describe(self, ranks: Collection[int]) -> str:
        if len(ranks) > 1:
            return f"ranks {idset.encode(ranks)}"
        return f"rank {min(ranks)} on {self.hosts.get(min(ranks), 'its host')}"

    def _divide(self, offers: Mapping[int, Inventory]) -> dict[int, Portion]:
        by_host: dict[str, dict[int, Inventory]] = defaultdict(dict)
        for rank, inventory in offers.items():
            by_host[self.hosts[rank]][rank] = inventory
        shared = [grants for grants in by_host.values() if len(grants) > 1]
        return {rank: portion for grants in shared for rank, portion in divide(grants).items()}

    async def _offers(self, ranks: Collection[int]) -> dict[int, Inventory]:
        offers = await self._gather(Offered, ranks)
        return {rank: inventory_from(offer.inventory) for rank, offer in offers.items()}

    async def _gather(
        self, kind: type[_M], ranks: Collection[int], hint: str = ""
    ) -> dict[int, _M]:
        """Return one message of that kind from each. A quick rank's next one is kept for later."""
        gathered = {rank: each for rank, each in self._unread if isinstance(each, kind)}
        self._unread = []
        while len(gathered) < len(ranks):
            if received := await self._receive(_PING_SECONDS):
                rank, message = received
                if isinstance(message, kind):
                    gathered[rank] = message
                elif isinstance(message, Ending):
                    raise SkerryError(f"{self.describe([rank])} was told to stop")
                else:
                    self._unread.append(received)
                continue
            missing = [rank for rank in ranks if rank not in gathered]
            if time.monotonic() > self._deadline:
                raise self._absence(missing, hint)
            if kind is not Hello:
                self._check_connected(missing)
        return gathered

    async def _receive(self, seconds: float | None) -> tuple[int, FollowerMessage] | None:
        match received := await self._channel.receive(seconds):
            case rank, Failed(why):
                raise SkerryError(f"{self.describe([rank])}: {why}")
            case rank, Hello(host):
                self.hosts[rank] = host
        return received


def _names(hosts: Mapping[int, str]) -> dict[int, str]:
    """Return each rank's node name, which for the first rank on a host is the host's."""
    short = {rank: host.partition(".")[0] for rank, host in hosts.items()}
    firsts = {name: rank for rank, name in reversed(short.items())}
    return {r: name if firsts[name] == r else f"{name}-rank{r}" for r, name in short.items()}
