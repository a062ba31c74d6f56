"""A job's or a task's environment.

A *default* is a variable that Skerry sets for a task unless the user has. It fits that task alone,
so it must not pass for the user's word in a job submitted from there. The task's defaults are
therefore listed, with their values, in one more variable. One that has changed since is the user's.

JSON holds only text, so the variables that are not UTF-8 travel together in one that is.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import quote_plus, unquote_plus

from skerry.jobspec.errors import JobspecError, pointer_to, quote

SECRET_VARIABLES = frozenset({"SKERRY_TOKEN", "SKERRY_JOIN_TOKEN"})
DEFAULTS = "SKERRY_DEFAULTS"
_PACKED = "SKERRY_NOT_UTF8"

_Value = TypeVar("_Value", bound=str | None)


def clean_environment(variables: dict[str, Any], pointer: str) -> None:
    """Check the names, and remove Skerry's own secrets in place: they are never stored."""
    if "" in variables or "=" in "".join(variables):
        name = next(name for name in variables if not name or "=" in name)
        why = f"{quote(name)} cannot be the name of a variable"
        raise JobspecError.at(pointer_to(pointer, name), why)
    for name in SECRET_VARIABLES:
        variables.pop(name, None)
    for entry in _entries(variables[_PACKED] or "") if _PACKED in variables else ():
        if "\0" in entry or entry.find("=") < 1:
            raise JobspecError.at(pointer_to(pointer, _PACKED), "expected NAME=VALUE, URL-encoded")


def is_utf8(text: str) -> bool:
    """Return whether the text is free of the surrogates by which Python holds other bytes."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def packed(environment: Mapping[str, _Value]) -> dict[str, _Value | str]:
    """Return the environment as a jobspec can hold it, with what is not UTF-8 encoded."""
    kept: dict[str, _Value | str] = {}
    entries = []
    for name, value in environment.items():
        if is_utf8(entry := f"{name}={value}"):
            kept[name] = value
        else:
            entries.append(quote_plus(entry, safe="=/:", errors="surrogateescape"))
    return kept | {_PACKED: " ".join(entries)} if entries else kept


def unpacked(environment: dict[str, str]) -> dict[str, str]:
    if _PACKED not in environment:
        return environment
    plain = dict(environment)
    for entry in _entries(plain.pop(_PACKED) or ""):
        name, _, value = entry.partition("=")
        plain[name] = value
    return plain


def _entries(text: str) -> list[str]:
    return [unquote_plus(entry, errors="surrogateescape") for entry in text.split()]


def as_defaults(values: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to an environment, for it to have the values that it lacks."""
    added = {name: value for name, value in values.items() if name not in environment}
    if added:
        listed = " ".join(_entry(*each) for each in added.items())
        added[DEFAULTS] = f"{environment.get(DEFAULTS, '')} {listed}".lstrip()
    return added


def without_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy without the variables that Skerry set as defaults."""
    said = dict(environment)
    for entry in said.pop(DEFAULTS, "").split(" "):
        name = entry.partition("=")[0]
        if name in said and _entry(name, said[name]) == entry:
            del said[name]
    return said


def _entry(name: str, value: str) -> str:
    return f"{name}={value.replace(' ', '%20')}"
