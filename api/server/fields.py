"""Checks on the fields of a request's body. Each fault has the JSON pointer of its field."""

from collections.abc import Collection
from typing import Any

from skerry.jobspec import document
from skerry.jobspec.errors import JobspecError
from skerry.jobspec.wording import pointer_to, quote, suggestion


def read_mapping(body: bytes, keys: Collection[str]) -> dict[str, Any]:
    fields = document.read(body)
    if not isinstance(fields, dict):
        raise JobspecError.at("", f"expected a mapping with {' or '.join(map(repr, keys))}")
    for key in fields:
        if key not in keys:
            raise JobspecError.at(
                pointer_to("", key), f"unknown key {quote(key)}; {suggestion(key, keys)}"
            )
    return fields


def whole_number(value: object, pointer: str, least: int, most: int) -> int:
    if (type(value) is int or type(value) is float) and least <= value <= most and value % 1 == 0:
        return int(value)
    raise JobspecError.at(pointer, f"expected a whole number from {least} to {most:,}")


def optional_text(value: object, pointer: str, most: int) -> str | None:
    if value is None or (isinstance(value, str) and len(value) <= most):
        return value
    raise JobspecError.at(pointer, f"expected text of at most {most:,} characters")
