"""Work that one event brings about for any number of jobs, done a bounded share at a time.

A piece of work is an iterator. After each of its steps the jobs may be stored, and a restart must
find from them what is still to be done, since the agenda itself is never stored.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

Steps = Iterator[None]

# The work of one turn: some 15 ms with its commit. The unit is about 3 microseconds.
_TURN_BUDGET = 5000
_SHARES = 4  # Older work gets one of these however much is new, and takes turns by as much.


@dataclass(slots=True)
class Ticket:
    """Stands for all that follows from one event. That is done once `open` is 0."""

    open: int = 0  # pieces of work


class Agenda:
    """The work that is due. What is new comes first, and what is left over takes turns."""

    def __init__(self) -> None:
        self.left: float = _TURN_BUDGET  # Whoever does work takes its cost from this.
        self._rest_of_step: deque[Callable[[], None]] = deque()
        self._new: deque[Steps] = deque()
        self._left_over: deque[tuple[Steps, Ticket]] = deque()

    def __bool__(self) -> bool:
        return bool(self._left_over)

    def add(self, steps: Steps) -> None:
        self._new.append(steps)

    def then(self, action: Callable[[], None]) -> None:
        """Add to the present step what must not be parted from it, but cannot be done inside it."""
        self._rest_of_step.append(action)

    def finish_step(self) -> None:
        while self._rest_of_step:
            self._rest_of_step.popleft()()

    def work_on_new(self) -> Ticket | None:
        """Do what the budget allows of the work just added. Return a ticket if some is left."""
        if not (self._new or self._rest_of_step):
            return None
        self._work(ticket := Ticket(), 0)
        return ticket if ticket.open else None

    def work_on_old(self) -> None:
        self.top_up()
        while self._left_over and self.left > 0:
            self._work(self._resume(), max(self.left - _TURN_BUDGET / _SHARES, 0))

    def work_on_all(self) -> None:
        """Do everything, whatever it costs."""
        while self._left_over:
            self._resume()
        self._work(Ticket(), -inf)
        self.renew()

    def top_up(self) -> None:
        self.left = max(self.left, _TURN_BUDGET / _SHARES)

    def renew(self) -> None:
        self.left = _TURN_BUDGET

    def _resume(self) -> Ticket:
        steps, ticket = self._left_over.popleft()
        ticket.open -= 1
        self._new.append(steps)
        return ticket

    def _work(self, ticket: Ticket, floor: float) -> None:
        """Do new work until so much of the budget is left, and leave the rest over."""
        new = self._new
        self.finish_step()
        while new and self.left > floor:
            for _ in new[0]:
                self.left -= 1
                if self._rest_of_step:
                    self.finish_step()
                if self.left <= floor:
                    break
            else:
                new.popleft()
        ticket.open += len(new)
        while new:
            self._left_over.append((new.popleft(), ticket))
