"""Collects what is unsupported, or has no effect, in a valid jobspec.

What cannot be honoured refuses the job. Only what cannot change its result is a warning.
"""

from collections.abc import Collection, Iterable
from itertools import islice

from skerry.jobspec import limits
from skerry.jobspec.errors import Fault, likely, pointer_to, suggestion
from skerry.jobspec.validator import known_keys

_HOMES = {
    **dict.fromkeys(known_keys("shortForm"), "is a key of the short form, and not of a jobspec"),
    **dict.fromkeys(known_keys("shellOptions"), "belongs in attributes.system.shell.options"),
    **dict.fromkeys(known_keys("system"), "belongs in attributes.system"),
}


class Notes:
    """A jobspec's warnings, and the reasons to refuse it."""

    # Class attributes, so that the usual jobspec, with nothing to say, pays for no __init__.
    warnings: tuple[Fault, ...] = ()
    unsupported: tuple[Fault, ...] = ()

    def warn(self, pointer: str, message: str) -> None:
        if len(self.warnings) < limits.FAULTS:
            self.warnings += (Fault(pointer, message),)

    def cannot_honour(self, pointer: str, message: str) -> None:
        if len(self.unsupported) < limits.FAULTS:
            self.unsupported += (Fault(pointer, message),)

    def refuse_unknown(self, pointer: str, keys: Iterable[str], known: Collection[str]) -> None:
        for key in keys:
            if key not in known and len(self.unsupported) < limits.FAULTS:
                why = _HOMES.get(key) or f"unknown key; {suggestion(key, known)}"
                self.cannot_honour(pointer_to(pointer, key), why)

    def refuse_mistaken(self, pointer: str, keys: Iterable[str], known: Collection[str]) -> None:
        """Refuse our own keys, misspelt or misplaced. RFC 14 lets another site's keys pass."""
        unknown = (key for key in keys if key not in known)
        for key in islice(unknown, limits.FAULTS):
            if key in _HOMES or likely(key, known):
                self.refuse_unknown(pointer, [key], known)
            else:
                self.warn(pointer_to(pointer, key), "unknown, and has no effect")

    def include(self, other: "Notes") -> None:
        self.warnings += other.warnings
        self.unsupported += other.unsupported
