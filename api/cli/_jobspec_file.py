"""Jobspec files named on the command line."""

import sys
from pathlib import Path

from skerry.jobspec import limits
from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import load as load_bytes


def read(name: str) -> bytes:
    """The file, or standard input for `-`; cut off just past the size that parsing refuses."""
    if name == "-":
        return sys.stdin.buffer.read(limits.DOCUMENT_BYTES + 1)
    with Path(name).open("rb") as file:
        return file.read(limits.DOCUMENT_BYTES + 1)


def load(name: str) -> Jobspec:
    try:
        return load_bytes(read(name))
    except JobspecError as error:
        raise SkerryError(f"{name}: {error}") from error
