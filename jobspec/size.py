"""Sizes such as `8GB`. All are binary, as in Slurm and nvidia-smi: G, GB and GiB are 2^30 bytes."""

import re

from skerry.jobspec.errors import FormatError, quote

_UNITS = ("B", "KB", "MB", "GB", "TB", "PB")
_BYTES = {"b": 1} | {
    unit[0].lower() + ending: 1024**power
    for power, unit in enumerate(_UNITS[1:], start=1)
    for ending in ("", "b", "ib")
}
_SIZE = re.compile(r"\s*+(?=\.?[0-9])([0-9]{0,20})(?:\.([0-9]{0,20}))?\s*+([A-Za-z]+)\s*+")


def unit_bytes(unit: str | None) -> int:
    """Return the bytes in a unit. A count of memory with no unit is in GB."""
    try:
        return _BYTES[(unit or "GB").lower()]
    except KeyError:
        raise FormatError(
            f"{quote(unit or '')} is not a unit of size: expected one of {', '.join(_UNITS)}"
        ) from None


def parse(text: str) -> int:
    """Return a size's bytes, rounded up."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise FormatError(
            f"{quote(text)} is not a size: expected a number and a unit, such as 8GB or 512MB"
        )
    whole, fraction, unit = match.groups("")
    scale: int = 10 ** len(fraction)
    return -(-int(whole + fraction) * unit_bytes(unit) // scale)


def in_whole_units(size: int) -> tuple[int, str]:
    """Return a count and the largest unit, up to GB, that hold the size exactly."""
    power = 3
    while size % 1024**power:
        power -= 1
    return size >> 10 * power, _UNITS[power]


def describe(size: int) -> str:
    """Write a size for people: `512 MB`, `79.6 GB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + " " + _UNITS[power]
