"""Short ways to write JSON Schema. A reply's example is put together from its values'."""

from collections.abc import Iterable, Mapping
from typing import Any

Json = dict[str, Any]

SCHEMAS = "#/components/schemas/"


def ref(name: str) -> Json:
    return {"$ref": SCHEMAS + name}


def value(example: str | float, description: str = "", **more: Any) -> Json:
    kind = {str: "string", bool: "boolean", int: "integer", float: "number"}[type(example)]
    return _described({"type": kind, "examples": [example], **more}, description)


def one_of(words: Iterable[str], description: str = "", example: str | None = None) -> Json:
    words = [str(word) for word in words]
    return value(example or words[0], description, enum=words)


def or_null(schema: Json, *, shown: bool = True) -> Json:
    """The example is null unless it is `shown`."""
    either: Json = {"anyOf": [schema, {"type": "null"}]} | ({} if shown else {"examples": [None]})
    return _described(either, schema.get("description", ""))


def listed(items: Json, description: str = "", *, shown: bool = True, **more: Any) -> Json:
    examples: Json = {} if shown else {"examples": [[]]}
    return _described({"type": "array", "items": items, **more, **examples}, description)


def record(always: Mapping[str, Json], sometimes: Mapping[str, Json] = {}, about: str = "") -> Json:
    """It stays open, since a later release may add fields."""
    schema = {"type": "object", "required": list(always), "properties": {**always, **sometimes}}
    return _described(schema, about)


def closed(always: Mapping[str, Json], sometimes: Mapping[str, Json] = {}) -> Json:
    """For a request, where an unknown field is refused."""
    return record(always, sometimes) | {"additionalProperties": False}


def by_name(values: Json, description: str, example: Json) -> Json:
    schema = {"type": "object", "additionalProperties": values, "examples": [example]}
    return _described(schema, description)


def example_of(schema: Json, named: Mapping[str, Json]) -> Any:
    if "examples" in schema:
        return schema["examples"][0]
    if "$ref" in schema:
        return example_of(named[schema["$ref"].removeprefix(SCHEMAS)], named)
    if "anyOf" in schema:
        return example_of(schema["anyOf"][0], named)
    if schema["type"] == "array":
        return [example_of(schema["items"], named)]
    return {name: example_of(schema["properties"][name], named) for name in schema["required"]}


def _described(schema: Json, description: str) -> Json:
    return schema | {"description": description} if description else schema


JOB_ID = value("f2B7xYz", "A job's id, in F58")
MOMENT = value(1893456000.5, "Seconds since 1970")
NODE_NAME = value("node0")
CPUS = value("0-15", "OS CPU numbers, as an idset")
REHEARSAL = value(False, "Whether any node is simulated")
WARNINGS = listed({"type": "string"}, shown=False)
GPU_UUID = value("GPU-5b1f0c9e-7c0e-4f3a-9d55-3a8f6d2e1b40")
SLICE_UUID = value("MIG-0e6d3c1a-52b4-5e7f-8a19-c4d27f90b6e3")
PCI_ADDRESS = value("0000:3b:00.0")
