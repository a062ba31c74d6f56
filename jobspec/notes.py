"""What there is to say about a jobspec that is valid."""

from collections.abc import Collection, Iterable

from skerry.jobspec import limits
from skerry.jobspec.errors import Fault
from skerry.jobspec.wording import likely, pointer_to


class Notes:
    # Class attributes, so that the usual jobspec, with nothing to say, pays for no __init__.
    warnings: tuple[Fault, ...] = ()
    unsupported: tuple[Fault, ...] = ()

    def warn(self, pointer: str, message: str) -> None:
        if len(self.warnings) < limits.FAULTS:
            self.warnings += (Fault(pointer, message),)

    def cannot_honour(self, pointer: str, message: str) -> None:
        if len(self.unsupported) < limits.FAULTS:
            self.unsupported += (Fault(pointer, message),)

    def warn_of_unknown(self, pointer: str, keys: Iterable[str], known: Collection[str]) -> None:
        for key in keys:
            if key not in known and len(self.warnings) < limits.FAULTS:
                match = likely(key, known)
                hint = f"; did you mean {match!r}?" if match else ""
                self.warn(pointer_to(pointer, key), f"unknown, and has no effect{hint}")

    def include(self, other: "Notes") -> None:
        self.warnings += other.warnings
        self.unsupported += other.unsupported
