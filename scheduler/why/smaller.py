"""What smaller request would start now."""

from collections.abc import Callable, Iterator
from typing import Any

from skerry.jobspec import size
from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.why import words

_Path = tuple[int, ...]
_SIZED = ("memory", "gpu-memory")
_MOST_VERTICES_TRIED = 4


def suggest(
    request: Request, short_of: str, would_start: Callable[[Request], bool]
) -> dict[str, Any] | None:
    """One count to lower, and its largest value that starts: first that of the scarce resource."""
    lowerable = [
        (path, vertex)
        for path, vertex in _vertices(request.resources, ())
        if vertex.count.min > 1 and (vertex.type == short_of or vertex.children)
    ]
    lowerable.sort(key=lambda entry: entry[1].type != short_of)
    for path, vertex in lowerable[:_MOST_VERTICES_TRIED]:
        if count := _largest_that_starts(request, path, vertex.count.min, would_start):
            amount = count * size.unit_bytes(vertex.unit) if vertex.type in _SIZED else count
            return {"resource": vertex.type, "count": amount}
    return None


def describe(suggestion: dict[str, Any]) -> str:
    return f"with {words.quantity(suggestion['resource'], suggestion['count'])} it would start now"


def _largest_that_starts(
    request: Request, path: _Path, asked: int, would_start: Callable[[Request], bool]
) -> int:
    starts, fails, trial = 0, asked, 1  # On a full cluster the first trial settles it.
    while fails - starts > 1:
        if would_start(request._replace(resources=_with_count(request.resources, path, trial))):
            starts = trial
        else:
            fails = trial
        trial = (starts + fails) // 2
    return starts


def _vertices(resources: tuple[Resource, ...], path: _Path) -> Iterator[tuple[_Path, Resource]]:
    for position, vertex in enumerate(resources):
        yield (*path, position), vertex
        yield from _vertices(vertex.children, (*path, position))


def _with_count(resources: tuple[Resource, ...], path: _Path, count: int) -> tuple[Resource, ...]:
    position, vertex = path[0], resources[path[0]]
    if path[1:]:
        vertex = vertex._replace(children=_with_count(vertex.children, path[1:], count))
    else:
        vertex = vertex._replace(count=Count(count, count))
    return (*resources[:position], vertex, *resources[position + 1 :])
