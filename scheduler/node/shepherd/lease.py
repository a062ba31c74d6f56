"""Ends the parts that the daemon may be about to give up, even if their agent is dead or frozen."""

import math
from collections.abc import Callable, Mapping

from .part import Part
from .processes import now
from .protocol import NODE_LOST, Key


class Lease:
    """One for the node. It covers only the parts whose plans say so."""

    def __init__(self, parts: Mapping[Key, Part], wake_by: Callable[[float], None]) -> None:
        self._parts, self._wake_by = parts, wake_by
        self._notes: dict[Key, str] = {}
        self._ends = math.inf

    def cover(self, key: Key, note: str) -> None:
        self._notes[key] = note
        self._wake_by(self._ends)

    def drop(self, key: Key) -> None:
        self._notes.pop(key, None)

    def renew(self, until: float) -> None:
        self._ends = until
        self._wake_by(until)

    def enforce(self) -> None:
        if now() < self._ends:
            self._wake_by(self._ends)
            return
        while self._notes:
            key, note = self._notes.popitem()
            if (part := self._parts[key]).working and not part.stop_signal:
                part.fail(NODE_LOST, note)
