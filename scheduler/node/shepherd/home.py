"""The shepherd's directory, and the names under which it listens.

The kernel keeps the names, so no cleaning loses them. A shepherd has one for its directory, and one
for its *lineage*: a word that stays the same for a node of a cluster, wherever its state is kept.
The rest of a name is random, so nobody can take it first.
"""

import contextlib
import errno
import fcntl
import os
import re
import socket
import zlib
from pathlib import Path

from .journal import Journal
from .linux import boot_id, is_at
from .protocol import ADDRESS_FILE, VERSION, Address, json_line


def directory_prefix(directory: Path) -> str:
    # Containers may share a network, and each have a directory of this name.
    namespace = Path("/proc/self/ns/pid").stat().st_ino
    path = bytes(directory)
    return f"skerry-shepherd-{namespace:x}-{zlib.crc32(path):x}-{zlib.crc32(path[::-1]):x}-"


def lineage_prefix(lineage: str) -> str:
    return f"skerry-lineage-{lineage}-"


def claim_name(holder: str) -> str:
    """Return a name for the file by which a process shows other hosts that it uses a directory."""
    boot = boot_id()[:8]  # Hosts may share a name.
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return f"{holder}@{host}@{boot}@{os.urandom(4).hex()}.claim"


def listening() -> list[str]:
    """Return the addresses of all shepherds in this network namespace, and of any impostors."""
    found = re.findall(rb" @(skerry-[\w-]+)$", Path("/proc/net/unix").read_bytes(), re.MULTILINE)
    return [f"\0{os.fsdecode(name)}" for name in dict.fromkeys(found)]


def named(prefix: str, addresses: list[str]) -> list[str]:
    return [address for address in addresses if address.startswith(prefix, 1)]


class TakenError(OSError):
    """Another shepherd has the directory."""


class Home:
    """The shepherd's directory. It is made again if it is cleaned, and moves with the daemon's."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sockets: list[str] = []
        self._lock = -1
        self._has_address = False
        self._claim = claim_name("shepherd")
        self._take_lock()
        self.journal = Journal(directory)

    def announce(self, sockets: list[str]) -> None:
        self._sockets, self._has_address = sockets, False

    def move_to(self, directory: Path) -> None:
        self.directory = directory
        self.journal.path = directory / self.journal.path.name

    def keep(self) -> None:
        """Write whatever is missing. Raises OSError."""
        self._take_lock()
        self.journal.keep()
        if not (self._has_address and (self.directory / ADDRESS_FILE).exists()):
            where = Address(version=VERSION, host=socket.gethostname(), pid=os.getpid())
            fresh = self.directory / f"{ADDRESS_FILE}.new"
            fresh.touch(0o600)
            fresh.write_bytes(json_line(where | {"sockets": self._sockets}))
            fresh.replace(self.directory / ADDRESS_FILE)
            self._has_address = True
        self.open_log()

    def claim(self, *, has_jobs: bool) -> None:
        """Keep other hosts out where locks do not; see state_lock.py."""
        file = self.directory.parent / self._claim
        with contextlib.suppress(OSError):
            if has_jobs:
                file.touch(0o600)
            else:
                file.unlink()

    def open_log(self) -> None:
        if not is_at(2, path := self.directory / "log"):
            log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(log, 2)
            os.close(log)

    def _take_lock(self) -> None:
        path = self.directory / "lock"
        if is_at(self._lock, path):
            return
        self.directory.mkdir(0o700, exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            # A POSIX lock works on NFS, and is not passed on to a starter that may outlive us.
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise TakenError(error.errno, "another shepherd has it") from None
            raise
        if self._lock >= 0:
            os.close(self._lock)
        self._lock, self._has_address = fd, False
