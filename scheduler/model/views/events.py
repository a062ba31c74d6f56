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
    context: Context
    """As in Flux's RFC 21. Of another user's job, only what the job itself shows."""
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
    """With `clean`, if the job has any."""


class NoticeView(TypedDict):
    """An event about no job: `nodes` have changed, or there is a `gap` in the record."""

    job: None
    timestamp: float
    """Seconds since 1970."""
    name: Literal["nodes", "gap"]
    message: NotRequired[str]
