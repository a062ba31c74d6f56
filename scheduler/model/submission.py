"""Jobs on their way in, and the ways in which they can be turned away."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.job import DEFAULT_URGENCY, Dependency, SharedFile, Together
from skerry.scheduler.model.reason import Reason


class User(NamedTuple):
    """Whom jobs belong to, and run as."""

    name: str
    uid: int


class Idempotency(NamedTuple):
    """What makes a repeated request give the same jobs."""

    key: str
    digest: bytes  # of the request, to tell a replay from another use of the key


class Submission(NamedTuple):
    """The jobs of one request. All are accepted, or none."""

    # One a job; copies repeat the same object. So that none is held twice, or for longer than is
    # needed, the daemon changes this list: it applies defaults, and empties a long one once stored.
    jobspecs: list[Jobspec]
    user: User
    urgency: int = DEFAULT_URGENCY
    tags: Sequence[str] = ()
    copies: Sequence[int] | None = None  # each job's SKERRY_JOB_CC
    idempotency: Idempotency | None = None
    parent: int = 0  # the job that owns the instance which it is for
    together: Together | None = None
    max_running: int = 0
    token: int | None = None  # the issued token that it came with, or that its submitting job did
    # Filled in by admission, for the position at which each jobspec first stands.
    # A value of -1 - n means the submission's own job at position n.
    dependencies: Mapping[int, Sequence[Dependency]] = MappingProxyType({})
    shared_files: Mapping[int, tuple[SharedFile, ...]] = MappingProxyType({})
    # Admission also adds its on-end jobs to `jobspecs`. For each, the positions that it waits for.
    on_end: Sequence[range] = ()


def runs(jobspecs: Sequence[Jobspec]) -> Iterator[tuple[int, Jobspec, int]]:
    """Yield each jobspec with the position of its first job, and the number of its jobs."""
    start, current = 0, jobspecs[0]
    for position, jobspec in enumerate(jobspecs):
        if jobspec is not current:
            yield start, current, position - start
            start, current = position, jobspec
    yield start, current, len(jobspecs) - start


class UnsatisfiableError(SkerryError):
    """A job could never run on this cluster, or under its rules."""

    def __init__(self, message: str, reason: Reason, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index  # of the jobspec in its submission; None for a whole group
        self.reason = reason


class JobFaultError(SkerryError):
    """A jobspec that is valid by itself, but not in this submission or on this daemon."""

    def __init__(self, index: int, pointer: str, message: str) -> None:
        super().__init__(message)
        self.index = index
        self.pointer = pointer


class InstanceGoneError(SkerryError):
    """The job that was to own the instance does not run, or never had one."""


class KeyReusedError(SkerryError):
    """An idempotency key came with another request than the first time."""


class QueueFullError(SkerryError):
    """As many jobs are active as the daemon allows."""


class TooCostlyError(SkerryError):
    """A submission holds more requests that are hard to match than there is time to check."""
