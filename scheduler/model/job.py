"""An active job, as the core knows it.

It holds only what scheduling needs. The jobspec, with its environment and files, stays in the
store until the job starts, so that a long queue takes little memory.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Any, Literal, NamedTuple

from skerry.jobspec.model import Request, Retry
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.reason import Reason, ReasonCode

HOLD_URGENCY = 0
DEFAULT_URGENCY = 16
MAX_URGENCY = 31
USUAL_EXIT_TIMEOUT = 30.0  # after a failure or with MPI, the others may wait for it for ever
USUAL_GRACE = 5.0  # seconds from the signal that stops a job to SIGKILL, unless it says
# After an attempt that ends for one of these reasons, a job is queued again and uses no retry.
NOT_ITS_FAULT: tuple[ReasonCode, ...] = ("preempted", "interrupted", "node_unfit")
# After one of these, it may have run although its start was never heard of.
UNHEARD: tuple[ReasonCode, ...] = ("lost", "node_lost")


class JobState(StrEnum):
    DEPEND = "DEPEND"
    SCHED = "SCHED"
    RUN = "RUN"
    CLEANUP = "CLEANUP"
    INACTIVE = "INACTIVE"


class Result(StrEnum):
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"
    TIMEOUT = "TIMEOUT"


Together = Literal["anywhere", "same-node"]


class SharedFile(NamedTuple):
    """An output file that other jobs of the same submission name too."""

    stream: str
    number: int  # the same for them all
    jobs: int


class JobAttributes(NamedTuple):
    """Who a job is, and what it may and must do beyond getting resources. Copies share them.

    No field has a default, so that mypy finds each place that must fill or store a new one.
    """

    user: str
    name: str
    parent: int  # the job that owns its instance; 0 at the top
    queue: str | None
    nested: bool  # it owns an instance
    depends: bool  # it has dependencies, met or not
    retry: Retry
    preemptible_after: float | None
    submission_id: int  # the submission's first job if either of the next two is set, else 0
    max_running: int
    together: Together | None
    grace: float | None
    waits: bool  # for the jobs of its instance, once its script has exited with 0
    shared_files: tuple[SharedFile, ...]


# Of a job that comes from no submission, as in a simulation.
PLAIN_ATTRIBUTES = JobAttributes(
    user="",
    name="",
    parent=0,
    queue=None,
    nested=False,
    depends=False,
    retry=Retry(),
    preemptible_after=None,
    submission_id=0,
    max_running=0,
    together=None,
    grace=None,
    waits=False,
    shared_files=(),
)


class Dependency(NamedTuple):
    scheme: str
    value: float = 0  # a job's id, or a time


class Outcome(NamedTuple):
    """As much of an ended job as its dependants need."""

    result: Result
    has_started: bool
    reason: Reason | None

    def leaves_open(self, scheme: str) -> bool:
        """Whether a restore has lost what a dependency of that scheme turns on."""
        if scheme == "afterany" or (scheme == "afterstart" and self.has_started):
            return False
        return bool(self.reason and self.reason.get("restored"))


class Failure(NamedTuple):
    """A job that did not complete, as its instance remembers it. Its row may be deleted sooner."""

    job: int
    name: str
    result: Result
    exit_code: int  # at least 1
    message: str
    is_reaped: bool = False  # A wait has passed it on to the script, which it then does not fail.
    is_acknowledged: bool = False  # as by `skerry run`: not even a later `wait --all` counts it


@dataclass(slots=True)
class Setback:
    """What a job that is queued again keeps of its failures. See queue/backoff.py."""

    failed_on: tuple[str, ...]  # nodes, the latest last
    # Each is None once the planner has seen that time come.
    paused_until: float | None = None
    wary_until: float | None = None

    def advance(self) -> None:
        if self.paused_until is None:
            self.wary_until = None
        self.paused_until = None


@dataclass(slots=True, eq=False)
class Job:
    id: int
    request: Request
    duration: float  # 0 is no limit
    t_submit: float
    urgency: int = DEFAULT_URGENCY
    uid: int = 0
    copy: int | None = None
    jobspec_id: int = 0  # where the store keeps its jobspec
    exit_timeout: float | None = None  # as its shell option
    exit_on_error: bool = False
    t_logged: float = 0.0  # of its last event, since nodes' clocks may disagree with ours
    attributes: JobAttributes = PLAIN_ATTRIBUTES
    dependencies: Sequence[Dependency] = ()  # until the core has taken them in

    state: JobState = JobState.SCHED
    attempt: int = 0  # counts its allocations
    retried: int = 0  # how many of its retries it has used
    setback: Setback | None = None
    culprit: int | None = None  # the top's rank of the first part of this attempt to fail
    allocation: Allocation | None = None  # set from RUN on
    open_ranks: set[int] | None = None  # from RUN on: the top's ranks of the parts not yet ended
    deadline: float = inf  # the end of its instance, from RUN on
    started: bool = False  # in this attempt
    has_started: bool = False  # in any
    uses_mpi: bool = False  # its parts have been seen at a PMI barrier
    has_run: bool = False  # it may have started in an earlier attempt that was not void
    is_restored: bool = False  # from a backup, since which it may have run and ended
    t_run: float | None = None  # when it was allocated, then when it really started
    t_inactive: float | None = None
    status: int | None = None  # the greatest wait status so far
    result: Result | None = None  # decided by the first fatal exception, else at the end
    reason: Reason | None = None  # why it, or its last attempt, ended badly; not why it waits
    notes: tuple[str, ...] = ()
    usage: dict[str, float] | None = None
    # Its allocation by hardware names, if it is nested or the cluster has changed since.
    record: dict[str, Any] | None = None

    @property
    def expiration(self) -> float | None:
        return expiration(self.t_run, self.duration, self.deadline)

    @property
    def span(self) -> float:
        """For how long it may hold its resources: its limit, and a grace of its own. 0: no end."""
        return self.duration and self.duration + (self.attributes.grace or 0)

    @property
    def is_void(self) -> bool:
        """Whether a node was unfit to start its last attempt, which then counts for nothing."""
        return self.reason is not None and self.reason["code"] == "node_unfit"

    def shift(self, by: float) -> None:
        """After a step of the clock."""
        self.t_submit += by
        self.t_logged += by
        self.deadline += by
        if self.t_run is not None:
            self.t_run += by
        if setback := self.setback:
            ends = setback.paused_until, setback.wary_until
            setback.paused_until, setback.wary_until = (None if t is None else t + by for t in ends)


def expiration(t_run: float | None, duration: float, deadline: float) -> float | None:
    end = inf if t_run is None else min(t_run + (duration or inf), deadline)
    return None if end == inf else end


def exit_code(status: int) -> int:
    """Return a wait status as a shell reports it: 128 + n for signal n."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
