"""The events of all jobs, as a stream sends them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from skerry.scheduler.model.eventlog import Context, EventName
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.views.jobs import ResultName


class EventView(TypedDict):
    """One line of a job's event log."""

    job: str
    timestamp: float
    """Seconds since 1970."""
    name: EventName
    """`submit` is always first, and `clean` last. A later release may add names."""
    context: Context
    """As in Flux's RFC 21: `exception` has `type` and `note`, and `finish` the wait `status`.
    Of another's job, only `type`, `severity`, `status` and `urgency`."""
    job_name: str
    user: str
    tags: NotRequired[list[str]]
    """With `submit`."""
    instance: NotRequired[str | None]
    """With `submit`: the job that owns its instance."""
    result: NotRequired[ResultName | None]
    """With `clean`."""
    exit_code: NotRequired[int | None]
    """With `clean`."""
    reason: NotRequired[Reason | None]
    """With `clean`: why it ended badly."""
    warnings: NotRequired[list[str]]
    """With `clean`, if the job is the caller's and has any."""


class NoticeView(TypedDict):
    """An event about no job: `nodes` have changed, or there is a `gap` in the record."""

    job: None
    timestamp: float
    """Seconds since 1970."""
    name: Literal["nodes", "gap"]
    """After `nodes`, read /v1/resources again. It is not stored, nor sent with a `job`, `tag` or
    `user` filter. After `gap`, which no filter hides, ask for your jobs' status."""
    message: NotRequired[str]
