"""What smaller request would start now."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from skerry.jobspec import size
from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.need import SIZED
from skerry.scheduler.why import words

_Path = tuple[int, ...]
_MOST_VERTICES_TRIED = 4
_PRECISION = 32  # A large count is found to within this part of it: each trial of one is slow.


class Suggestion(NamedTuple):
    resource: str
    count: int  # type: ignore[assignment]  # hides tuple.count
    within: str | None  # the type of the vertex above it, if the request has several of those

    def __str__(self) -> str:
        each = f" in each {words.noun(self.within)}" if self.within else ""
        amount = words.quantity(self.resource, words.at_most(self.resource, self.count))
        return f"with {amount}{each} it would start now"


def suggest(
    request: Request, short_of: str, available: int, would_start: Callable[[Request], bool]
) -> Suggestion | None:
    """One count to lower, and its largest value that starts: first that of the scarce resource."""
    lowerable = [
        (path, vertex)
        for path, vertex in _vertices(request.resources, ())
        if vertex.count.min > 1 and (vertex.type == short_of or vertex.children)
    ]
    lowerable.sort(key=lambda entry: entry[1].type != short_of)
    for path, vertex in lowerable[:_MOST_VERTICES_TRIED]:
        unit = size.unit_bytes(vertex.unit) if vertex.type in SIZED else 1
        likely = available // unit
        if count := _largest_that_starts(request, path, vertex.count.min, likely, would_start):
            return Suggestion(vertex.type, count * unit, _repeated_above(request.resources, path))
    return None


def _repeated_above(resources: tuple[Resource, ...], path: _Path) -> str | None:
    above = []
    for position in path[:-1]:
        above.append(resources[position])
        resources = above[-1].children
    return above[-1].type if any(vertex.count.max != 1 for vertex in above) else None


def _largest_that_starts(
    request: Request, path: _Path, asked: int, likely: int, would_start: Callable[[Request], bool]
) -> int:
    starts, fails, trial = 0, asked, 1  # On a full cluster the first trial settles it.
    while fails - starts > max(1, starts // _PRECISION):
        if would_start(request._replace(resources=_with_count(request.resources, path, trial))):
            starts = trial
        else:
            fails = trial
        trial = likely if starts < likely < fails else (starts + fails) // 2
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
