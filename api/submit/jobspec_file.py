"""Jobspec files named on the command line."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.jobspec import document, limits
from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.parse import parse


def read(name: str) -> bytes:
    """The file, or standard input for `-`; cut off just past the size that parsing refuses."""
    if name == "-":
        return sys.stdin.buffer.read(limits.DOCUMENT_BYTES + 1)
    with Path(name).open("rb") as file:
        return file.read(limits.DOCUMENT_BYTES + 1)


def entries(name: str) -> list[tuple[str, Any]]:
    """What the file holds, unchecked: one jobspec or a list of them, each with a name for it."""
    found = document.read(read(name))
    if found and isinstance(found, list) and all(isinstance(each, dict) for each in found):
        return [(f"{name}#{index}", each) for index, each in enumerate(found)]
    return [(name, found)]


def load_all(names: list[str]) -> list[tuple[str, dict[str, Any]]]:
    """The files' jobspecs in order, each with a name for it."""
    loaded = {name: list(_load(name)) for name in dict.fromkeys(names)}
    return [entry for name in names for entry in loaded[name]]


def _load(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    label = name
    try:
        for label, data in entries(name):
            yield label, parse(data).document
    except JobspecError as error:
        raise SkerryError(f"{label}: {error}") from error
