"""Skerry's own job history, as GET /v1/jobs lists it."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from skerry.jobspec import idset, limits
from skerry.jobspec.count import Count
from skerry.jobspec.errors import FormatError, pointer_to
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.model.job import DEFAULT_URGENCY, MAX_URGENCY
from skerry.scheduler.simulation.trace import LATEST, Skipped, Trace, TracedJob, TraceError

_Seconds = Annotated[float, Field(ge=0, le=LATEST)]
_Bytes = Annotated[int, Field(ge=0, le=limits.COUNT)]


class _Gpu(BaseModel):
    share: _Bytes = 0


class _Slice(BaseModel):
    profile: str


class _Place(BaseModel):
    cores: str
    gpus: list[_Gpu] = []
    mig: list[_Slice] = []
    memory: _Bytes = 0
    exclusive: bool = False


class _Job(BaseModel):
    id: str
    name: str = ""
    user: str = ""
    t_submit: _Seconds
    t_run: _Seconds | None
    t_inactive: _Seconds | None
    duration: _Seconds = 0
    urgency: Annotated[int, Field(ge=0, le=MAX_URGENCY)] = DEFAULT_URGENCY
    placement: list[_Place] = []


class _Listing(BaseModel):
    jobs: list[_Job]
    next: Any = None


class _NodeAmounts(NamedTuple):
    amounts: tuple[tuple[str, int], ...]  # by resource type
    exclusive: bool


def read(
    document: object, most: int | None, request_of: Callable[[str], Request] | None = None
) -> Trace:
    """Read a listing. Unless `request_of` gives a job's true request, its placement stands in."""
    document = {"jobs": document} if isinstance(document, list) else document
    try:
        listing = _Listing.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        problem = f"{pointer_to('', *fault['loc'])}: {fault['msg'].lower()}"
        raise TraceError(f"{problem}; expected what `skerry jobs --json` prints") from None
    # Listings put the newest first, and the jobs of one submission share their time.
    oldest_first = listing.jobs[::-1]
    oldest_first.sort(key=lambda job: job.t_submit)
    trace = Trace.of((_entry(job, request_of) for job in oldest_first), most)
    if listing.next is not None:
        note = "the listing has only the newest jobs; `skerry jobs --json --limit 0` lists all"
        trace = trace.noting(note)
    if request_of is None:
        trace = trace.noting("a listing has no jobspecs, so each job asks for what it was given")
    return trace.noting("dependencies, groups, holds, retries and preemption are not replayed")


def _entry(job: _Job, request_of: Callable[[str], Request] | None) -> TracedJob | Skipped:
    if job.t_inactive is None:
        return Skipped(job.id, "has not ended")
    if job.t_run is None:
        return Skipped(job.id, "ended before it started")
    if request_of is None and not job.placement:
        return Skipped(job.id, "has no placement")
    try:
        amounts = map(_amounts, job.placement)
        request = request_of(job.id) if request_of else _request(tuple(amounts))
    except FormatError as error:
        raise TraceError(f"job {job.id}: {error}") from None
    run_time = max(job.t_inactive - job.t_run, 0)
    run_time = min(run_time, job.duration or run_time)  # the rest is the time that stopping it took
    limit, urgency = job.duration, job.urgency or DEFAULT_URGENCY  # it ran, so it was not held
    return TracedJob(job.id, job.name, job.user, job.t_submit, run_time, limit, request, urgency)


def _amounts(place: _Place) -> _NodeAmounts:
    amounts = {
        "core": idset.decode_mask(place.cores).bit_count(),
        "gpu": sum(not gpu.share for gpu in place.gpus),
        "gpu-memory": max((gpu.share for gpu in place.gpus), default=0),
        "memory": place.memory,
        **Counter(sorted(f"mig-{piece.profile}" for piece in place.mig)),
    }
    if not any(amounts.values()):
        raise FormatError("its placement has a node on which it holds nothing")
    return _NodeAmounts(tuple(item for item in amounts.items() if item[1]), place.exclusive)


@lru_cache(maxsize=4096)
def _request(nodes: tuple[_NodeAmounts, ...]) -> Request:
    return Request(tuple(_nodes(Counter(nodes))))


def _nodes(alike: Counter[_NodeAmounts]) -> Iterator[Resource]:
    for number, (each, nodes) in enumerate(sorted(alike.items(), reverse=True)):
        contents = tuple(
            Resource(kind, Count(amount, amount), unit="B" if kind.endswith("memory") else None)
            for kind, amount in each.amounts
        )
        slot = Resource("slot", Count(1, 1), contents, f"task{number}")
        yield Resource("node", Count(nodes, nodes), (slot,), exclusive=each.exclusive or None)
