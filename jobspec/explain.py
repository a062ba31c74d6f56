"""Turns the schema's refusals into faults that name the field and what was expected."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from jsonschema import Draft202012Validator

from skerry.jobspec import limits
from skerry.jobspec.errors import Fault, likely, pointer_to, quote, suggestion

_TYPES = {
    "object": "a mapping",
    "array": "a list",
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "null": "null",
}
_ADVICE_ON_TYPE = {
    "command": 'write the program and each argument apart, as in ["sh", "-c", "make && ./app"]',
    "duration": "a jobspec gives it in seconds",
    "memory": 'give a unit, as in "8GB"',
    "gpu_memory": 'give a unit, as in "8GB"',
    "min_memory": 'give a unit, as in "40GB"',
}


def explain(schema: dict[str, Any], data: Any) -> list[Fault]:
    errors = Draft202012Validator(schema).iter_errors(data)
    faults = islice(chain.from_iterable(map(_faults, errors)), limits.FAULTS)
    return list(dict.fromkeys(faults)) or [Fault("", "the document does not fit the schema")]


def _faults(error: Any) -> Iterator[Fault]:
    pointer = pointer_to("", *error.absolute_path)
    if error.validator == "additionalProperties":
        known = error.schema["properties"]
        for key in error.instance:
            if key not in known:
                yield Fault(pointer_to(pointer, key), f"unknown key; {suggestion(key, known)}")
    elif error.validator == "required":
        known = error.schema["properties"]
        unknown = islice((key for key in error.instance if key not in known), limits.FAULTS)
        is_closed = error.schema.get("additionalProperties") is False
        already_suggested = {likely(key, known) for key in unknown} if is_closed else set()
        for key in error.validator_value:
            if key not in error.instance and key not in already_suggested:
                yield Fault(pointer_to(pointer, key), f"the key {key!r} is required")
    elif error.validator == "type":
        yield Fault(pointer, _wrong_type(error))
    else:
        yield Fault(pointer, _out_of_bounds(error))


def _wrong_type(error: Any) -> str:
    types = error.validator_value
    types = [types] if isinstance(types, str) else [each for each in types if each != "null"]
    found = error.instance
    expected = " or ".join(", ".join(_TYPES[each] for each in types).rsplit(", ", 1))
    message = f"expected {expected}, found {_describe(found)}"
    key = error.absolute_path[-1] if error.absolute_path else None
    if key in _ADVICE_ON_TYPE and "description" in error.schema:
        return f"{message}; {_ADVICE_ON_TYPE[key]}"
    is_bare_word = found is None and isinstance(key, int)  # as ~ is in [ls, ~]
    if types == ["string"] and (is_bare_word or isinstance(found, int | float)):
        return f"{message}; put it in quotes"
    return message


def _out_of_bounds(error: Any) -> str:
    keyword, bound, found = error.validator, error.validator_value, error.instance
    if keyword == "enum":
        if isinstance(found, str):
            return f"unknown value {quote(found)}; {suggestion(found, bound)}"
        return f"expected one of: {', '.join(bound)}"
    if keyword == "dependentRequired":
        return f"{' and '.join(map(repr, bound))} must be given together"
    if error.schema.get("maxProperties") == 1:
        return f"expected exactly one of: {', '.join(error.schema['properties'])}"
    if keyword in ("minimum", "maximum"):
        return f"expected at {'least' if keyword == 'minimum' else 'most'} {bound}, found {found}"
    if keyword.startswith("min"):
        return "must not be empty"
    return f"expected at most {bound} {'characters' if keyword == 'maxLength' else 'entries'}"


def _describe(value: Any) -> str:
    """Name a value. A number is not shown: `1.10` in the file would come back as `1.1`."""
    if isinstance(value, str):
        return f"the string {quote(value)}"
    names = {dict: "a mapping", list: "a list", bool: "a boolean", type(None): "null"}
    if isinstance(value, float) and not value.is_integer():
        return "a number with a fraction"
    return names.get(type(value), "a number")
