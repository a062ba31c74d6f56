"""The parameters that services take. A route reads them from its query, and /docs shows them."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY, MAX_URGENCY
from skerry.scheduler.model.views.queues import UsageKey
from skerry.scheduler.service import limits


def _split(values: list[str]) -> list[str]:
    split = [part for value in values for part in value.split(",")]
    if len(split) > limits.FILTER_VALUES:
        message = f"a filter may hold {limits.FILTER_VALUES:,} values at most"
        raise PydanticCustomError("too_long", message)
    return split


_SEVERAL = "It may be repeated, or hold values separated by commas: 1,000 at most."
_Several = Annotated[list[str], AfterValidator(_split), Field(description=_SEVERAL)]
_Moment = Annotated[float | None, Field(ge=0, allow_inf_nan=False)]
# Pydantic would refuse a bare `?follow`.
Flag = Annotated[bool, BeforeValidator(lambda value: value == "" or value)]


class Query(BaseModel):
    """The parameters of a request."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class InstanceQuery(Query):
    """The parameters of a request about an instance."""

    instance: str | None = None
    """A job, to mean its nested instance instead of the caller's. It must lie within that."""


class FitOptions(InstanceQuery):
    """What a trial says of all its jobs, beside their jobspecs."""

    urgency: int = Field(DEFAULT_URGENCY, ge=HOLD_URGENCY, le=MAX_URGENCY)
    """0 holds the job. Above 16 needs an admin, except in one's own nested or private instance."""


class SubmitOptions(FitOptions):
    """What a submission says of all its jobs, beside their jobspecs."""

    tag: list[Annotated[str, Field(min_length=1, max_length=255)]] = Field([], max_length=32)
    """It may be repeated."""


class _Filter(InstanceQuery):
    tag: str | None = None
    """Only the jobs with this tag."""
    user: str | None = None
    """Only this user's jobs."""
    tree: Flag = False
    """Also take in the jobs of all instances below."""


class JobFilter(_Filter):
    """Which jobs to list. A job must pass every filter that is set."""

    state: _Several = []
    """A state, a result such as `failed`, or `pending`, `held`, `running`, `active` or
    `unconfirmed` (since a restore)."""
    id: _Several = []
    """These jobs, in any instance."""
    name: str | None = None
    queue: str | None = None
    limit: int = Field(100, ge=1)
    cursor: str | None = None
    """The `next` of the previous page."""


class EventFilter(_Filter):
    """Which events to send. An event must pass every filter that is set."""

    since: str = "now"
    """`now`, `start`, or the id of the last event that you have."""
    follow: Flag = True
    """If false, the stream ends on reaching the present."""
    job: _Several = []
    """Only these jobs, in any instance."""
    name: _Several = []
    """Only events of these names."""


class OutputQuery(Query):
    """Which of a job's output to send."""

    offset: int = Field(0, ge=0, lt=2**62)
    """In bytes. If the daemon stops, the connection breaks instead of ending: resume with this."""
    follow: Flag = False
    """Go on until the job is inactive."""
    tail: int | None = Field(None, ge=0, lt=2**62)
    """Skip all but the last so many lines. The reply's header `X-Offset` says where it begins."""


class UsageFilter(InstanceQuery):
    """Whose use to add up, and in what span of time."""

    since: _Moment = None
    """Seconds since 1970."""
    until: _Moment = None
    """Seconds since 1970."""
    user: str | None = None
    by: UsageKey = "user"


class FileRange(Query):
    """Which bytes of a kept file are wanted."""

    offset: int = Field(0, ge=0, lt=2**62)
    """In bytes, to resume."""
    length: int | None = Field(None, ge=0, lt=2**62)
    """The most bytes to send. By default, all the rest."""
    onward: Flag = False
    """Go on with the files that follow it in the list, with nothing between them."""
