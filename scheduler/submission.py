"""Jobs on their way in, and the ways in which they can be turned away."""

from collections.abc import Sequence
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.scheduler.job import DEFAULT_URGENCY
from skerry.scheduler.reason import Reason


class User(NamedTuple):
    name: str
    uid: int


class Idempotency(NamedTuple):
    key: str
    digest: bytes  # of the request, to tell a replay from another use of the key


class Submission(NamedTuple):
    """All of its jobs are accepted, or none."""

    jobspecs: Sequence[Jobspec]  # one a job; copies repeat the same object
    user: User
    urgency: int = DEFAULT_URGENCY
    tags: Sequence[str] = ()
    copies: Sequence[int] | None = None  # each job's SKERRY_JOB_CC
    idempotency: Idempotency | None = None


class UnsatisfiableError(SkerryError):
    def __init__(self, index: int, reason: Reason) -> None:
        super().__init__(reason["message"])
        self.index = index  # of the jobspec in its submission
        self.reason = reason


class KeyReusedError(SkerryError):
    """An idempotency key came with another request than the first time."""


class QueueFullError(SkerryError):
    """As many jobs are active as the daemon allows."""


class TooCostlyError(SkerryError):
    """A submission holds more requests that are hard to match than there is time to check."""
