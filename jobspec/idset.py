"""Sets of ids (RFC 22) such as `0-3,8`, as text, as lists and as bit masks."""

import re
from collections.abc import Iterable
from functools import lru_cache

from skerry.jobspec import limits
from skerry.jobspec.errors import FormatError, quote

Runs = tuple[tuple[int, int], ...]  # inclusive

_RUN = re.compile(r"(0|[1-9][0-9]{0,17})(?:-(0|[1-9][0-9]{0,17}))?")


def decode_runs(text: str) -> Runs:
    """Return the ascending runs of an idset, without expanding it."""
    body = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if body.count(",") >= limits.IDS:
        raise _too_many(text)
    runs = []
    previous = -1
    for part in body.split(",") if body else ():
        match = _RUN.fullmatch(part)
        if not match:
            raise FormatError(
                f"{quote(text)} is not an idset: expected ids and ranges such as 0-3,8, "
                "with no spaces or leading zeros"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if not previous < first <= last:
            raise FormatError(f"{quote(text)} is not an idset: its ids must ascend, at {part}")
        runs.append((first, last))
        previous = last
    return tuple(runs)


def decode(text: str) -> list[int]:
    runs = decode_runs(text)
    if sum(last - first + 1 for first, last in runs) > limits.IDS:
        raise _too_many(text)
    return [each for first, last in runs for each in range(first, last + 1)]


def decode_mask(text: str) -> int:
    runs = decode_runs(text)
    if runs and runs[-1][1] > limits.IDS:
        raise FormatError(f"the idset {quote(text)} has an id above the limit of {limits.IDS}")
    # Going through text keeps this linear, however many runs there are.
    bits = []
    following = 0
    for first, last in runs:
        bits.append("0" * (first - following) + "1" * (last - first + 1))
        following = last + 1
    return int("".join(bits)[::-1] or "0", 2)


def _too_many(text: str) -> FormatError:
    return FormatError(f"the idset {quote(text)} has more than the limit of {limits.IDS} ids")


def encode(ids: Iterable[int]) -> str:
    """Return the idset of ids that may come in any order, and repeat."""
    found = runs(sorted({*ids}))
    return ",".join([str(first) if first == last else f"{first}-{last}" for first, last in found])


def runs(ids: Iterable[int]) -> list[tuple[int, int]]:
    """Find the stretches in which each id is one above the id before it."""
    found = []
    remaining = iter(ids)
    first = last = next(remaining, -1)
    if first < 0:
        return []
    for each in remaining:
        if each != last + 1:
            found.append((first, last))
            first = each
        last = each
    found.append((first, last))
    return found


@lru_cache(maxsize=4096)
def encode_mask(mask: int) -> str:
    parts = []
    while mask > 0:
        lowest = mask & -mask
        carried = mask + lowest  # clears the lowest run, and sets the bit above it
        first = lowest.bit_length() - 1
        last = (carried & -carried).bit_length() - 2
        parts.append(str(first) if first == last else f"{first}-{last}")
        mask &= carried
    return ",".join(parts)


def mask_ids(mask: int) -> list[int]:
    ids: list[int] = []
    while mask > 0:
        lowest = mask & -mask
        carried = mask + lowest
        ids += range(lowest.bit_length() - 1, (carried & -carried).bit_length() - 1)
        mask &= carried
    return ids


def to_mask(ids: Iterable[int]) -> int:
    mask = 0
    for each in ids:
        mask |= 1 << each
    return mask
