"""Replies about queues, caps and what users have used."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

UsageKey = Literal["user", "queue"]


class CapsView(TypedDict, total=False):
    """The most that may run at once. What is left out has no cap."""

    jobs: float
    cores: float
    gpus: float


class LimitsView(TypedDict, total=False):
    """The most that one job may ask for. What is left out has no limit."""

    duration: float
    nodes: float
    cores: float
    gpus: float
    grace: float
    detach_timeout: float


class DefaultsView(TypedDict):
    """What a job gets if it does not say."""

    duration: NotRequired[float]


class QueueSummaryView(TypedDict):
    """A named queue: its rules, and how many jobs it has."""

    name: str
    default: bool
    requires: list[str]
    """Properties of its nodes."""
    defaults: DefaultsView
    limits: LimitsView
    caps: CapsView
    waiting: int
    running: int


class QueuesView(TypedDict):
    """The named queues, and the caps on users."""

    queues: list[QueueSummaryView]
    user_caps: dict[str, CapsView]
    """By user; * is everyone who is not named."""


class UsageTotalView(TypedDict):
    """What the jobs of one user, or of one queue, have held."""

    name: str | None
    """Null for the jobs that are in no queue."""
    jobs: int
    core_hours: float
    gpu_hours: float


class UsageReportView(TypedDict):
    """What was held in a span of time, the most cores first."""

    since: float | None
    """Seconds since 1970."""
    until: float
    by: UsageKey
    usage: list[UsageTotalView]
