"""A number for each node, held as a set of nodes for each binary digit.

An operation costs a few mask operations for each digit, however many nodes there are. The queue
uses columns too, with waiting jobs in the place of nodes.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from skerry.scheduler.match.bits import ascending

# For each bit of a byte, the table that translates a byte to that bit as "0" or "1".
_BIT_OF = [bytes(b"01"[byte >> bit & 1] for byte in range(256)) for bit in range(8)]


class Column:
    """Numbers that are never negative, and never changed. `digits` has the lowest first."""

    __slots__ = ("digits",)

    def __init__(self, digits: Iterable[int] = ()) -> None:
        self.digits = list(digits)
        while self.digits and not self.digits[-1]:
            self.digits.pop()

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "Column":
        """Return the column of these numbers, which are by rank."""
        width = (max(numbers, default=0).bit_length() + 7) // 8
        rows = b"".join([number.to_bytes(width, "little") for number in reversed(numbers)])
        digits: list[int] = []
        for plane in (rows[byte::width] for byte in range(width)):
            is_zero = not plane.strip(b"\0")
            digits += (0 if is_zero else int(plane.translate(bit), 2) for bit in _BIT_OF)
        return cls(digits)

    @classmethod
    def counting(cls, sets: Iterable[int]) -> "Column":
        """Return the column that says how many of the sets each node is in."""
        return sum((cls([nodes]) for nodes in sets), cls())

    def extended(self, first: int, numbers: Sequence[int]) -> "Column":
        """Return the column with these numbers from that rank on, where it has none yet."""
        if numbers.count(numbers[0]) == len(numbers):
            return self.flipped({numbers[0]: (1 << len(numbers)) - 1 << first})
        pairs = zip_longest(self.digits, Column.of(numbers).digits, fillvalue=0)
        return Column([own | more << first for own, more in pairs])

    def flipped(self, changes: Mapping[int, int]) -> "Column":
        """Return the column with each key XORed into the numbers of the nodes that it maps to."""
        digits = self.digits + [0] * (max(changes, default=0).bit_length() - len(self.digits))
        for number, nodes in changes.items():
            for place in ascending(number):
                digits[place] ^= nodes
        return Column(digits)

    def digit(self, place: int) -> int:
        return self.digits[place] if place < len(self.digits) else 0

    def total(self, nodes: int) -> int:
        return sum((digit & nodes).bit_count() << place for place, digit in enumerate(self.digits))

    def at_least(self, number: int, nodes: int) -> int:
        return at_least(self.digits, number, nodes)

    def greatest(self, nodes: int) -> tuple[int, int]:
        """Return the greatest number among the nodes, and those that have it."""
        number = 0
        for digit in reversed(self.digits):
            number <<= 1
            if having := nodes & digit:
                number, nodes = number | 1, having
        return number, nodes

    def below(self, other: "Column") -> int:
        """Return the nodes whose number is less than in the other column."""
        less = 0
        for own, theirs in zip_longest(self.digits, other.digits, fillvalue=0):
            less ^= (less ^ theirs) & (own ^ theirs)
        return less

    def only(self, nodes: int) -> "Column":
        """Return the column with 0 on all other nodes."""
        return Column([digit & nodes for digit in self.digits])

    def replaced(self, nodes: int, other: "Column") -> "Column":
        """Return the column with the other's numbers on those nodes."""
        if not nodes:
            return self
        pairs = zip_longest(self.digits, other.digits, fillvalue=0)
        return Column([own ^ (own ^ theirs) & nodes for own, theirs in pairs])

    def lesser(self, other: "Column") -> "Column":
        return self.replaced(other.below(self), other)

    def greater(self, other: "Column") -> "Column":
        return self.replaced(self.below(other), other)

    def __add__(self, other: "Column") -> "Column":
        digits, carry = [], 0
        for own, theirs in zip_longest(self.digits, other.digits, fillvalue=0):
            either = own ^ theirs
            digits.append(either ^ carry)
            carry = own & theirs | either & carry
        return Column([*digits, carry])

    def __floordiv__(self, divisor: int) -> "Column":
        """Divide as on paper: take the divisor from the leading digits wherever it goes."""
        zeros = (divisor & -divisor).bit_length() - 1
        rest, divisor = [*self.digits[zeros:], 0], divisor >> zeros
        if divisor == 1:
            return Column(rest)
        width, quotient = divisor.bit_length() + 1, []
        everyone = (1 << max(rest).bit_length()) - 1
        for shift in range(len(rest) - width, -1, -1):
            goes = Column(rest[shift : shift + width]).at_least(divisor, everyone)
            quotient.append(goes)
            borrow = 0
            for place in range(width if goes and shift else 0):
                digit, taken = rest[shift + place], goes if divisor >> place & 1 else 0
                rest[shift + place] = digit ^ taken ^ borrow
                borrow = (taken | borrow) & ~digit | taken & borrow
        return Column(reversed(quotient))


ZERO = Column()


def at_least(digits: Sequence[int], number: int, nodes: int) -> int:
    """Return those of the nodes whose digits make no less than the number."""
    if number.bit_length() > len(digits):
        return 0
    enough = nodes  # by the digits seen so far, from the lowest
    for place, digit in enumerate(digits):
        if number >> place & 1:
            enough &= digit
        elif enough is not nodes:
            enough |= digit
    return enough & nodes


def best_of(nodes: int, needs: Sequence[tuple[Column, int]]) -> int:
    """Return the nodes that no other beats: by more of something needed, and less of nothing.

    Each column comes with the number beyond which more is no better. Of equals, the first stands.
    """
    sufficient = [column.at_least(wanted, nodes) for column, wanted in needs]
    found = 0
    while nodes:
        best, unbeaten = nodes, 0
        for (column, _), enough in zip(needs, sufficient, strict=True):
            if best & enough:
                best &= enough
            else:
                number, best = column.greatest(best)
                unbeaten |= column.at_least(number + 1, nodes)
        found |= best & -best
        nodes = unbeaten
    return found
