"""Reading a JSON or YAML document into plain data, and checking that data is plain."""

import math
from collections.abc import Iterator
from typing import Any

import orjson

from skerry.jobspec import limits
from skerry.jobspec.errors import JobspecError, pointer_to, repeated_key, too_deep

Keys = tuple[str | int, ...]

_WINDOW_BYTES = 64 << 10  # No other thread runs during one step over so much.


def read(data: bytes | str, most_values: int = limits.DOCUMENT_VALUES) -> Any:
    """Return the document as data that JSON can hold, or raise JobspecError."""
    return read_with_json(data, most_values)[0]


def read_with_json(data: bytes | str, most_values: int) -> tuple[Any, bytes]:
    """Return the data, and its compact JSON, in which rare faults are quick to rule out."""
    value, compact = read_unmeasured(data, most_values)
    check_extent(value, compact, most_values)
    return value, compact


def read_unmeasured(data: bytes | str, most_values: int) -> tuple[Any, bytes]:
    """Return what `read_with_json` does, for a caller that sees to `check_extent`."""
    if len(data) > limits.DOCUMENT_BYTES:
        raise _too_large()
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    if len(data) > limits.YAML_BYTES:
        check_unread(data, most_values)
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        value = _read_text(data, most_values)
        return value, to_json(value, most_values)
    compact = _written(value, most_values, data)
    # orjson keeps the last of two equal keys. Dropping one drops a colon, which only an
    # escaped colon could make up for.
    is_suspect = compact != data and (compact.count(b":") != data.count(b":") or b"\\u003" in data)
    if is_suspect and isinstance(value, (dict, list)):
        _refuse_repeated_keys(data)
    return value, compact


def check_unread(text: bytes, most_values: int) -> None:
    """Refuse JSON with too many values by its punctuation: as objects they take 30 times more."""
    if len(text) < 2 * most_values or sum(text.count(mark) for mark in b",[{") < most_values:
        return
    values, start, in_string, last = 1, 0, 0, b""
    while window := _unescaped(text[start : start + _WINDOW_BYTES]):
        pieces = window.split(b'"')
        outside = b'"'.join(pieces[in_string::2]).translate(None, b" \t\r\n")
        # A comma begins a value, and so does an opening bracket unless it is closed at once.
        values += sum(map(outside.count, (b",", b"[", b"{")))
        values -= sum(map((last + outside).count, (b"[]", b"{}")))
        start, in_string = start + len(window), (in_string + len(pieces) - 1) % 2
        last = b"" if in_string else outside[-1:] or last
        if values - (last in (b"[", b"{")) > most_values:
            raise _too_many(most_values)


def _unescaped(window: bytes) -> bytes:
    """Blank out escaped quotes. An escape that the window's end would split is left to the next."""
    return window.replace(b"\\\\", b"__").replace(b'\\"', b"__").removesuffix(b"\\")


def dumps(value: object) -> bytes:
    """Return JSON that is fit to be kept. orjson's own result takes 4 KB, however short it is."""
    return bytes(memoryview(orjson.dumps(value)))


def copy_with_json(data: Any, most_values: int) -> tuple[Any, bytes]:
    """Return a plain copy of a program's data, and its JSON. Tuples become lists."""
    compact = to_json(data, most_values)
    copy = orjson.loads(compact)
    if copy != data:  # orjson writes NaN as null, and a date as a string
        _refuse_what_json_lacks(data)
    return copy, compact


def walk(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield every value with the keys that lead to it, parents first."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def _measure(value: Any, most_values: int) -> None:
    """Check size and depth level by level, which ends even on data that contains itself."""
    count = 1
    level = [value]
    for _ in range(limits.NESTING + 1):
        nested = [each for each in level if isinstance(each, (dict, list, tuple))]
        if not nested:
            return
        count += sum(map(len, nested))
        if count > most_values:
            raise _too_many(most_values)
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    raise too_deep(limits.NESTING)


def _too_many(most_values: int) -> JobspecError:
    return JobspecError.at("", f"the document has more than the limit of {most_values} values")


def _too_large() -> JobspecError:
    why = f"the document is larger than the limit of {limits.DOCUMENT_BYTES >> 20} MB"
    return JobspecError.at("", why)


def check_extent(value: Any, compact: bytes, most_values: int) -> None:
    """Refuse data that is too large or too deep. Its JSON mostly rules that out."""
    if len(compact) > most_values or compact.count(b"{") + compact.count(b"[") > limits.NESTING:
        _measure(value, most_values)


def to_json(value: Any, most_values: int) -> bytes:
    check_extent(value, compact := _written(value, most_values), most_values)
    return compact


def _written(value: Any, most_values: int, source: bytes = b"") -> bytes:
    """Return JSON that is fit to be kept. That is `source` itself, if it is the same."""
    try:
        written = orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        _measure(value, most_values)
        _refuse_what_json_lacks(value)
        raise JobspecError.at("", f"the document cannot be written as JSON: {error}") from None
    compact = source if written == source else bytes(memoryview(written))
    if len(compact) > limits.DOCUMENT_BYTES:
        raise _too_large()
    return compact


def _refuse_what_json_lacks(data: Any) -> None:
    for path, value in walk(data):
        if why := _why_not_json(value):
            raise JobspecError.at(pointer_to("", *path), why)


def _why_not_json(value: Any) -> str | None:
    if isinstance(value, dict):
        is_text = all(isinstance(key, str) and _is_unicode(key) for key in value)
        return None if is_text else "every key must be a string of valid Unicode"
    if isinstance(value, str):
        return None if _is_unicode(value) else "not valid Unicode: it holds a lone surrogate"
    if isinstance(value, int | float):
        fits = math.isfinite(value) if isinstance(value, float) else -(1 << 63) <= value < 1 << 64
        return None if fits else "expected a finite number that fits in 64 bits"
    if isinstance(value, list | tuple | None):
        return None
    return f"JSON cannot hold a value of the type {type(value).__name__}"


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _read_text(data: bytes, most_values: int) -> Any:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        why = f"the document is not UTF-8 text (line {line}); save it as UTF-8"
        raise JobspecError.at("", why) from None
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "depth limit" in error.msg:
            raise too_deep(limits.NESTING) from None
        not_json = f"not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        if text.startswith(("//", "/*"), error.pos):
            not_json += "; JSON has no comments"
        # YAML would take a line break inside a string, and turn it into a space.
        if text.lstrip().startswith("{") and "control character" in error.msg:
            raise JobspecError.at("", not_json) from None
    else:
        return read(text, most_values)  # only a byte order mark stood in the way

    from skerry.jobspec import yaml_reader

    try:
        return yaml_reader.read(text)
    except yaml_reader.NotYamlError as error:
        meant_as_json = text.lstrip().startswith(("{", "[", "//", "/*"))
        raise JobspecError.at("", not_json if meant_as_json else str(error)) from None


def _refuse_repeated_keys(data: bytes) -> None:
    import json

    def visit(value: Any, path: Keys) -> None:
        seen = set()
        for key, item in value if isinstance(value, tuple) else enumerate(value):
            if key in seen:
                raise repeated_key(pointer_to("", *path), str(key))
            seen.add(key)
            if item and isinstance(item, tuple | list):
                visit(item, (*path, key))

    try:
        visit(json.loads(data, object_pairs_hook=tuple), ())
    except RecursionError:  # in a value that the repeated key hid
        raise too_deep(limits.NESTING) from None
