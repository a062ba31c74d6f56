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
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd import names, protocol, tmpdir

log = logging.getLogger(__name__)

# Imported under its bare name, so that nothing else of Skerry is loaded.
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from shepherd.main import main; main()"
_PATIENCE = 30.0  # seconds
_SILENCE = 10.0  # after which a shepherd is said not to answer
_LONGEST_LINE = 1 << 28  # an introduction names every part


class Place(NamedTuple):
    """Where a shepherd is to live."""

    directory: Path
    runtime_dir: Path
    contains: bool
    lineage: str


class Introduction(NamedTuple):
    pid: int
    parts: frozenset[protocol.Key]
    running: frozenset[protocol.Key]  # those of them that have not ended
    former_state: str  # where it kept their output
    doubts: bool  # whether others may have started too
    abilities: protocol.Abilities
    revision: int
    has_instances: bool  # whether it holds the cgroup of one

    def claim_to(self, parts: Iterable[protocol.Key]) -> tuple[bool, bool]:
        """The greatest claim is that of the shepherd that should be asked about them."""
        return not self.parts.isdisjoint(parts), self.doubts


Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter, Introduction]
OnSilence = Callable[[int], None]  # gets the shepherd's pid


class ShepherdError(SkerryError):
    pass


class BusyError(ShepherdError):
    def __init__(self, directory: Path, pid: int) -> None:
        super().__init__(
            f"process {pid} still runs jobs from an earlier {directory.parent}; stop it first"
        )
        self.pid = pid


def silence_of(pid: int) -> str:
    return f"its shepherd, process {pid}, does not answer; it may be stopped, or its disk may hang"


async def reach_shepherd(place: Place, on_silence: OnSilence) -> Connection:
    connection = await _find(place, on_silence)
    deadline = time.monotonic() + _PATIENCE
    while not connection and time.monotonic() < deadline:
        await asyncio.to_thread(_start, place.directory, place.runtime_dir)
        connection = await _find(place, on_silence)
        if not connection:
            await asyncio.sleep(0.1)  # one that is about to exit still holds the lock
    if not connection:
        where = _address(place.directory)
        raise ShepherdError(
            f"{place.directory} is held by a shepherd that does not answer (process "
            f"{where.get('pid')} on {where.get('host')}); start the daemon there, or end that "
            "process and its jobs"
        )
    return connection


async def _find(place: Place, on_silence: OnSilence) -> Connection | None:
    for address in names.among(names.listening(), names.of_directory(place.directory)):
        if connection := await connect(address, place, on_silence):
            return connection
    for address in _address(place.directory).get("sockets", ()):
        try:
            if connection := await connect(address, place, on_silence):
                return connection
        except BusyError:  # The directory is a copy, and needs a shepherd of its own.
            break
    return None


def _address(directory: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((directory / protocol.ADDRESS_FILE).read_bytes()))
    except (OSError, ValueError):
        return {}


async def connect(address: str, place: Place, on_silence: OnSilence) -> Connection | None:
    """The shepherd there moves to the place. Raises BusyError if it serves another.

    One that does not answer is awaited for ever: it may have jobs, so no other must take its place.
    """
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    # Anyone may take a shepherd's name, and launches hold users' secrets.
    if peer.connect_ex(address) or protocol.peer_uid(peer) != os.geteuid():
        peer.close()
        return None
    pid = protocol.peer_pid(peer)
    reader, writer = await asyncio.open_unix_connection(sock=peer, limit=_LONGEST_LINE)
    introduction = None
    alarm = asyncio.get_running_loop().call_later(_SILENCE, on_silence, pid)
    try:
        if (revision := await _greeting(reader, place)) is not None:
            temporary = tempfile.gettempdir()
            mark = tmpdir.mark(temporary, place.directory.parent)
            settle = ["settle", str(place.directory), place.lineage, temporary, mark]
            writer.write(protocol.encode([settle, ["open", place.contains]]))
            introduction = await _introduction(reader, pid, revision)
    finally:
        alarm.cancel()
        if not introduction:
            writer.close()
    return introduction and (reader, writer, introduction)


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    try:
        line = await reader.readline()
    except ConnectionError:
        return b""
    return line if line.endswith(b"\n") else b""


async def _introduction(
    reader: asyncio.StreamReader, pid: int, revision: int
) -> Introduction | None:
    if not (line := await _read_line(reader)):
        return None
    # An answer to the last daemon may come first.
    for kind, *details in json.loads(line):
        if kind == "opened":
            keys, doubts, abilities, *more = details
            running, former, nests = more or (keys, "", False)  # from revision 2 on
            parts, running = (frozenset(map(tuple, each)) for each in (keys, running))
            return Introduction(pid, parts, running, former, doubts, abilities, revision, nests)
    return await _introduction(reader, pid, revision)


async def _greeting(reader: asyncio.StreamReader, place: Place) -> int | None:
    """The shepherd's revision, or None if it hangs up."""
    if not (hello := await _read_line(reader)):
        return None
    kind, version, *revision = json.loads(hello)[0]
    if kind == "busy":
        raise BusyError(place.directory, pid=version)
    if version != protocol.VERSION:
        raise ShepherdError(
            f"the running shepherd speaks protocol {version}, and this Skerry {protocol.VERSION}; "
            "it exits when its jobs have ended"
        )
    return int(revision[0]) if revision else 0


def _start(directory: Path, runtime_dir: Path) -> None:
    """Returns when a shepherd is listening, or has found that another holds the lock."""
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
