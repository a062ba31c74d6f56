"""The reply to any request that is refused."""

from typing import NotRequired

from typing_extensions import TypedDict

from skerry.scheduler.model.reason import Reason


class FaultView(TypedDict):
    """One thing that is wrong with a request."""

    pointer: str
    """An RFC 6901 pointer into the body. Empty if the fault is at no one place there."""
    message: str
    parameter: NotRequired[str]
    """The parameter or header that is at fault, if one is."""


class ProblemView(TypedDict):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    detail: str
    """What went wrong, and what to do."""
    errors: NotRequired[list[FaultView]]
    """Every 422 has at least one."""
    reason: NotRequired[Reason]
    """For a job that can never run."""
    index: NotRequired[int | None]
    """Which job of the submission that is. Null is a whole group."""
    forbidden: NotRequired[list[str]]
    """The ids of other users' jobs."""
