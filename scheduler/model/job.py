"""An active job, as the core knows it.

It holds only what scheduling needs. The jobspec, with its environment and files, stays in the
store until the job starts, so that a long queue takes little memory.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from skerry.jobspec import jobid
from skerry.jobspec.model import Request, Retry
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.reason import Reason, ReasonCode

HOLD_URGENCY = 0
DEFAULT_URGENCY = 16
MAX_URGENCY = 31
USUAL_EXIT_TIMEOUT = 30.0  # after a failure or with MPI, the others may wait for it for ever
USUAL_GRACE = 5.0  # seconds from the signal that stops a job to SIGKILL, unless it says
_MOST_NOTES = 20  # A job on thousands of nodes could collect one from each.


class JobState(StrEnum):
    """Where a job is in its life. core/transitions.py has the steps between states."""

    DEPEND = "DEPEND"
    SCHED = "SCHED"
    RUN = "RUN"
    CLEANUP = "CLEANUP"
    INACTIVE = "INACTIVE"


class Result(StrEnum):
    """How a job or an attempt has ended."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"
    TIMEOUT = "TIMEOUT"


class Ending(NamedTuple):
    """What follows when an attempt ends badly for some reason."""

    result: Result = Result.FAILED
    retry_on: Literal["failure", "timeout", "node-loss"] | None = "failure"  # a jobspec's words
    is_blameless: bool = False  # The job is queued again, and uses no retry.
    may_have_run: bool = False  # although its start was never heard of
    may_be_for_want_of_a_part: bool = False  # as others end so while they wait for it to start


_BLAMELESS = Ending(Result.CANCELED, is_blameless=True)
_LOST = Ending(retry_on="node-loss", may_have_run=True)
_ABANDONED = Ending(may_be_for_want_of_a_part=True)
_ENDINGS: dict[ReasonCode, Ending] = {
    "cancel": Ending(Result.CANCELED, retry_on=None),
    "abandoned": Ending(retry_on=None),
    "timeout": Ending(Result.TIMEOUT, retry_on="timeout", may_be_for_want_of_a_part=True),
    **dict.fromkeys(("preempted", "interrupted", "node_unfit"), _BLAMELESS),
    **dict.fromkeys(("lost", "node_lost"), _LOST),
    **dict.fromkeys(("exit_timeout", "exit_on_error", "mpi", "mpi_abort"), _ABANDONED),
}


def ending_of(code: ReasonCode) -> Ending:
    return _ENDINGS.get(code) or Ending()


Together = Literal["anywhere", "same-node"]


class SharedFile(NamedTuple):
    """An output file that other jobs of the same submission name too."""

    stream: str
    number: int  # the same for them all
    jobs: int


class JobAttributes(NamedTuple):
    """Whose a job is, and what it may and must do beyond getting resources. A sweep shares them.

    No field has a default, so that mypy finds each place that must fill or store a new one.
    """

    user: str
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
    on_end_of: int  # of an on-end job: the job that it waits for, or the first of that array


# Of a job that comes from no submission, as in a simulation.
PLAIN_ATTRIBUTES = JobAttributes(
    user="",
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
    on_end_of=0,
)


# Of an on-end job, and of no other: all jobs have ended, from the one named up to itself.
AFTER_ARRAY = "afterarray"
_FLUX_SCHEMES = {
    AFTER_ARRAY: "after-array",
    "afterok": "after-success",
    "afternotok": "after-failure",
    "afterany": "after-finish",
    "afterstart": "after-start",
    "afterexcept": "after-except",
}


class Dependency(NamedTuple):
    """Something that a job waits for before it is queued."""

    scheme: str
    value: float = 0  # a job's id, or a time

    @property
    def description(self) -> str:
        """Its name in the event log, which is Flux's."""
        if self.scheme == "begin-time":
            return f"begin-time={self.value:.3f}"
        name = _FLUX_SCHEMES.get(self.scheme)
        return f"{name}={jobid.encode(int(self.value))}" if name else self.scheme


class Outcome(NamedTuple):
    """As much of an ended job as its dependants need."""

    result: Result
    has_started: bool
    reason: Reason | None

    def leaves_open(self, scheme: str) -> bool:
        """Return whether a restore has lost what a dependency of that scheme turns on."""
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
    # Each is None once the scheduler has seen that time come.
    paused_until: float | None = None
    wary_until: float | None = None

    def advance(self) -> None:
        if self.paused_until is None:
            self.wary_until = None
        self.paused_until = None


class Demands(NamedTuple):
    """How often others have yielded to a waiting job, and when they next may."""

    made: int = 0
    next_at: float = 0.0


class Handover(NamedTuple):
    """A successor, as it is stored. See core/run_ahead.py."""

    job: int
    stop: tuple[Reason, int | None] | None  # why it is to end as soon as it can, and who says so


