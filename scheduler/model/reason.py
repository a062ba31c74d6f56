"""Why a job waits, was refused or ended badly: data for programs, one sentence for people.

A reason is a plain dict. Its codes and fields are public, and docs/why.md explains them.
"""

from typing import Literal, NotRequired, Required, get_args

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

# fmt: off
ReasonCode = Literal[
    # A job waits.
    "resources_busy", "resources_unavailable", "reserved", "queued", "held", "cap", "retry_delay",
    "retry_elsewhere", "preempting", "no_time_left", "starting", "restored",
    "store_failing", "awaiting_jobs", "queue_full", "sent_ahead",
    # It is refused.
    "unsatisfiable", "over_limit",
    # It waits, or has ended.
    "dependency", "group",
    # It has ended, or an attempt has.
    "exit", "signal", "cancel", "timeout", "exec", "output_lost", "oom", "gpu_oom", "exit_timeout",
    "exit_on_error", "lost", "node_lost", "jobs_failed", "mpi_abort", "mpi", "preempted",
    "interrupted", "node_unfit", "abandoned",
]
# fmt: on


class Excluded(TypedDict):
    """Hardware that discovery or a failure has left out of a node, the closest if it has any."""

    node: str
    resource: str
    count: int
    cpus: str
    """An idset of the operating system's CPU numbers."""
    why: str


class SmallerRequest(TypedDict):
    """One count to lower, so that the job would start now."""

    resource: str
    """`duration` is the time limit, in seconds."""
    count: int
    """Above 64, it may be 3% under the largest that would start. A request of several parts is
    tried with 256 nodes or slots at most."""


class UnmetDependency(TypedDict):
    """A job or a time that a job waits for."""

    scheme: str
    job: NotRequired[str]
    time: NotRequired[float]
    """Seconds since the epoch."""


class Reason(TypedDict, total=False):
    """Why a job waits, was refused or ended badly: a sentence, and the same as data."""

    code: Required[ReasonCode]
    """For programs."""
    message: Required[str]
    """For people. The wording may change."""

    resource: str
    """What falls short. `mps-client` is a place at a GPU's MPS server."""
    requested: float | None
    """Memory is in bytes. Null for a job without a time limit."""
    available: int
    """For `unsatisfiable`, the numbers are those of the empty cluster."""
    per: str
    """Where those numbers count: `node`, `socket`, `numanode`, `neighbourhood` (near one GPU),
    `process` (the MIG slices that CUDA shows one) or `cluster`."""
    cause: str
    """`busy`, `exclusive`, `reserved`, `drained`, `withdrawn`, `too_small`, `constraint`,
    `gpu_filter`, `locality`, `unknown_type`, `together` (each part fits, but not all at once) or
    `search_limit`."""
    node: str | None
    """The node that comes closest; null if the numbers are sums over nodes. Of an attempt, the
    node that failed, or the first to fail if it had several and is retried."""
    nodes: dict[str, int]
    """`needed`, `fitting`, and the number of other nodes for each cause."""
    held_by: list[str]
    """Up to three jobs that hold most of it, of up to 500 that are looked at. For `reserved`,
    the job in `behind`."""
    excluded: list[Excluded]
    host: str
    """A host that its constraint names, and the cluster lacks."""
    would_start_with: SmallerRequest | None
    estimated_start: float | None
    """Seconds since the epoch, or null if unknown."""

    behind: str | None
    """The waiting job that stands in the way."""
    users_ahead: list[str]
    """Up to three users whose jobs go first, because they have used less."""
    queue: str
    """Its named queue."""
    instance: str
    """The job that owns its instance, whose grant is all that it can have."""
    scope: Literal["user", "queue", "copies"]
    """Whose cap it is."""
    user: str
    in_use: float
    """How much of the `limit` is in use."""
    limit: float

    unmet: int
    """How many of its dependencies are still open."""
    waiting_for: list[UnmetDependency]
    """Up to three of those."""
    job: str
    """The other job that the reason is about."""
    scheme: str
    """Of the dependency that can never be met."""
    origin: str
    """The job with which a chain of failed dependencies began."""
    jobs: int
    """How many jobs of its instance it waits for."""
    running: int
    """How many of those run."""
    failed: int
    """How many jobs of its instance did not complete."""

    previous: ReasonCode
    """If it was queued again, the code with which its last attempt ended."""
    until: float
    """When a retry stops holding back, in seconds since the epoch."""
    signal: int
    """The signal that killed a task."""
    node_is_up: bool
    """The node that could not start it runs other jobs."""
    by_script: bool
    """The script of its own instance canceled it."""
    restored: bool
    """It may have ended otherwise since the backup was made."""


def exception_type(code: ReasonCode) -> str:
    """Return a code as event logs and nodes spell it, with hyphens."""
    return code.replace("_", "-")


_CODES: dict[str, ReasonCode] = {exception_type(code): code for code in get_args(ReasonCode)}


def code_of_exception(type: str) -> ReasonCode:
    """Return the code for a failure that a node reports. One of an unknown type is `exec`."""
    return _CODES.get(type, "exec")
