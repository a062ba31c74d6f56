"""A JGF document as the tree of its containment subsystem, with Fluxion's defaults filled in."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from skerry.jobspec import limits
from skerry.jobspec.errors import SkerryError, quote
from skerry.scheduler.graph import fields
from skerry.scheduler.graph.fields import field, optional
from skerry.scheduler.model.cluster import ClusterError

CONTAINMENT = "containment"
_MAX_DEPTH = 32

_T = TypeVar("_T")

_index = fields.whole(-1, 1 << 63)
_amount = fields.whole(0, limits.COUNT)


@dataclass(slots=True)
class Vertex:
    """A vertex of the containment subsystem, with those inside it."""

    type: str
    name: str
    id: int  # within its type; -1 if it has none
    rank: int  # -1 if it has none
    size: int
    unit: str
    properties: tuple[tuple[str, str], ...]
    children: list["Vertex"]


class _Entry(NamedTuple):
    key: str
    vertex: Vertex | None  # None outside the containment subsystem
    subsystems: tuple[str, ...]


class _Edge(NamedTuple):
    source: str
    target: str
    contains: bool


def compact(item: dict[str, Any]) -> Any:
    """Shrink an object as it is parsed, so that a large file's raw objects are never all held.

    A faulty object stays as it is, for `read_tree` to report with its position.
    """
    try:
        if "source" in item:
            return _edge(item)
        return _entry(item) if "metadata" in item else item
    except SkerryError:
        return item


def read_tree(graph: Any) -> tuple[Vertex, set[str]]:
    """Return the root, and the names of the other subsystems, which are left out."""
    vertices: dict[str, Vertex | None] = {}
    subsystems: set[str] = set()
    for position, item in enumerate(field(graph, "nodes", fields.sequence)):
        try:
            entry = item if isinstance(item, _Entry) else _entry(item)
            if entry.key in vertices:
                raise ClusterError(f"an earlier vertex also has the id {quote(entry.key)}")
        except SkerryError as error:
            raise ClusterError(f"graph.nodes[{position}]: {error}") from None
        vertices[entry.key] = entry.vertex
        subsystems.update(entry.subsystems)
    parents = _connect(vertices, optional(graph, "edges", fields.sequence, []))
    contained = {key: vertex for key, vertex in vertices.items() if vertex}
    return _only_root(contained, parents), subsystems - {CONTAINMENT}


def _entry(item: Any) -> _Entry:
    key = field(item, "id", _key)
    metadata = field(item, "metadata", fields.mapping)
    paths = field(metadata, "paths", fields.mapping)
    vertex = _vertex(metadata, paths) if CONTAINMENT in paths else None
    return _Entry(key, vertex, _shared(tuple(paths)))


def _edge(item: Any) -> _Edge:
    source, target = field(item, "source", _key), field(item, "target", _key)
    return _Edge(source, target, optional(item, "metadata", _contains, True))


def _key(value: Any) -> str:
    return str(value) if type(value) is int else fields.text(value)


@lru_cache(maxsize=4096)
def _shared(value: _T) -> _T:
    """Return an equal value that was seen before: the same few names fill every node."""
    return value


def _vertex(metadata: dict[str, Any], paths: dict[str, Any]) -> Vertex:
    path = field(paths, CONTAINMENT, fields.text)
    name = optional(metadata, "name", fields.text, "") or path.rpartition("/")[2]
    number = optional(metadata, "id", _index, None)
    if number is None:
        digits = name[len(name.rstrip("0123456789")) :]
        number = int(digits[-18:] or -1)
    return Vertex(
        _shared(field(metadata, "type", fields.text)),
        _shared(name),
        number,
        optional(metadata, "rank", _index, -1),
        optional(metadata, "size", _amount, 1),
        optional(metadata, "unit", fields.text, ""),
        _shared(optional(metadata, "properties", _properties, ())),
        [],
    )


def _properties(value: Any) -> tuple[tuple[str, str], ...]:
    return tuple([(key, fields.text(each)) for key, each in fields.mapping(value).items()])


def _connect(vertices: dict[str, Vertex | None], edges: list[Any]) -> dict[str, Vertex]:
    parents: dict[str, Vertex] = {}
    for position, item in enumerate(edges):
        try:
            source, target, contains = item if isinstance(item, _Edge) else _edge(item)
            for key in (source, target):
                if key not in vertices:
                    raise ClusterError(f"no vertex has the id {quote(key)}")
            parent, child = vertices[source], vertices[target]
            if not (parent and child and contains):
                continue
            if target not in parents:
                parents[target] = parent
                parent.children.append(child)
            elif parents[target] is not parent:
                both = f"{quote(parents[target].name)} and {quote(parent.name)}"
                raise ClusterError(f"{quote(child.name)} is inside both {both}")
        except SkerryError as error:
            raise ClusterError(f"graph.edges[{position}]: {error}") from None
    return parents


def _contains(metadata: Any) -> bool:
    """Return whether an edge is one of containment. Older files also have edges up, named "in"."""
    relations = fields.mapping(metadata).get("name")
    if isinstance(relations, dict):
        return bool(relations.get(CONTAINMENT, "in") != "in")
    return optional(metadata, "subsystem", fields.text, CONTAINMENT) == CONTAINMENT


def _only_root(vertices: dict[str, Vertex], parents: dict[str, Vertex]) -> Vertex:
    if not vertices:
        raise ClusterError("it describes no nodes")
    roots = [vertex for key, vertex in vertices.items() if key not in parents]
    if len(roots) > 1:
        first, second = (quote(root.name) for root in roots[:2])
        raise ClusterError(f"no edge leads to {first} or to {second}, but a graph has one root")
    level, reached = roots, 0
    for _ in range(_MAX_DEPTH):
        reached += len(level)
        level = [child for vertex in level for child in vertex.children]
    if level:
        raise ClusterError(f"the graph is deeper than the limit of {_MAX_DEPTH} levels")
    if reached < len(vertices):
        raise ClusterError("the graph's edges form a cycle")
    return roots[0]
