"""Replies that only the web page reads. They are no part of the API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict

Kind = tuple[int, int, int, bool]  # cores, whole GPUs, slices, and whether any are excluded


class LayoutView(TypedDict):
    """What seldom changes on the map. Its first three lists are by rank."""

    names: list[str | None]
    racks: list[str | None]
    kind: list[int]  # an index into `kinds`
    kinds: list[Kind]
    digest: str


class LoadView(TypedDict):
    """What is held and what is wrong on the map."""

    held: list[tuple[int, ...]]  # rank, cores, GPUs, slices, and its oldest job's index in `jobs`
    jobs: list[str]
    users: list[str]  # of those jobs
    free: dict[str, int]
    pools: list[tuple[str, int, int, str | None]]  # type, free, total, unit
    trouble: dict[str, tuple[str, str]]  # by rank: the worst that is wrong, and why


class MapView(LoadView):
    """A few numbers for every node of an instance."""

    layout: LayoutView | None  # None if the page has it already
    running: int
    waiting: int
    next: str | None
    now: float
    rehearsal: bool


@dataclass(slots=True)
class Bar:
    """One run on the timeline, or several that are alike."""

    id: int | str  # of its first job; it is encoded only once the bar is sure to be shown
    name: str | None  # None if its jobs' names differ
    user: str
    phase: str  # "running", "reserved", or a result
    nodes: tuple[str, ...]
    start: float
    end: float  # JSON has null for no limit
    cores: float  # These three are sums over its runs.
    gpus: float
    seconds: float
    runs: int = 1


class TimelineView(TypedDict):
    """What ran, what runs and what is reserved."""

    rows: str  # "node" or "user"
    gpus: int  # those in MIG mode too, since a bar counts a slice as a fraction of one
    bars: list[Bar]
    known_since: float | None  # Runs that ended before this were not looked at.
    left_out: int


class DependencyView(TypedDict):
    """A job or a time that a job depends on."""

    scheme: str
    job: NotRequired[str]
    time: NotRequired[float | None]


class TiesView(TypedDict):
    """A job's dependencies, and the members of its group."""

    dependencies: list[DependencyView]
    more_dependencies: int
    group: list[str]


class LineFault(TypedDict):
    """A fault of a jobspec, with its line if that can be told."""

    pointer: str
    message: str
    line: int | None


class DraftView(TypedDict):
    """A jobspec that someone is still typing."""

    jobspec: Mapping[str, object] | None
    errors: list[LineFault]
    warnings: list[LineFault]
