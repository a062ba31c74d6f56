"""Skerry's errors, and how their messages quote what a user wrote.

SkerryError
    FormatError      text that is not a valid idset, hostlist, duration, size, job id or R
    JobspecError     an invalid jobspec, with a pointer to each fault
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SkerryError(Exception):
    """The root of every deliberate error. Its message is complete, and fit for a user."""


class FormatError(SkerryError, ValueError):
    """Text that is not in the format expected."""


class Fault(NamedTuple):
    """What is wrong at one place in a document."""

    pointer: str  # RFC 6901; empty for the whole document
    message: str

    def __str__(self) -> str:
        # A pointer holds the user's keys, which must not act on a terminal.
        pointer = self.pointer if self.pointer.isprintable() else repr(self.pointer)
        return f"{pointer}: {self.message}" if pointer else self.message


class JobspecError(SkerryError, ValueError):
    """An invalid jobspec."""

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
    """Turn a FormatError into a JobspecError at `pointer`."""
    try:
        yield
    except FormatError as error:
        raise JobspecError.at(pointer, str(error)) from None


_SHOWN_LENGTH = 60
_KEY_LENGTH = 4096  # A longer key is cut, or one fault could be as large as its document.
# What other schedulers call our words. By spelling alone, "cpus" would be taken for "gpus".
_SYNONYMS = {
    "cpu": ("core", "cores"),
    "cpus": ("cores", "core"),
    "ncpus": ("cores",),
    "cmd": ("command",),
    "env": ("environment",),
    "mem": ("memory",),
    "time": ("duration",),
    "time_limit": ("duration",),
    "timeout": ("duration",),
    "walltime": ("duration",),
    "workdir": ("cwd",),
}


def quote(text: str) -> str:
    """Return the text short, and with control characters escaped, so that it is safe to print."""
    return repr(text) if len(text) <= _SHOWN_LENGTH else repr(text[:_SHOWN_LENGTH]) + "..."


def likely(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of."""
    from difflib import get_close_matches

    by_lower_case = {each.lower(): each for each in sorted(known)}
    word = word[:_SHOWN_LENGTH].lower()
    matches = [each for each in _SYNONYMS.get(word, ()) if each in by_lower_case]
    matches = matches or get_close_matches(word, by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the likely one, or all of them."""
    known = sorted(known)
    match = likely(word, known)
    return f"did you mean {match!r}?" if match else f"expected one of: {', '.join(known)}"


def pointer_to(parent: str, *keys: str | int) -> str:
    """Return an RFC 6901 pointer to something inside `parent`."""
    shown = (str(key)[:_KEY_LENGTH] for key in keys)
    return parent + "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in shown)


def too_deep(limit: int) -> JobspecError:
    return JobspecError.at("", f"the document is nested deeper than the limit of {limit}")


def repeated_key(parent: str, key: str) -> JobspecError:
    return JobspecError.at(pointer_to(parent, key), f"the key {quote(key)} is given twice")
