"""Why a launch fails."""

import contextlib
import errno
import os
import traceback
from collections.abc import Collection, Iterable
from subprocess import SubprocessError
from typing import NamedTuple

# A spawn says EBADF of a descriptor that lies above a lowered limit.
SHORTAGES = errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EBADF


CLEANED = errno.EIDRM  # stands for a job's temporary directory that vanished during its launch


class LaunchError(Exception):
    """Why a part's tasks cannot start, as one clause."""

    def __init__(self, note: str, exit_code: int | None = None, bad_cpus: Iterable[int] = ()):
        super().__init__(note)
        self.status = None if exit_code is None else exit_code << 8
        self.bad_cpus = sorted(bad_cpus)


class UnpackError(LaunchError):
    """A jobspec's file cannot be made. Unlike a job's other files, it lies on the node's disk."""


def unusable_cpus(cpus: Collection[int]) -> LaunchError:
    names = ",".join(map(str, sorted(cpus)))
    subject = f"CPUs {names} are" if len(cpus) > 1 else f"CPU {names} is"
    return LaunchError(f"{subject} offline or outside the cpuset", bad_cpus=cpus)


class SpawnFailed(NamedTuple):
    """An exception of a launch, in the form in which a starter can post it."""

    note: str
    status: int | None
    bad_cpus: list[int]
    errno: int | None  # if the fault may be the node's


def spawn_failure(error: Exception) -> SpawnFailed:
    if isinstance(error, LaunchError):
        code = getattr(error.__cause__, "errno", None)
        may_be_nodes = code in SHORTAGES or isinstance(error, UnpackError)
        return SpawnFailed(str(error), error.status, error.bad_cpus, code if may_be_nodes else None)
    if not isinstance(error, OSError | ValueError | OverflowError | SubprocessError):
        return SpawnFailed(unexpected(error), None, [], None)
    return SpawnFailed(f"cannot start its tasks: {error}", None, [], getattr(error, "errno", None))


def unexpected(error: Exception) -> str:
    """Log a fault of our own, and return a job's note of it."""
    log = "its log"
    with contextlib.suppress(OSError):
        log = os.readlink("/proc/self/fd/2")
        traceback.print_exception(error)
    return f"the shepherd met an internal error, {type(error).__name__}: {error} (see {log})"