class Memo(Struct, frozen=True, gc=False):
    """What the core remembers about a job that users never see, and a restart must not lose."""

    expected_end: float = inf  # by which reservations count on its resources
    exit_due: float | None = None
    culprit: int | None = None
    is_yielding: bool = False
    is_closed: bool = False  # the instance that it owns
    demands: Demands | None = None
    successors: tuple[Handover, ...] = ()  # to its grant, in turn


NO_MEMO = Memo()


class JobSnapshot(Struct, frozen=True, gc=False):
    """A job's values at one moment, for whatever is outside the core. `Job` describes them."""

    id: int
    name: str
    attributes: JobAttributes
    uid: int
    copy: int | None
    jobspec_id: int
    duration: float
    t_submit: float
    state: JobState
    attempt: int
    open_ranks: frozenset[int]
    deadline: float
    started: bool
    has_started: bool
    has_run: bool
    t_run: float | None
    t_inactive: float | None
    status: int | None
    result: Result | None
    reason: Reason | None
    notes: tuple[str, ...]
    usage: Mapping[str, float] | None
    record: dict[str, Any] | None


@dataclass(slots=True, eq=False)
class Job:
    """An active job. What it is submitted with has no defaults, so that none can be forgotten.

    Its reason, usage and record are replaced and never changed in place, as snapshots share them.
    """

    id: int
    request: Request
    duration: float  # 0 is no limit
    t_submit: float
    urgency: int
    uid: int
    copy: int | None
    jobspec_id: int  # where the store keeps its jobspec
    exit_timeout: float | None  # as its shell option
    exit_on_error: bool
    t_logged: float  # of its last event, since nodes' clocks may disagree with ours
    name: str
    attributes: JobAttributes
    dependencies: Sequence[Dependency]  # until the core has taken them in

    state: JobState = JobState.SCHED
    history: tuple[tuple[str, float], ...] = ()  # the latest steps that changed its state
    attempt: int = 0  # counts its allocations
    retried: int = 0  # how many of its retries it has used
    setback: Setback | None = None
    culprit: int | None = None  # the top's rank of the first part of this attempt to fail
    exit_due: float | None = None  # when its exit timeout ends, once that has begun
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
        """The longest that it may hold resources: its limit and its own grace. 0 is no end."""
        return self.duration and self.duration + (self.attributes.grace or 0)

    @property
    def is_void(self) -> bool:
        """Whether a node was unfit to start its last attempt, which then counts for nothing."""
        return self.reason is not None and self.reason["code"] == "node_unfit"

    def snapshot(self) -> JobSnapshot:
        # By position, which takes half the time on the path of every job. A test pairs the names.
        # fmt: off
        return JobSnapshot(
            self.id, self.name, self.attributes, self.uid, self.copy, self.jobspec_id,
            self.duration, self.t_submit, self.state, self.attempt,
            frozenset(self.open_ranks or ()), self.deadline, self.started, self.has_started,
            self.has_run, self.t_run, self.t_inactive, self.status, self.result, self.reason,
            self.notes, self.usage, self.record,
        )
        # fmt: on

    def add_notes(self, *notes: str) -> None:
        self.notes = tuple(dict.fromkeys(self.notes + notes))[:_MOST_NOTES]

    def shift(self, by: float) -> None:
        """Move its times by a step of the clock."""
        self.t_submit += by
        self.t_logged += by
        self.deadline += by
        if self.t_run is not None:
            self.t_run += by
        if self.exit_due is not None:
            self.exit_due += by
        if setback := self.setback:
            ends = setback.paused_until, setback.wary_until
            setback.paused_until, setback.wary_until = (None if t is None else t + by for t in ends)


def plain_job(
    id: int,
    request: Request,
    duration: float,
    t_submit: float,
    urgency: int = DEFAULT_URGENCY,
    attributes: JobAttributes = PLAIN_ATTRIBUTES,
) -> Job:
    """Return a job that is only scheduled and never launched, as in a simulation."""
    return Job(
        id=id,
        request=request,
        duration=duration,
        t_submit=t_submit,
        urgency=urgency,
        uid=0,
        copy=None,
        jobspec_id=0,
        exit_timeout=None,
        exit_on_error=False,
        t_logged=t_submit,
        name="",
        attributes=attributes,
        dependencies=(),
    )


def expiration(t_run: float | None, duration: float, deadline: float) -> float | None:
    """Return when a running job's time is up, by its own limit or by its instance's."""
    end = inf if t_run is None else min(t_run + (duration or inf), deadline)
    return None if end == inf else end


def exit_code(status: int) -> int:
    """Return a wait status as a shell reports it: 128 + n for signal n."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
