"""The files and programs of the machine that we run on. Any of them may be missing, or hang."""

import atexit
import contextlib
import math
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import idset
from skerry.scheduler.discovery.hardware import Cpus, DiscoveryError

_TIMEOUT_VARIABLE = "SKERRY_DISCOVERY_TIMEOUT"
_TIMEOUT = 20  # seconds; without persistence mode the driver takes about one to wake each GPU
_MAX_TIMEOUT = 3600
# The programs must report every device, so that these filters are applied once, by us.
_FILTERS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Outcome(NamedTuple):
    """How a program ended."""

    output: bytes  # all that it wrote, even if it then failed
    failure: str | None = None  # completes "the program ..."


@dataclass(frozen=True, slots=True)
class Host:
    """This machine's files, environment and affinity, which a test can replace."""

    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    affinity: Cpus = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environ.get("PATH", os.defpath))

    def run(self, command: Sequence[str], environ: Mapping[str, str] | None = None) -> Outcome:
        """Run a program. This returns within the timeout, even if it cannot be killed."""
        timeout = self.timeout()
        environ = self.environ if environ is None else environ
        try:
            process = subprocess.Popen(
                command,
                env={name: value for name, value in environ.items() if name not in _FILTERS},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(b"", f"could not be started ({error.strerror})")
        kill = partial(_kill, process)
        atexit.register(kill)  # a daemon that stops does not wait for the thread of a rescan
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            return Outcome(expired.stdout or b"", f"did not answer within {timeout:g} s")
        finally:
            atexit.unregister(kill)
            if process.returncode is None:
                _abandon(process)
        return Outcome(output, failure_of(process.returncode, errors))

    def timeout(self) -> float:
        text = self.environ.get(_TIMEOUT_VARIABLE)
        try:
            seconds = float(text or _TIMEOUT)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds <= _MAX_TIMEOUT:
            raise DiscoveryError(
                f"{_TIMEOUT_VARIABLE} is {text!r}; expected seconds, up to {_MAX_TIMEOUT}"
            )
        return seconds


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _abandon(process: subprocess.Popen[bytes]) -> None:
    # A process stuck in a driver outlives SIGKILL, so the waiting is left to a thread.
    _kill(process)
    reaper = threading.Thread(target=process.communicate, daemon=True)
    reaper.start()
    reaper.join(timeout=1)


def failure_of(status: int, errors: bytes) -> str | None:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    if status > 0:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return f"exited with {status}" + (f": {last_line[:200]!r}" if last_line else "")
    return None


def text(path: Path) -> str:
    """Return the file's text, or "" if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip("\0 \n")
    except OSError:
        return ""


def number(path: Path, base: int = 10) -> int | None:
    try:
        return int(text(path), base)
    except ValueError:
        return None


def id_list(path: Path) -> frozenset[int]:
    """Read a file such as `0-3,8`."""
    try:
        return frozenset(idset.decode(text(path)))
    except ValueError:
        return frozenset()


def id_mask(path: Path) -> frozenset[int]:
    """Read a file such as `00000000,0000010f`."""
    try:
        return frozenset(idset.mask_ids(int(text(path).replace(",", ""), 16)))
    except ValueError:
        return frozenset()


def children(directory: Path, pattern: str) -> list[Path]:
    try:
        return sorted(directory.glob(pattern))
    except OSError:
        return []
