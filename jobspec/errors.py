"""SkerryError is the root of every error that Skerry raises on purpose.

SkerryError
    FormatError      text that is not a valid idset, hostlist, duration, size, job id or R
    JobspecError     an invalid jobspec, with a pointer to each fault
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SkerryError(Exception):
    """Its message is a complete explanation, fit to show to a user."""


class FormatError(SkerryError, ValueError):
    pass


class Fault(NamedTuple):
    pointer: str  # RFC 6901; empty for the whole document
    message: str

    def __str__(self) -> str:
        # A pointer holds the user's keys, which must not act on a terminal.
        pointer = self.pointer if self.pointer.isprintable() else repr(self.pointer)
        return f"{pointer}: {self.message}" if pointer else self.message


class JobspecError(SkerryError, ValueError):
    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = tuple(faults)
        super().__init__("; ".join(map(str, self.faults)))

    def __reduce__(self) -> tuple[type["JobspecError"], tuple[tuple[Fault, ...]]]:
        return type(self), (self.faults,)

    @classmethod
    def at(cls, pointer: str, message: str) -> "JobspecError":
        return cls([Fault(pointer, message)])


@contextmanager
def located(pointer: str) -> Iterator[None]:
    """Turns a FormatError into a JobspecError at `pointer`."""
    try:
        yield
    except FormatError as error:
        raise JobspecError.at(pointer, str(error)) from None
