"""How many of a resource a jobspec accepts: a number, a range (RFC 45) or a list."""

from typing import NamedTuple


class Count(NamedTuple):
    min: int
    max: int | None  # None is unbounded; a plain number has min == max
    operator: str = "+"
    operand: int = 1
    runs: tuple[tuple[int, int], ...] = ()  # a list of counts, as inclusive runs; else empty

    def largest(self, limit: int) -> int:
        """The largest acceptable count that is at most `limit`, or 0 if there is none."""
        if self.max is not None:
            limit = min(limit, self.max)
        if limit < self.min:
            return 0
        if self.runs:
            return max(min(last, limit) for first, last in self.runs if first <= limit)
        if self.operator == "+":
            return limit - (limit - self.min) % self.operand
        count = self.min
        while (following := self._after(count, limit)) <= limit:
            count = following
        return count

    def _after(self, count: int, limit: int) -> int:
        if self.operator == "*":
            return count * self.operand
        # The base is at least 2, so a larger exponent overshoots; do not compute it.
        return count**self.operand if self.operand <= limit.bit_length() else limit + 1
