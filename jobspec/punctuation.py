"""What the commas and brackets of JSON text tell of it, before it is read.

As objects, JSON can take 30 times its size, and no other thread runs while orjson makes them.
Here no step looks at more than one window of the text, and nothing assumes that it is valid.
"""

from typing import NamedTuple

from skerry.jobspec import limits
from skerry.jobspec.errors import too_deep, too_many

_WINDOW_BYTES = 32 << 10  # As objects, so much still fits the processor's cache.
_NOT_PUNCTUATION = bytes(set(range(256)).difference(b'"[]{},'))


class Section(NamedTuple):
    """A stretch of the text, up to a comma between two values or to the end."""

    end: int  # where that comma is
    brackets: bytes  # those outside strings
    commas: int  # likewise, and without the last

    @property
    def openings(self) -> int:
        return self.brackets.count(b"[") + self.brackets.count(b"{")


def sections(text: bytes, most_values: int) -> list[Section]:
    """Cut the text about once a window, and refuse it if it surely has too many values."""
    found: list[Section] = []
    marks = bytearray()
    start = in_string = commas = openings = 0
    while start < len(text):
        window = _unescaped(text[start : start + _WINDOW_BYTES])
        is_last = start + _WINDOW_BYTES >= len(text)
        cut = -1 if is_last else _last_comma(window, in_string)
        if cut >= 0:
            window = window[: cut + 1]
        # Most strings hold no punctuation, and vanish before they are split.
        pieces = window.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
        outside = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        commas += outside.count(b",")
        openings += outside.count(b"[") + outside.count(b"{")
        if max(commas, openings) > most_values:
            raise too_many(most_values)
        marks += outside
        start = len(text) if is_last else start + len(window)
        if is_last or cut >= 0:
            brackets, has_cut = bytes(marks).replace(b",", b""), not is_last
            found.append(Section(start - has_cut, brackets, len(marks) - len(brackets) - has_cut))
            marks.clear()
    return found


def unclosed(brackets: bytes) -> tuple[bytes, int]:
    """Return the brackets that have no partner, and a bound on how deep the others nest."""
    for passes in range(limits.NESTING + 1):  # Each removes one level or two.
        rest = brackets.replace(b"[]", b"").replace(b"{}", b"")
        if len(rest) == len(brackets):
            return rest, 2 * passes
        brackets = rest
    raise too_deep(limits.NESTING)


def is_surely_within(text: bytes, most_values: int) -> bool:
    """Return whether valid JSON can be seen to have neither too many values nor too many levels."""
    if len(text) <= most_values and text.count(b"{") + text.count(b"[") <= limits.NESTING:
        return True
    found = sections(text, most_values)
    values = sum(1 + section.commas + section.openings for section in found)
    brackets = b"".join(section.brackets for section in found)
    return values <= most_values and unclosed(brackets)[1] <= limits.NESTING


def _unescaped(window: bytes) -> bytes:
    """Blank out escaped quotes. An escape that the window's end would split is left to the next."""
    if b"\\" not in window:
        return window
    return window.replace(b"\\\\", b"__").replace(b'\\"', b"__").removesuffix(b"\\")


def _last_comma(window: bytes, in_string: int) -> int:
    """Return the position of the last comma outside strings, or -1."""
    at = window.rfind(b",")
    in_string += window.count(b'"', 0, max(at, 0))
    while at >= 0 and in_string % 2:
        earlier = window.rfind(b",", 0, max(window.rfind(b'"', 0, at), 0))
        in_string += window.count(b'"', max(earlier, 0), at)
        at = earlier
    return at
