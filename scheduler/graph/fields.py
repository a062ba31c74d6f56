"""Typed access to a parsed JSON object or TOML table, with errors that say where."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from skerry.jobspec.errors import SkerryError, quote, suggestion
from skerry.scheduler.model.cluster import ClusterError

T = TypeVar("T")
D = TypeVar("D")


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` before the message of any error raised inside."""
    try:
        yield
    except SkerryError as error:
        raise ClusterError(f"{where}: {error}") from None


def field(table: Any, key: str, read: Callable[[Any], T]) -> T:
    if (value := optional(table, key, read, None)) is None:
        raise ClusterError(f"{quote(key)} is missing")
    return value


def optional(table: Any, key: str, read: Callable[[Any], T], default: D) -> T | D:
    value = (table if type(table) is dict else mapping(table)).get(key)
    if value is None:
        return default
    try:
        return read(value)
    except SkerryError as error:
        raise ClusterError(f"{key}: {error}") from None


def refuse_unknown(table: Any, known: Collection[str]) -> None:
    for key in mapping(table):
        if key not in known:
            raise ClusterError(f"unknown key {quote(key)}; {suggestion(key, known)}")


def mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    raise unexpected(value, "a table of keys and values")


def sequence(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    raise unexpected(value, "a list")


def text(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    raise unexpected(value, "a printable string")


def texts(value: Any) -> list[str]:
    """Read a list of strings, or a single one."""
    return [text(each) for each in (value if isinstance(value, list) else [value])]


def whole(lowest: int, highest: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if type(value) in (int, float) and lowest <= value <= highest and value % 1 == 0:
            return int(value)
        raise unexpected(value, f"a whole number from {lowest:,} to {highest:,}")

    return read


def unexpected(value: Any, expected: str) -> ClusterError:
    if isinstance(value, dict | list):
        found = "a table" if isinstance(value, dict) else "a list"
    elif isinstance(value, str):
        found = quote(value)
    else:
        found = "null" if value is None else str(value).lower()[:30]
    return ClusterError(f"expected {expected}, not {found}")
