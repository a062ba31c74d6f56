"""A backtracking search that replays its attempt.

An attempt is straight-line code that asks its `Trail` at each choice, best option first. After a
dead end it runs again with the last choice that has an alternative changed. Most requests succeed
at once; the others have parts that compete, where the best place for one leaves none for another.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

_Option = TypeVar("_Option")
_Result = TypeVar("_Result")


class DeadEnd(Exception):  # noqa: N818  # not fitting is a result, not an error
    """The choices so far lead to no match."""


class GaveUp(Exception):  # noqa: N818
    """The search used its allowance with arrangements still untried."""


class Interrupted(Exception):  # noqa: N818
    """A match has searched on many nodes. What it found is remembered, so it may be made again."""


class _Tally:
    """The choices that all searches have replayed. Only differences mean anything."""

    choices = 0


tally = _Tally()


class Trail:
    """The choices that an attempt is to make."""

    __slots__ = ("_position", "_script", "effort")

    def __init__(self) -> None:
        self._script: list[int] = []  # the option to take at each choice; the first, if unlisted
        self._position = 0
        self.effort = 0

    def pick(self, options: Iterable[_Option]) -> _Option:
        position = self._position
        skipped = self._script[position] if position < len(self._script) else 0
        for option in islice(options, skipped, None):
            self._position += 1
            return option
        raise DeadEnd

    def deal(
        self, count: int, capacities: Sequence[tuple[_Option, int]]
    ) -> Iterator[tuple[_Option, int]]:
        """Divide equal things among places, in every way but once each, earlier places first."""
        room = sum(capacity for _, capacity in capacities)
        if room < count:
            raise DeadEnd
        for place, capacity in capacities:
            room -= capacity
            if count and capacity:
                taken = self.pick(range(min(count, capacity), max(count - room, 0) - 1, -1))
                count -= taken
                if taken:
                    yield place, taken

    def _turn_back(self) -> bool:
        script, depth = self._script, self._position
        if not depth:
            return False
        del script[depth:]
        script += [0] * (depth - len(script))
        script[-1] += 1
        self._position = 0
        self.effort += depth
        return True


def explore(attempt: Callable[[Trail], _Result], allowance: int) -> _Result | None:
    """Return the first success, or None. `allowance` bounds the choices that are replayed."""
    trail = Trail()
    try:
        while True:
            try:
                return attempt(trail)
            except DeadEnd:
                if not trail._turn_back():
                    return None
                if trail.effort > allowance:
                    raise GaveUp from None
    finally:
        tally.choices += trail.effort
