"""Reading a large JSON mapping a section at a time, so that it is never held whole as objects.

Each section of the text is made a document of its own, by opening again the lists and mappings
that the one before left open, and closing those that it leaves open. orjson reads that, and its
contents are added to what has been read. The faults are those of `document.read`.
"""

import codecs
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import orjson

from skerry.jobspec import document, limits, punctuation
from skerry.jobspec.errors import JobspecError, too_many

_GOES_ON = secrets.token_hex(8)  # stands for the key of a value that began in an earlier section
_CLOSING = bytes.maketrans(b"[{", b"]}")
_LARGE_MEMBERS = 4  # No valid mapping has so many.

_Container = Any  # a list or a mapping, as the brackets have told


def read(data: bytes, most: int, key: str, convert: Callable[[object], object]) -> object:
    """Return what `document.read` would, with each item of the list under `key` converted.

    An item is converted as soon as it has been read. The caller must refuse a list of more than
    `most` items, and an item or another member of more than `most` values: their rest is left out.
    """
    tree = _Tree(most, key, convert)
    if limits.YAML_BYTES < len(data) <= limits.DOCUMENT_BYTES:
        _read_sections(data, tree)
    else:
        tree.add(document.read(data), 0, 0)
    return tree.root


class _Tree:
    """What has been read so far."""

    def __init__(self, most: int, key: str, convert: Callable[[object], object]) -> None:
        self.root: object = None
        self.is_whole = True
        self._most, self._key, self._convert = most, key, convert
        self._open: list[_Container] = []  # outermost first
        self._sizes: list[int] = []  # the least number of values in each
        self._converted = 0

    def repeats_key(self, piece: _Container) -> bool:
        """Return whether the piece gives an open mapping a key that it has already."""
        pairs = zip(self._open, _edge(piece, len(self._open), iter), strict=True)
        return any(type(old) is dict and not old.keys().isdisjoint(new) for old, new in pairs)

    def opening(self) -> bytes:
        """Return JSON text that leads to where the tree has got to, with 0 for every value."""
        text = b""
        for each in self._open:
            zeros = orjson.dumps(dict.fromkeys(each, 0) if type(each) is dict else [0] * len(each))
            text += zeros[:-1] + b"," if each is self._open[-1] else zeros[:-2]
        return text

    def add(self, piece: _Container, depth: int, values: int) -> None:
        """Add a section that has at least so many values, and leaves so many levels open."""
        continued, left_open = _edge(piece, len(self._open), iter), _edge(piece, depth, reversed)
        spanned = sum(first is last for first, last in zip(continued, left_open, strict=False))
        if not self._open:
            self.root = piece
        for level, (old, new) in enumerate(zip(self._open, continued, strict=True)):
            if self._sizes[level] > (self._most if level else self._most * _LARGE_MEMBERS):
                self.is_whole, values = False, 0 if level < spanned else values
                break
            if new is not continued[-1]:
                del new[_GOES_ON if type(new) is dict else 0]
            (old.update if type(old) is dict else old.extend)(new)
        self._open[spanned:], self._sizes[spanned:] = left_open[spanned:], [0] * (depth - spanned)
        items = self.root.get(self._key) if type(self.root) is dict else None
        are_items = spanned > 1 and self._open[1] is items and type(items) is list
        for level in range(2 if are_items else 0, spanned):
            self._sizes[level] += values
        if type(items) is list:
            if are_items:
                self._sizes[1] = len(items)
            done = len(items) - (depth > 2 and bool(items) and self._open[2] is items[-1])
            items[self._converted : done] = map(self._convert, items[self._converted : done])
            self._converted = done


def _read_sections(data: bytes, tree: _Tree) -> None:
    sections = punctuation.sections(data, limits.DOCUMENT_VALUES)
    is_crowded = sum(1 + each.commas + each.openings for each in sections) > limits.DOCUMENT_VALUES
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    values, before, repeated = 0, b"", b""
    for section in sections:
        text, start = data[start : section.end].strip(b" \t\r\n"), section.end + 1
        after, levels = punctuation.unclosed(before + section.brackets)
        # Cutting must not hide a comma that is out of place, nor closing an end that is missing.
        is_cut = section is not sections[-1]
        if is_cut != bool(after) or text[:1] in b"]}" or text[-1:] in b"[{":
            _refuse(data)
        closing = after[::-1].translate(_CLOSING)
        opening = before[:-1].replace(b"{", b'{"%b":' % _GOES_ON.encode()) + before[-1:]
        try:
            piece = orjson.loads(whole := b"".join((opening, text, closing)))
        except orjson.JSONDecodeError:
            _refuse(data)
        if is_crowded or len(before) + len(after) + levels > limits.NESTING:
            values += document.check_extent(piece, limits.DOCUMENT_VALUES) - len(before)
            if values > limits.DOCUMENT_VALUES:
                raise too_many(limits.DOCUMENT_VALUES)
        if not repeated:  # That fault comes last, so the rest is still checked.
            if _repeats_key(whole, piece) or tree.repeats_key(piece):
                repeated = tree.opening() + text + closing
            else:
                tree.add(piece, len(after), max(section.commas + 1, section.openings))
        before = after
    if repeated and tree.is_whole:  # Otherwise it is refused for its size.
        document.refuse_repeated_keys(repeated)


def _repeats_key(text: bytes, piece: object) -> bool:
    with suppress(JobspecError):
        if isinstance(piece, dict | list) and document.may_repeat_keys(text, orjson.dumps(piece)):
            document.refuse_repeated_keys(text)
        return False
    return True


def _refuse(data: bytes) -> NoReturn:
    """Raise the fault of text that is not JSON. orjson makes no objects of such text."""
    document.read(data)
    raise AssertionError("valid JSON has a section that is not")


def _edge(piece: _Container, depth: int, order: Callable[[Any], Any]) -> list[_Container]:
    """Return the piece and its first, or last, container at each level below, `depth` in all."""
    found = [piece] if depth else []
    while len(found) < depth:
        piece = next(order(piece.values() if type(piece) is dict else piece))
        found.append(piece)
    return found
