"""Where ranks find each other: in the launcher's PMI store, or in a shared directory.

Each rank posts one card. Cards hold public keys and addresses, so they need not be secret.
"""

import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from skerry.api.start.launchers import Request, World
from skerry.jobspec import idset
from skerry.jobspec.errors import SkerryError

_LOOK_SECONDS = 0.2
_ANSWER_SECONDS = 60.0  # for what a PMI server can answer without the other ranks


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
        self._socket.settimeout(_ANSWER_SECONDS)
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
        self._socket.settimeout(_ANSWER_SECONDS)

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
        self._socket.settimeout(_LOOK_SECONDS)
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
