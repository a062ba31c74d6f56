"""How many of a resource a jobspec accepts: a number, a range (RFC 45) or a list."""

import re
from typing import Any, NamedTuple

from skerry.jobspec import idset, limits
from skerry.jobspec.errors import FormatError, quote

_NUMBER = "([1-9][0-9]{0,17})"
_RANGE = re.compile(rf"{_NUMBER}(?:-{_NUMBER}|\+)(?::{_NUMBER}(?::([+*^]))?)?")


class Count(NamedTuple):
    """The acceptable numbers of a resource."""

    min: int
    max: int | None  # None is unbounded; a plain number has min == max
    operator: str = "+"
    operand: int = 1
    runs: tuple[tuple[int, int], ...] = ()  # a list of counts, as inclusive runs; else empty

    def largest(self, limit: int) -> int:
        """Return the largest acceptable count up to `limit`, or 0 if there is none."""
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


def parse(written: float | str | dict[str, Any]) -> Count:
    """Read a `count` that the schema has accepted."""
    if isinstance(written, str):
        count = _parse_text(written)
    elif isinstance(written, dict):
        most = int(written["max"]) if "max" in written else None
        step = written.get("operator", "+"), int(written.get("operand", 1))
        count = Count(int(written["min"]), most, *step)
    else:
        return Count(int(written), int(written))
    if count.max is not None and count.max < count.min:
        raise FormatError(f"max ({count.max}) is below min ({count.min})")
    if max(count.min, count.max or 0, count.operand) > limits.COUNT:
        raise FormatError(f"a count may be at most {limits.COUNT}")
    if count.operator != "+" and count.operand < 2:
        raise FormatError(f"the operator {count.operator} needs an operand of at least 2")
    if count.operator == "^" and count.min < 2:
        raise FormatError("the operator ^ needs a min of at least 2")
    return count


def _parse_text(text: str) -> Count:
    bracketed = text.startswith("[") and text.endswith("]")
    if match := _RANGE.fullmatch(text[1:-1] if bracketed else text):
        least, most, operand, operator = match.groups()
        return Count(int(least), int(most) if most else None, operator or "+", int(operand or 1))
    if text.count(",") >= limits.COUNT_RUNS:
        raise FormatError(f"a list of counts may have at most {limits.COUNT_RUNS} entries")
    try:
        runs = idset.decode_runs(text)
    except FormatError:
        runs = ()
    if not runs or runs[0][0] < 1:
        raise FormatError(
            f"{quote(text)} is not a count: expected a number from 1 with no leading zero, "
            "a range such as 2-8, 2+ or 2-32:2:*, or an ascending list such as 4,9,16"
        )
    return Count(runs[0][0], runs[-1][1], runs=runs if len(runs) > 1 else ())
