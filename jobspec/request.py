"""Reads what decides where a job fits: its resources, constraints, GPU filter and locality."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from skerry.jobspec import constraint, count, limits, size
from skerry.jobspec.errors import JobspecError, located, quote
from skerry.jobspec.model import GpuFilter, Request, Resource
from skerry.jobspec.notes import Notes

_SLOT_TYPES = ("slot", "xor_slot")
_SIZED_TYPES = ("memory", "gpu-memory")
_COUNTED_TYPES = ("node", "socket", "numanode", "slot", "core", "gpu", "mig")
_NEVER_ZERO = ("node", "slot", "core")


class Slot(NamedTuple):
    """What tasks need to know of a labelled slot."""

    least: int  # how many the job gets at least, over all its nodes
    exact: bool  # no range above it can make that more
    contents: dict[str, int]  # the least of each type in one slot


class Layout(NamedTuple):
    """A request, with what tasks need to know of it. Shared between jobs: never changed."""

    request: Request
    slots: dict[str, Slot]  # by label
    notes: Notes


def read_layout(
    resources: list[Any], constraints: Any, gpu: dict[str, str] | None, locality: str | None
) -> Layout:
    notes = Notes()
    tree = _TreeReader(notes).read(resources, "/resources", depth=1)
    slots = dict(_slots(tree, least=1, exact=True))
    if not slots:
        found = ", ".join(map(quote, _contents(tree))) or "nothing"
        raise JobspecError.at("/resources", f"tasks need a vertex of type 'slot'; found {found}")
    if gpu and not any(kind.startswith(("gpu", "mig")) for kind in _contents(tree)):
        why = "it chooses among GPUs, but the job asks for none; say how many"
        notes.cannot_honour("/attributes/system/gpu", why)
    request = Request(
        tree,
        constraint.parse(constraints, "/attributes/system/constraints") if constraints else None,
        _gpu_filter(gpu) if gpu else None,
        locality == "required",
    )
    return Layout(request, slots, notes)


class _TreeReader:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._vertices = 0
        self._label_parents: dict[str, str] = {}

    def read(self, vertices: list[Any], pointer: str, depth: int) -> tuple[Resource, ...]:
        self._vertices += len(vertices)
        if self._vertices > limits.VERTICES:
            raise JobspecError.at(pointer, f"more than the limit of {limits.VERTICES} vertices")
        if depth > limits.RESOURCE_DEPTH:
            raise JobspecError.at(pointer, f"deeper than the limit of {limits.RESOURCE_DEPTH}")
        read = [self._vertex(each, f"{pointer}/{i}", depth) for i, each in enumerate(vertices)]
        return tuple([resource for resource in read if resource.count.min])

    def _vertex(self, vertex: dict[str, Any], pointer: str, depth: int) -> Resource:
        kind, label, unit = vertex["type"], vertex.get("label"), vertex.get("unit") or None
        if type(written := vertex["count"]) is int:  # cannot be at fault, and `located` is slow
            amount = count.Count(written, written)
        else:
            with located(f"{pointer}/count"):
                amount = count.parse(written)
        if amount.min == 0 and kind in _NEVER_ZERO:
            raise JobspecError.at(f"{pointer}/count", f"expected at least 1 {kind}, found 0")
        if kind in _SIZED_TYPES:
            with located(f"{pointer}/unit"):
                size.unit_bytes(unit)
        if label is not None:
            self._claim_label(label, kind, pointer)
        if kind not in _COUNTED_TYPES or unit or "id" in vertex:
            self._note(vertex, pointer)
        inside = vertex.get("with")
        children = () if inside is None else self.read(inside, f"{pointer}/with", depth + 1)
        if kind == "slot" and label is None:
            raise JobspecError.at(f"{pointer}/label", "a slot needs a label, for tasks to name")
        if kind == "slot" and not children:
            raise JobspecError.at(f"{pointer}/with", "a slot must hold at least one resource")
        return Resource(kind, amount, children, label, vertex.get("exclusive"), unit)

    def _claim_label(self, label: str, kind: str, pointer: str) -> None:
        parent = pointer.rpartition("/")[0]
        if label not in self._label_parents:
            self._label_parents[label] = parent
        elif kind == "slot" and self._label_parents[label] == parent:
            why = "sibling slots with one label are alternatives, which are not supported"
            self._notes.cannot_honour(pointer, why)
        elif not self._notes.unsupported:  # alternatives may repeat labels
            raise JobspecError.at(f"{pointer}/label", f"the label {quote(label)} is used twice")

    def _note(self, vertex: dict[str, Any], pointer: str) -> None:
        kind = vertex["type"]
        if kind == "xor_slot":
            self._notes.cannot_honour(f"{pointer}/type", "xor_slot is not supported")
        if "id" in vertex:
            why = "a resource cannot be chosen by id; choose nodes with a constraint"
            self._notes.cannot_honour(f"{pointer}/id", why)
        if vertex.get("unit") and kind in _COUNTED_TYPES:
            why = f"the type {kind!r} is counted, and takes no unit"
            self._notes.cannot_honour(f"{pointer}/unit", why)
        meant = kind.lower().removesuffix("s").replace("_", "-").replace("cpu", "core")
        if meant != kind and meant in _COUNTED_TYPES + _SIZED_TYPES:
            self._notes.warn(f"{pointer}/type", f"not a built-in type; did you mean {meant!r}?")


def _slots(tree: tuple[Resource, ...], least: int, exact: bool) -> Iterator[tuple[str, Slot]]:
    """Find the labelled slots, inner ones before those that hold them."""
    for resource in tree:
        if not resource.children and resource.type not in _SLOT_TYPES:
            continue
        here = least * resource.count.min, exact and resource.count.min == resource.count.max
        yield from _slots(resource.children, *here)
        if resource.type in _SLOT_TYPES and resource.label:
            yield resource.label, Slot(*here, _contents(resource.children))


def _contents(tree: tuple[Resource, ...]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for resource in tree:
        least = resource.count.min
        totals[resource.type] = totals.get(resource.type, 0) + least
        for kind, each in _contents(resource.children).items() if resource.children else ():
            totals[kind] = totals.get(kind, 0) + each * least
    return totals


def _gpu_filter(gpu: dict[str, str]) -> GpuFilter:
    with located("/attributes/system/gpu/min_memory"):
        return GpuFilter(gpu.get("model"), size.parse(gpu.get("min_memory", "0B")))
