"""Walks integer masks, which may be thousands of bits wide."""

from collections.abc import Iterator

_WINDOW = 120  # bits walked at a time, so that each step works on a short integer
_WINDOW_MASK = (1 << _WINDOW) - 1


def ascending(mask: int) -> Iterator[int]:
    base = 0
    while mask:
        skipped = (mask ^ (mask - 1)).bit_length() - 1
        base += skipped
        yield base  # callers often want just one
        mask >>= skipped
        window = mask & _WINDOW_MASK ^ 1
        while window:
            lowest = window & -window
            yield base + lowest.bit_length() - 1
            window ^= lowest
        mask >>= _WINDOW
        base += _WINDOW


def descending(mask: int) -> Iterator[int]:
    while mask:
        bit = mask.bit_length() - 1
        yield bit
        mask ^= 1 << bit


def lowest(mask: int, count: int) -> int:
    """Return the lowest `count` bits, or all if there are fewer."""
    rest = mask
    for _ in range(count):
        rest &= rest - 1
    return mask ^ rest


def highest(mask: int, count: int) -> int:
    """Return the highest `count` bits, or all if there are fewer."""
    return mask ^ lowest(mask, max(mask.bit_count() - count, 0))
