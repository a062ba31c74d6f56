"""The published schema. A compiled validator accepts; `explain` says why it did not."""

from pathlib import Path
from typing import Any

import jsonschema_rs
import orjson

from skerry.jobspec.errors import JobspecError

SCHEMA: dict[str, Any] = orjson.loads(Path(__file__).with_name("schema.json").read_bytes())

accepts = jsonschema_rs.validator_for(SCHEMA).is_valid


def refusal(data: Any) -> JobspecError:
    from skerry.jobspec.explain import explain

    return JobspecError(explain(SCHEMA, data))


def known_keys(definition: str, *path: str) -> frozenset[str]:
    """The keys that the schema describes for one of its mappings."""
    schema = SCHEMA["$defs"][definition]
    for key in path:
        schema = schema["properties"][key]
    return frozenset(schema["properties"])
