"""An active job, as the core knows it.

It holds only what scheduling needs. The jobspec, with its environment and files, stays in the
store until the job starts, so that a long queue takes little memory.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from skerry.jobspec.model import Request
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.reason import Reason

HOLD_URGENCY = 0
DEFAULT_URGENCY = 16
MAX_URGENCY = 31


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
    exit_timeout: float | None = None
    exit_on_error: bool = False
    t_logged: float = 0.0  # of its last event, since nodes' clocks may disagree with ours

    state: JobState = JobState.SCHED
    attempt: int = 0  # counts its allocations
    allocation: Allocation | None = None  # set from RUN on
    open_ranks: set[int] | None = None  # the parts that have not ended, from RUN on
    started: bool = False
    t_run: float | None = None  # when it was allocated, then when it really started
    t_inactive: float | None = None
    status: int | None = None  # the greatest wait status so far
    result: Result | None = None  # decided by the first fatal exception, else at the end
    reason: Reason | None = None  # why it ended badly; why it waits is worked out on demand
    notes: tuple[str, ...] = ()
    usage: dict[str, float] | None = None
    # Its allocation by hardware names, once the cluster that granted it has been replaced.
    record: dict[str, Any] | None = None

    @property
    def expiration(self) -> float | None:
        return self.t_run + self.duration if self.t_run is not None and self.duration else None
