"""Finding a shepherd, by its names or by its address file, or starting one."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.node.shepherd import home, protocol
from skerry.scheduler.node.shepherd.cleanup import tmpdir_mark

log = logging.getLogger(__name__)

# Imported under its bare name, so that nothing else of Skerry is loaded.
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from shepherd.main import main; main()"
_START_SECONDS = 30.0
_SILENT_SECONDS = 10.0  # after which a shepherd is said not to answer
_LONGEST_LINE = 1 << 28  # `Opened` names every part


class Place(NamedTuple):
    """Where a shepherd is to live."""

    directory: Path
    runtime_dir: Path
    contains: bool
    lineage: str


class Handshake(NamedTuple):
    """What a shepherd said of itself when it was last connected to."""

    pid: int = 0
    revision: int = protocol.REVISION
    opened: protocol.Opened = protocol.Opened((), False, {})
    parts: frozenset[PartKey] = frozenset()

    @property
    def is_outdated(self) -> bool:
        return self.revision < protocol.REVISION


Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter, Handshake]
OnSilence = Callable[[int], None]  # gets the shepherd's pid


class ShepherdError(SkerryError):
    """No shepherd can be had."""


class BusyError(ShepherdError):
    """The shepherd serves another daemon."""

    def __init__(self, directory: Path, pid: int) -> None:
        super().__init__(
            f"process {pid} still runs jobs from an earlier {directory.parent}; stop it first"
        )
        self.pid = pid


def silence_of(pid: int) -> str:
    return f"its shepherd, process {pid}, does not answer; it may be stopped, or its disk may hang"


async def reach_shepherd(place: Place, on_silence: OnSilence) -> Connection:
    """Connect to the place's shepherd, and start one if need be. Raises ShepherdError."""
    if connection := await _find(place, on_silence):
        return connection
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        await asyncio.to_thread(_start, place.directory, place.runtime_dir)
        if connection := await _find(place, on_silence):
            return connection
        await asyncio.sleep(0.1)  # one that is about to exit still holds the lock
    where = _address(place.directory)
    raise ShepherdError(
        f"{place.directory} is held by a shepherd that does not answer (process {where.get('pid')} "
        f"on {where.get('host')}); start the daemon there, or end that process and its jobs"
    )


async def _find(place: Place, on_silence: OnSilence) -> Connection | None:
    for address in home.named(home.directory_prefix(place.directory), home.listening()):
        if connection := await connect(address, place, on_silence):
            return connection
    for address in _address(place.directory).get("sockets", ()):
        try:
            if connection := await connect(address, place, on_silence):
                return connection
        except BusyError:  # The directory is a copy, and needs a shepherd of its own.
            break
    return None


def _address(directory: Path) -> protocol.Address:
    try:
        address: protocol.Address = json.loads((directory / protocol.ADDRESS_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return address if isinstance(address, dict) else {}


async def connect(address: str, place: Place, on_silence: OnSilence) -> Connection | None:
    """Connect to the shepherd there, and move it to the place. Raises BusyError if it is taken.

    One that does not answer is awaited for ever: it may have jobs, so no other must take its place.
    """
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    # Anyone may take a shepherd's name, and launches hold users' secrets.
    if peer.connect_ex(address) or protocol.peer_uid(peer) != os.geteuid():
        peer.close()
        return None
    pid = protocol.peer_pid(peer)
    reader, writer = await asyncio.open_unix_connection(sock=peer, limit=_LONGEST_LINE)
    handshake = None
    alarm = asyncio.get_running_loop().call_later(_SILENT_SECONDS, on_silence, pid)
    try:
        handshake = await _shake_hands(reader, writer, place, pid)
    finally:
        alarm.cancel()
        if not handshake:
            writer.close()
    return handshake and (reader, writer, handshake)


async def _shake_hands(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, place: Place, pid: int
) -> Handshake | None:
    """Return None if the shepherd hangs up."""
    match await _read_line(reader):
        case None:
            return None
        case [protocol.Hello(protocol.VERSION, revision)]:
            pass
        case [protocol.Busy(daemon)]:
            raise BusyError(place.directory, daemon)
        case other:
            theirs = other[0].version if other and isinstance(other[0], protocol.Hello) else "?"
            raise ShepherdError(
                f"the running shepherd speaks protocol {theirs}, and this Skerry "
                f"{protocol.VERSION}; it exits when its jobs have ended"
            )
    temporary = tempfile.gettempdir()
    mark = tmpdir_mark(temporary, str(place.directory.parent))
    request = protocol.Open(place.contains, str(place.directory), place.lineage, temporary, mark)
    writer.write(protocol.json_line(protocol.dump_for(revision, [request])))
    while (replies := await _read_line(reader)) is not None:
        for reply in replies:  # An answer to the last daemon may come first.
            if isinstance(reply, protocol.Opened):
                return Handshake(pid, revision, reply, frozenset(map(PartKey._make, reply.keys)))
            if isinstance(reply, protocol.Unknown | protocol.Rejected):
                raise ShepherdError(f"the running shepherd and this Skerry differ on {reply.what}")
    return None


async def _read_line(
    reader: asyncio.StreamReader,
) -> list[protocol.Reply | protocol.Unknown] | None:
    try:
        line = await reader.readline()
    except ConnectionError:
        return None
    return protocol.REPLIES.decode(line, bytearray()) if line.endswith(b"\n") else None


def _start(directory: Path, runtime_dir: Path) -> None:
    """Start a shepherd. Returns when it listens, or has found that another holds the lock."""
    isolated = [sys.executable, "-I", "-S", "-X", "utf8"]
    # A Python from a cluster's module system may not load without it.
    environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    with Path(os.devnull).open("rb") as nothing:
        done = subprocess.run(
            [*isolated, "-c", _BOOT, Path(__file__).parent, directory, runtime_dir],
            cwd="/",
            env=environment,
            stdin=nothing,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode or protocol.REFUSAL in said:
        raise ShepherdError(said or f"{protocol.REFUSAL}it exited with {done.returncode}")
    if said:
        log.warning("%s", said)
