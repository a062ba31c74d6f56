"""The further rules of jobspec version 1 (RFC 25), read strictly."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from skerry.jobspec import limits
from skerry.jobspec.errors import Fault, JobspecError

_ALLOWED_INSIDE = {
    "": (["node"], ["slot"]),
    "node": (["slot"],),
    "slot": (["core"], ["core", "gpu"]),
}


def check_strict_v1(document: dict[str, Any]) -> None:
    """Takes a jobspec that is otherwise valid."""
    found = chain(
        [Fault("/version", "the version must be 1")] if document["version"] != 1 else [],
        _vertex_faults(document["resources"], "", "/resources"),
        _task_faults(document),
    )
    faults = [Fault(at, f"not strict V1: {why}") for at, why in islice(found, limits.FAULTS)]
    if faults:
        raise JobspecError(faults)


def _vertex_faults(vertices: list[Any], parent: str, pointer: str) -> Iterator[Fault]:
    if sorted(vertex["type"] for vertex in vertices) not in _ALLOWED_INSIDE.get(parent, ([],)):
        yield Fault(pointer, "the shape must be [node >] slot > core, with an optional gpu")
        return
    for index, vertex in enumerate(vertices):
        here = f"{pointer}/{index}"
        if isinstance(vertex["count"], str | dict) or vertex["count"] < 1:
            yield Fault(f"{here}/count", "a count must be an integer from 1")
        if "exclusive" in vertex and vertex["type"] != "node":
            yield Fault(f"{here}/exclusive", "only a node may say 'exclusive'")
        yield from _vertex_faults(vertex.get("with", []), vertex["type"], f"{here}/with")


def _task_faults(document: dict[str, Any]) -> Iterator[Fault]:
    task, *others = document["tasks"]
    if others:
        yield Fault("/tasks", "there must be exactly one task")
    if "total" not in task["count"] and task["count"] != {"per_slot": 1}:
        yield Fault("/tasks/0/count", "the count must be 'per_slot: 1' or 'total'")
    if task["slot"] not in _slot_labels(document["resources"]):
        yield Fault("/tasks/0/slot", "the task must name the slot's label")


def _slot_labels(vertices: list[Any]) -> Iterator[str]:
    for vertex in vertices:
        if vertex["type"] == "slot":
            yield vertex["label"]
        yield from _slot_labels(vertex.get("with", []))
