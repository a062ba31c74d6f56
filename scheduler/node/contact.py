"""Finding the shepherd of a state directory, or starting one."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd import protocol

log = logging.getLogger(__name__)

# Imported under its bare name, so that nothing else of Skerry is loaded.
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from shepherd.main import main; main()"
_PATIENCE = 30.0  # seconds

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ShepherdError(SkerryError):
    pass


async def reach_shepherd(directory: Path, runtime_dir: Path) -> Connection:
    deadline = time.monotonic() + _PATIENCE
    connection = await _connect(directory)
    while not connection and time.monotonic() < deadline:
        await asyncio.to_thread(_start, directory, runtime_dir)
        connection = await _connect(directory)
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


async def _connect(directory: Path) -> Connection | None:
    for address in _address(directory).get("sockets", ()):
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # Anyone may take a dead shepherd's name, and launches hold users' secrets.
        if peer.connect_ex(address) or protocol.peer_uid(peer) != os.geteuid():
            peer.close()
            continue
        reader, writer = await asyncio.open_unix_connection(sock=peer)
        greeted = False
        try:
            greeted = await _is_greeted(reader)
        finally:
            if not greeted:
                writer.close()
        if greeted:
            return reader, writer
    return None


async def _is_greeted(reader: asyncio.StreamReader) -> bool:
    try:
        hello = await asyncio.wait_for(reader.readline(), _PATIENCE)
    except OSError:
        return False
    if hello and (version := json.loads(hello)[0][1]) != protocol.VERSION:
        raise ShepherdError(
            f"the running shepherd speaks protocol {version}, and this Skerry {protocol.VERSION}; "
            "it exits when its jobs have ended"
        )
    return bool(hello)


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
