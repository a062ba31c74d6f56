"""A process that clears up after a rank, however the rank ends.

Shepherds and jobs are made to outlive their daemon, which is wrong once an allocation is over. The
reaper is outside the rank's process tree and session, so it survives a launcher's SIGKILL.
"""

import json
import os
import shutil
import signal
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from skerry.api.client import address
from skerry.scheduler.node.shepherd import linux, protocol

_TIMEOUT = 10.0  # seconds; a process that is stuck in the kernel outlasts any wait
_Kind = Literal["group", "shepherds", "directory"]


class Reaper:
    """A rank's handle on its reaper. It forks, so make it before any thread."""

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

    def note(self, kind: _Kind, what: Path | int | None) -> None:
        """Name a process group to kill (None: no longer), a state directory, or one to remove."""
        with suppress(OSError):
            self._socket.sendall(json.dumps([kind, what], default=str).encode() + b"\n")

    def make_state_dir(self) -> Path:
        return self._make_dir("skerry-start-", Path(tempfile.gettempdir()).resolve())

    def make_runtime_dir(self) -> Path:
        return self._make_dir("start-", address.runtime_dir(room=len("/start-12345678")))

    def _make_dir(self, prefix: str, parent: Path) -> Path:
        directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self.note("directory", directory)
        return directory

    def close(self) -> None:
        """Have the reaper do its work now, and wait for that."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)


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
    states = [Path(what) for kind, what in notes if kind == "shepherds"]
    files = (file for state in states for file in state.glob(f"shepherd*/{protocol.ADDRESS_FILE}"))
    pids = [pid for file in files if (pid := _dismiss(file))]
    deadline = time.monotonic() + _TIMEOUT
    for pid in pids:
        while (found := linux.look_up(pid)) and not found.dead and time.monotonic() < deadline:
            time.sleep(0.005)
    for kind, what in notes:
        if kind == "directory":
            shutil.rmtree(what, ignore_errors=True)


def _dismiss(address_file: Path) -> int | None:
    """Claim none of a shepherd's jobs, so that it kills them and exits. Returns its pid."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as shepherd:
        found = json.loads(address_file.read_bytes())
        shepherd.settimeout(_TIMEOUT)
        shepherd.connect(found["sockets"][0])
        if protocol.peer_uid(shepherd) == os.geteuid():
            shepherd.sendall(protocol.REQUESTS.encode([protocol.Adopted()]))
            shepherd.shutdown(socket.SHUT_WR)
            with suppress(ConnectionError):
                while shepherd.recv(4096):
                    pass
            return int(found["pid"])
    return None
