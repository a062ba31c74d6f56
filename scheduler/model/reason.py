"""Why a job waits, was refused or ended badly: data for programs, one sentence for people.

A reason is a plain dict. Its codes and fields are public, and docs/why.md explains them.
"""

from typing import Literal, NotRequired, Required, TypeVar, get_args

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

_T = TypeVar("_T", bound=type)

# fmt: off
ReasonCode = Literal[
    # A job waits.
    "resources_busy", "resources_unavailable", "reserved", "queued", "held", "cap", "retry_delay",
    "retry_elsewhere", "preempting", "no_time_left", "starting", "unexplained", "restored",
    "store_failing", "awaiting_jobs", "queue_full", "unplanned",
    # It is refused.
    "unsatisfiable", "over_limit",
    # It waits, or has ended.
    "dependency", "group",
    # It has ended, or an attempt has.
    "exit", "signal", "cancel", "timeout", "exec", "output_lost", "oom", "gpu_oom", "exit_timeout",
    "exit_on_error", "lost", "node_lost", "jobs_failed", "mpi_abort", "mpi", "preempted",
    "interrupted", "node_unfit",
]
# fmt: on


def documented(cls: _T) -> _T:
    """Make a TypedDict's attribute docstrings its fields' descriptions in the OpenAPI document.

    This is pydantic's `with_config`, without the cost of importing pydantic. Inherited fields
    get no description.
    """
    type.__setattr__(cls, "__pydantic_config__", {"use_attribute_docstrings": True})
    return cls


@documented
class Excluded(TypedDict):
    """Hardware that discovery or a failure has left out of a node."""

    node: str
    resource: str
    count: int
    cpus: str
    """An idset of the operating system's CPU numbers."""
    why: str


@documented
class SmallerRequest(TypedDict):
    """One count to lower, so that the job would start now."""

    resource: str
    """`duration` is the time limit, in seconds."""
    count: int


@documented
class UnmetDependency(TypedDict):
    """A job or a time that a job waits for."""

    scheme: str
    job: NotRequired[str]
    time: NotRequired[float]
    """Seconds since the epoch."""


@documented
class Reason(TypedDict, total=False):
    """Why a job waits, was refused or ended badly: a sentence, and the same as data."""

    code: Required[ReasonCode]
    """For programs."""
    message: Required[str]
    """For people. The wording may change."""

    resource: str
    """What falls short."""
    requested: float | None
    """Memory is in bytes. Null for a job without a time limit."""
    available: int
    """For `unsatisfiable`, in the empty cluster."""
    per: str
    """Where those numbers count, such as `node`, `socket` or `cluster`."""
    cause: str
    """Why it falls short, such as `busy`, `drained` or `too_small`."""
    node: str | None
    """The node that comes closest, or that failed. Null if the numbers are sums over nodes."""
    nodes: dict[str, int]
    """`needed`, `fitting`, and the number of other nodes for each cause."""
    held_by: list[str]
    """Up to three jobs that hold most of it."""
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
    instance: str
    """The job that owns its instance."""
    scope: Literal["user", "queue", "copies"]
    """Whose cap it is."""
    user: str
    in_use: float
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
