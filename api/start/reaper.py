"""A process that clears up after a rank, however the rank ends.

Shepherds and jobs are made to outlive their daemon, which is wrong once an allocation is over. The
janitor is outside the rank's process tree and session, so it survives a launcher's SIGKILL.
"""

import json
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from skerry.api.client import address
from skerry.scheduler.node.shepherd import linux, protocol

Chore = Literal["group", "shepherds", "directory"]

_PATIENCE = 10.0  # seconds; a process that is stuck in the kernel outlasts any wait


class Janitor:
    """Make it before any thread. Leaving its context waits for its work."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        if child := os.fork():
            theirs.close()
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _serve(theirs)
        finally:
            os._exit(0)

    def note(self, chore: Chore, what: Path | int | None) -> None:
        """A process group to kill (None: no longer), a state directory, or one to remove."""
        with suppress(OSError):
            self._socket.sendall(json.dumps([chore, what], default=str).encode() + b"\n")

    def finish(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()


def _serve(rank: socket.socket) -> None:
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)  # Slurm signals every process of a step
    # Output stays open, so that a launcher that waits for its end waits for this work too.
    os.closerange(3, rank.fileno())
    os.closerange(rank.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    notes = [json.loads(line) for line in rank.makefile("rb")]
    if group := dict(notes).get("group"):
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    states = [Path(what) for chore, what in notes if chore == "shepherds"]
    files = (file for state in states for file in state.glob(f"shepherd*/{protocol.ADDRESS_FILE}"))
    _wait_for([pid for file in files if (pid := _dismiss(file))])
    for chore, what in notes:
        if chore == "directory":
            shutil.rmtree(what, ignore_errors=True)


def _dismiss(address_file: Path) -> int | None:
    """A shepherd kills the jobs that its daemon does not claim, and exits when it has neither."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as shepherd:
        address = json.loads(address_file.read_bytes())
        shepherd.settimeout(_PATIENCE)
        shepherd.connect(address["sockets"][0])
        if protocol.peer_uid(shepherd) == os.geteuid():
            shepherd.sendall(protocol.REQUESTS.encode([protocol.Adopted()]))
            shepherd.shutdown(socket.SHUT_WR)
            with suppress(ConnectionError):
                while shepherd.recv(4096):
                    pass
            return int(address["pid"])
    return None


def _wait_for(pids: Iterable[int]) -> None:
    deadline = time.monotonic() + _PATIENCE
    for pid in pids:
        while (found := linux.look_up(pid)) and not found.dead and time.monotonic() < deadline:
            time.sleep(0.005)


def runtime_dir(janitor: Janitor) -> Path:
    return _make(janitor, "start-", address.runtime_dir(room=len("/start-12345678")))


def state_dir(janitor: Janitor) -> Path:
    return _make(janitor, "skerry-start-", Path(tempfile.gettempdir()).resolve())


def _make(janitor: Janitor, prefix: str, parent: Path) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    janitor.note("directory", directory)
    return directory
