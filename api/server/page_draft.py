"""A jobspec that someone is still typing: what it stands for, or the lines that are at fault."""

from contextlib import suppress
from typing import Any

import yaml

from skerry.api.server import bodies
from skerry.jobspec.errors import Fault, JobspecError

_LOCATED_BYTES = 8 << 10  # Lines take a second reading, whose depth only this bounds.


def read(body: bytes) -> dict[str, Any]:
    """A fault is an ordinary answer here, since most keystrokes leave one."""
    try:
        jobspec = bodies.read_jobspec(body)
    except JobspecError as error:
        return {"jobspec": None, "errors": _located(body, error.faults), "warnings": []}
    return {"jobspec": jobspec.document, "errors": [], "warnings": _located(body, jobspec.warnings)}


def _located(body: bytes, faults: tuple[Fault, ...]) -> list[dict[str, Any]]:
    root = None
    if any(fault.pointer for fault in faults) and len(body) <= _LOCATED_BYTES:
        with suppress(yaml.YAMLError, RecursionError):
            root = yaml.compose(body, yaml.CSafeLoader)
    return [fault._asdict() | {"line": _line(root, fault.pointer)} for fault in faults]


def _line(node: yaml.Node | None, pointer: str) -> int | None:
    """Of the deepest part of the pointer that the text has."""
    line = None
    for step in pointer.split("/")[1:]:
        entries = {}
        if isinstance(node, yaml.MappingNode):
            entries = {k.value: (k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)}
        elif isinstance(node, yaml.SequenceNode):
            entries = {str(index): (item, item) for index, item in enumerate(node.value)}
        if not (entry := entries.get(step.replace("~1", "/").replace("~0", "~"))):
            break
        line, node = entry[0].start_mark.line + 1, entry[1]
    return line
