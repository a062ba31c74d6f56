"""Jobspec files named on the command line."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from skerry.api.submit import Document
from skerry.jobspec import document, limits
from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.parser import parse


def entries(name: str) -> list[tuple[str, object]]:
    """Return the file's one jobspec or its list of them, unchecked, each with a label."""
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
        found = document.read(file.read(limits.DOCUMENT_BYTES + 1))  # just enough to be refused
    if found and isinstance(found, list) and all(isinstance(each, dict) for each in found):
        return [(f"{name}#{index}", each) for index, each in enumerate(found)]
    return [(name, found)]


def load_all(names: list[str]) -> list[tuple[str, Document]]:
    """Return the files' jobspecs, validated and in order, each with a label."""
    loaded = {name: list(_load(name)) for name in dict.fromkeys(names)}
    return [entry for name in names for entry in loaded[name]]


def _load(name: str) -> Iterator[tuple[str, Document]]:
    label = name
    try:
        for label, data in entries(name):
            yield label, parse(data).document
    except JobspecError as error:
        raise SkerryError(f"{label}: {error}") from error
