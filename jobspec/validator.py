"""The published schema. A compiled validator accepts; `explain` says why it did not."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema_rs
import orjson

from skerry.jobspec.errors import JobspecError


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a jobspec or its short form."""
    return dict(orjson.loads(Path(__file__).with_name("schema.json").read_bytes()))


_SCHEMA = schema()
accepts = jsonschema_rs.validator_for(_SCHEMA).is_valid


def accepting(*pointers: str) -> Callable[[list[object]], bool]:
    """Return what accepts a list of parts of a jobspec, each by its definition in the schema."""
    parts = [{"$ref": f"#/$defs/{pointer}"} for pointer in pointers]
    return jsonschema_rs.validator_for({"$defs": _SCHEMA["$defs"], "prefixItems": parts}).is_valid


def refusal(data: Any) -> JobspecError:
    from skerry.jobspec.explain import explain

    return JobspecError(explain(_SCHEMA, data))


def known_keys(definition: str, *path: str) -> frozenset[str]:
    """Return the keys that the schema describes for one of its mappings."""
    mapping = _SCHEMA["$defs"][definition]
    for key in path:
        mapping = mapping["properties"][key]
    return frozenset(mapping["properties"])
