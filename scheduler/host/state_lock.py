"""One process at a time in a state directory, even where file locks hold on one host only.

That is so on Lustre with `localflock` and on NFS with `nolock`. So besides taking a lock, the
holder keeps touching an empty file that names its host, its *claim*. A newcomer makes its own claim
first, and then watches those of other hosts. One that changes means that the directory is in use.
One that stays still was left by a crash, and is revoked. No host reads another's clock.
A shepherd keeps a claim too while it has jobs, which another host would otherwise run again.
"""

import errno
import fcntl
import logging
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host.clock import SYSTEM_CLOCK

log = logging.getLogger(__name__)

NO_LOCKS = (
    "its file system must have file locks: have it mounted with them (on Lustre, -o flock), "
    "or choose a --state on a local disk"
)

_TOUCH_SECONDS = 1.0
_STILL_SECONDS = 10.0  # for which a claim must not change before it is revoked


class StateLock:
    """A hold on a state directory. Making one raises SkerryError if the directory is in use."""

    def __init__(self, state: Path, holder: Literal["daemon", "agent"]) -> None:
        self._state, self._holder = state, holder
        self._claim = state / _claim_name(holder)
        self._has_claim, self._confirmed = False, SYSTEM_CLOCK.uptime()
        self._closed = threading.Event()
        self._toucher = threading.Thread(target=self._keep_touching, daemon=True)
        lock_file = state / f"{holder}.turn"
        if not lock_file.exists():
            lock_file.touch(mode=0o600)  # Whoever can read it can lock it.
        self._file = lock_file.open("ab")
        try:
            self._lock()
            self._touch()
            self._toucher.start()  # A thread, so that a busy holder is not taken for a dead one.
            self._outwait_others()
        except BaseException:
            self.close()
            raise

    def confirm(self) -> None:
        """End this process if it was frozen for so long that another host has taken over."""
        if (now := SYSTEM_CLOCK.uptime()) - self._confirmed < _STILL_SECONDS / 2:
            return
        self._touch()
        if os.access(self._claim.with_suffix(".revoked"), os.F_OK):
            log.critical("another host took over %s while this process was frozen", self._state)
            os._exit(1)  # A tidy end would write to files that are now the other's.
        self._confirmed = now

    def close(self) -> None:
        self._closed.set()
        if self._toucher.is_alive():
            self._toucher.join()
        with suppress(OSError):
            self._claim.unlink()
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._in_use("") from None
            raise SkerryError(f"cannot lock {self._state}: {error.strerror}; {NO_LOCKS}") from None

    def _touch(self) -> None:
        with suppress(OSError):  # On a full disk it must still be possible to cancel jobs.
            if not self._has_claim:  # Making it again would get in the way of an `rm -r`.
                self._claim.touch(mode=0o600)
                self._has_claim = True
            os.utime(self._claim)

    def _keep_touching(self) -> None:
        while not self._closed.wait(_TOUCH_SECONDS):
            self.confirm()
            self._touch()

    def _outwait_others(self) -> None:
        others = {}
        for file in self._state.glob("*@*@*@*"):
            # The lock proves that its maker is gone. A living shepherd makes its own again.
            if file.name.split("@")[1:3] == self._claim.name.split("@")[1:3]:
                if file != self._claim:
                    file.unlink(missing_ok=True)
            elif file.suffix == ".claim":
                others[file] = _touched(file)
        deadline = SYSTEM_CLOCK.uptime() + _STILL_SECONDS
        if others:
            hosts = ", ".join(sorted(set(map(_host_of, others))))
            log.warning("checking that %s is no longer in use on %s", self._state, hosts)
        while others and SYSTEM_CLOCK.uptime() < deadline:
            time.sleep(0.1)
            for file, before in list(others.items()):
                if (touched := _touched(file)) is None:
                    del others[file]
                elif touched != before and file.name.startswith("shepherd@"):
                    raise SkerryError(
                        f"jobs from {self._state} still run on {_host_of(file)}; start the "
                        f"{self._holder} there, or wait until they have ended"
                    )
                elif touched != before:
                    raise self._in_use(f" on {_host_of(file)}")
        for file in others:
            with suppress(FileNotFoundError):
                file.rename(file.with_suffix(".revoked"))

    def _in_use(self, where: str) -> SkerryError:
        options = "--name or --state" if self._holder == "agent" else "--state"
        advice = f"stop it, or choose another {options}"
        return SkerryError(f"another {self._holder} is using {self._state}{where}; {advice}")


def _touched(claim: Path) -> int | None:
    try:
        with claim.open("rb") as opened:  # NFS answers a mere stat from its cache.
            return os.fstat(opened.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _host_of(claim: Path) -> str:
    return claim.name.split("@")[1]


def _claim_name(holder: str) -> str:
    """Return a new claim's name. A shepherd, which can import nothing, names its own alike."""
    boot = SYSTEM_CLOCK.boot_id()[:8]  # Hosts may share a name.
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return f"{holder}@{host}@{boot}@{os.urandom(4).hex()}.claim"
