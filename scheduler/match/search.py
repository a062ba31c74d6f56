"""A backtracking search that replays its attempt.

An attempt is straight-line code that asks its `Trail` at each choice, best option first. After a
dead end it runs again with the last choice that has an alternative changed. Most requests succeed
at once; the others have parts that compete, where the best place for one leaves none for another.

A long search keeps its trail. So it can be interrupted and go on later, and when it has ended,
making it again takes one attempt.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from math import inf
from typing import TypeVar

_Option = TypeVar("_Option")
_Result = TypeVar("_Result")
_LONG = 200  # choices, about 2 ms. Only then is it worth looking for an earlier trail.
_KEPT = 256  # trails
_STEP = 1000  # choices


class DeadEnd(Exception):  # noqa: N818  # not fitting is a result, not an error
    """The choices so far lead to no match."""


class GaveUp(Exception):  # noqa: N818
    """The search used its allowance with arrangements still untried."""


class Interrupted(Exception):  # noqa: N818
    """A match has worked for long. What it found is remembered, so it may be made again."""


class _Tally:
    """The choices that all searches have replayed. Only differences mean anything."""

    choices = 0
    limit = inf  # past which they raise `Interrupted`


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
        self.effort += depth
        return True


_trails: dict[Hashable, Trail] = {}


def explore(
    attempt: Callable[[Trail], _Result], allowance: int, key: Callable[[], Hashable]
) -> _Result | None:
    """Return the first success, or None. `allowance` bounds the choices that are replayed.

    `key` returns all that the attempt depends on.
    """
    trail, is_kept = Trail(), False
    while trail.effort <= allowance:
        effort, trail._position = trail.effort, 0
        try:
            return attempt(trail)
        except DeadEnd:
            has_more = trail._turn_back()
            tally.choices += trail.effort - effort
            if not has_more:
                trail.effort = effort  # The same attempt ends it the next time.
                return None
        # Only after a step of its own, so that every try gets further.
        if is_kept and tally.choices > tally.limit:
            raise Interrupted
        if not is_kept and trail.effort > _LONG:
            tally.limit += trail.effort  # Every try repeats this much.
            trail, is_kept = _trails.setdefault(key(), trail), True
            if len(_trails) > _KEPT:
                del _trails[next(iter(_trails))]
    raise GaveUp


def in_steps(work: Callable[[], object]) -> Iterator[None]:
    """Do work that changes nothing, and yield whenever its searches have gone on for a while."""
    patience = _STEP
    while True:
        tally.limit = tally.choices + patience
        try:
            work()
            return
        except Interrupted:
            patience += 10  # in case not all that it has found is remembered
        finally:
            tally.limit = inf
        yield
