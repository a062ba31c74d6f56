"""Job ids (RFC 19): 64 bits, of which the top 40 are milliseconds since the instance started."""

import re
from collections.abc import Iterable

from skerry.jobspec.errors import FormatError, quote

_DIGITS = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_DIGIT_VALUES = {digit: value for value, digit in enumerate(_DIGITS)}
_PAIRS = [high + low for high in _DIGITS for low in _DIGITS]  # halves the divisions
_TIMESTAMP_SHIFT = 24
# The lowest bits count on from one millisecond to the next, since Python's tables hash by those.
_SEQUENCE = 1 << 22

_FORMS = (
    rf"[fƒ](?P<f58>[{_DIGITS}]{{1,11}})"
    r"|(?P<dothex>[0-9a-fA-F]{4}(?:\.[0-9a-fA-F]{4}){3})"
    r"|0[xX](?P<hex>[0-9a-fA-F]{1,16})"
    r"|(?P<decimal>[0-9]{1,20})"
)


def encode(id: int) -> str:
    """Return the id in F58, with an ASCII `f` in front."""
    text = ""
    while id > 0:
        text = _PAIRS[id % 3364] + text
        id //= 3364
    return "f" + (text.removeprefix("1") or "1")


def encode_all(ids: Iterable[int]) -> list[str]:
    """Encode ids, more quickly where they are consecutive, as a submission's are."""
    texts, high, prefix = [], 0, ""
    for id in ids:
        if id // 3364 != high:
            high = id // 3364
            prefix = encode(high)
        texts.append(prefix + _PAIRS[id % 3364] if high else encode(id))
    return texts


def decode(text: str) -> int:
    """Read F58 (with `f` or `ƒ`), decimal, hex and dothex."""
    match = re.fullmatch(_FORMS, text.strip())
    id = _value(match) if match else None
    if id is None or id >> 64:
        raise FormatError(f"{quote(text)} is not a job id: expected one such as f2B7xYz")
    return id


def _value(match: re.Match[str]) -> int:
    if match["decimal"]:
        return int(match["decimal"])
    if not match["f58"]:
        return int(match["hex"] or match["dothex"].replace(".", ""), 16)
    id = 0
    for digit in match["f58"]:
        id = id * 58 + _DIGIT_VALUES[digit]
    return id


def to_hex(id: int) -> str:
    return hex(id)


def to_dothex(id: int) -> str:
    return f"{id:019_x}".replace("_", ".")


def next_id(previous: int, ms_since_start: int) -> int:
    """Return an id above `previous`, even if the clock steps back or ids run out."""
    return max(previous + 1, ms_since_start << _TIMESTAMP_SHIFT | (previous + 1) % _SEQUENCE)
