"""Commands: what the core has decided, for the daemon to store and then to carry out."""

from collections.abc import Sequence
from dataclasses import dataclass

from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import Failure, Job, Result
from skerry.scheduler.model.parts import Halt
from skerry.scheduler.model.reason import Reason


@dataclass(frozen=True, slots=True)
class Record:
    """Store the job as it now stands. The other commands of a batch wait for this."""

    job: Job
    entries: Sequence[LogEntry]


@dataclass(frozen=True, slots=True)
class RecordChange:
    """Store the job's urgency and time limit."""

    job: Job


@dataclass(frozen=True, slots=True)
class RecordAttempt:
    """An attempt after which the job was queued again."""

    job: int
    attempt: int
    t_run: float
    t_end: float
    status: int | None
    result: Result
    reason: Reason
    retried: int


@dataclass(frozen=True, slots=True)
class RecordFailure:
    instance: int
    failure: Failure


@dataclass(frozen=True, slots=True)
class ForgetFailures:
    instance: int


@dataclass(frozen=True, slots=True)
class RecordDrain:
    node: str
    gpu: str  # empty for the whole node
    why: str


@dataclass(frozen=True, slots=True)
class RecordUndrain:
    node: str


@dataclass(frozen=True, slots=True)
class Start:
    job: Job


@dataclass(frozen=True, slots=True)
class Stop:
    part: PartKey
    how: Halt


@dataclass(frozen=True, slots=True)
class Dismiss:
    """Lets the part of a script that has ended go."""

    part: PartKey
    words: str  # for its output, if any


@dataclass(frozen=True, slots=True)
class Forget:
    part: PartKey


Fact = Record | RecordChange | RecordAttempt | RecordDrain | RecordUndrain
FailureFact = RecordFailure | ForgetFailures
Command = Fact | FailureFact | Start | Stop | Dismiss | Forget
