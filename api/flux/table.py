"""Flux's `--format` strings: Python's, with its own conversions and suffixes."""

import re
import string
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from skerry.api.text import printable
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.wording import quote

Row = Mapping[str, object]

# "h" shows nothing as a hyphen, and "+" marks text that was cut.
_SPEC = re.compile(r"(?P<layout>(?:.?[<>^])?\d*)(?P<rest>.*?)(?P<suffixes>[h+]*)")
_SECTION = re.compile(r"(?<!\S)[?+]{1,2}:[?+]?(?=\{)")  # such a column adapts its width in Flux


def _in_one_unit(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.3f}s"
    units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
    return next(f"{seconds / size:.4g}{unit}" for unit, size in units if seconds >= size)


def _as_clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


_CONVERSIONS: dict[str, Callable[[Any], str]] = {
    "F": _in_one_unit,
    "H": _as_clock,
    "D": lambda moment: time.strftime("%FT%T", time.localtime(moment)) if moment else "",
    "s": str,
}


def lines(
    form: str, headings: Mapping[str, str], rows: Iterable[Row], header: bool
) -> Iterator[str]:
    """Yield the table's lines. `headings` has every field that `form` may name."""
    try:
        pieces = list(string.Formatter().parse(_SECTION.sub("", form)))
        for _, name, _, conversion in pieces:
            if name is not None and name not in headings:
                raise ValueError(f"{quote(name)} is not among {', '.join(headings)}")
            if conversion and conversion not in _CONVERSIONS:
                raise ValueError(f"the conversion !{conversion} is not supported")
        if header:
            yield "".join(
                text + (format(headings[name], _parse_spec(spec)["layout"]) if name else "")
                for text, name, spec, _ in pieces
            )
        for row in rows:
            yield "".join(
                text + (_cell(row[name], spec, conversion) if name else "")
                for text, name, spec, conversion in pieces
            )
    except (ValueError, TypeError) as error:
        raise SkerryError(f"--format: {error}") from None


def _parse_spec(spec: str | None) -> re.Match[str]:
    return _SPEC.fullmatch(spec or "") or _parse_spec("")


def _cell(value: Any, spec: str | None, conversion: str | None) -> str:
    parts = _parse_spec(spec)
    if "h" in parts["suffixes"] and not value:
        return format("-", parts["layout"])
    if value is None:
        return format("", parts["layout"])
    if conversion:
        value = _CONVERSIONS[conversion](value)
    if isinstance(value, str):
        value = printable(value)
        if "+" in parts["suffixes"] and (cut := format(value, parts["rest"])) != value:
            value = f"{cut[:-1]}+"
    return format(value, parts["layout"] + parts["rest"])
