"""Finding the shepherd of a state directory, or starting one."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd import protocol

log = logging.getLogger(__name__)

# Imported under its bare name, so that nothing else of Skerry is loaded.
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from shepherd.main import main; main()"
_PATIENCE = 30.0  # seconds
_LONGEST_LINE = 1 << 28  # an introduction names every part


class Introduction(NamedTuple):
    parts: frozenset[protocol.Key]
    doubts: bool  # whether others may have started too
    abilities: protocol.Abilities
    revision: int

    def claim_to(self, parts: Iterable[protocol.Key]) -> tuple[bool, bool]:
        """The greatest claim is that of the shepherd that should be asked about them."""
        return not self.parts.isdisjoint(parts), self.doubts


Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter, Introduction]


class ShepherdError(SkerryError):
    pass


async def reach_shepherd(directory: Path, runtime_dir: Path, contain: bool) -> Connection:
    deadline = time.monotonic() + _PATIENCE
    connection = await _connect(directory, contain)
    while not connection and time.monotonic() < deadline:
        await asyncio.to_thread(_start, directory, runtime_dir)
        connection = await _connect(directory, contain)
        if not connection:
            await asyncio.sleep(0.1)  # one that is about to exit still holds the lock
    if not connection:
        where = _address(directory)
        raise ShepherdError(
            f"{directory} is held by a shepherd that does not answer (process {where.get('pid')} "
            f"on {where.get('host')}); start the daemon there, or end that process and its jobs"
        )
    return connection


def _address(directory: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((directory / protocol.ADDRESS_FILE).read_bytes()))
    except (OSError, ValueError):
        return {}


async def _connect(directory: Path, contain: bool) -> Connection | None:
    for address in _address(directory).get("sockets", ()):
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # Anyone may take a dead shepherd's name, and launches hold users' secrets.
        if peer.connect_ex(address) or protocol.peer_uid(peer) != os.geteuid():
            peer.close()
            continue
        reader, writer = await asyncio.open_unix_connection(sock=peer, limit=_LONGEST_LINE)
        introduction = None
        try:
            if (revision := await _greeting(reader)) is not None:
                writer.write(protocol.encode([["open", contain]]))
                introduction = await _introduction(reader, revision)
        finally:
            if not introduction:
                writer.close()
        if introduction:
            return reader, writer, introduction
    return None


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    try:
        line = await asyncio.wait_for(reader.readline(), _PATIENCE)
    except OSError:
        return b""
    return line if line.endswith(b"\n") else b""


async def _introduction(reader: asyncio.StreamReader, revision: int) -> Introduction | None:
    if not (line := await _read_line(reader)):
        return None
    # An answer to the last daemon may come first.
    for kind, *details in json.loads(line):
        if kind == "opened":
            keys, doubts, abilities = details
            return Introduction(frozenset(map(tuple, keys)), doubts, abilities, revision)
    return await _introduction(reader, revision)


async def _greeting(reader: asyncio.StreamReader) -> int | None:
    """The shepherd's revision, or None if it says nothing."""
    if not (hello := await _read_line(reader)):
        return None
    _, version, *revision = json.loads(hello)[0]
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
