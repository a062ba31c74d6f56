"""What FastAPI cannot know for the OpenAPI document: tokens, our errors, and the bodies."""

from typing import Any

import orjson
from fastapi import FastAPI

from skerry.api.server import limits, problems
from skerry.api.server.auth import PUBLIC_PATHS
from skerry.jobspec.validator import schema
from skerry.scheduler.store.tokens import Role

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_TEXT = {"type": "string"}
_JOB = {"anyOf": [{"$ref": f"{_SCHEMAS}shortForm"}, {"$ref": f"{_SCHEMAS}jobspec"}]}


def _object(required: list[str], **properties: Json) -> Json:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"required": required, "properties": properties}


def _list(items: Json, most: int) -> Json:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


_COPIES = {"type": "integer", "minimum": 1, "maximum": limits.BULK_JOBS}
_COPY_NUMBERS = _list({"type": "integer", "minimum": 0}, limits.BULK_JOBS)
_WAITING: Json = {"until": {"enum": ["all", "any"]}, "timeout": {"type": "number", "minimum": 0}}


def _many(**more: Json) -> Json:
    ids = _list(_TEXT, limits.MANY_IDS) | {"minItems": 0}
    by_tag = _object(["tag"], tag=_TEXT, user=_TEXT, **more)
    return {"anyOf": [_object(["ids"], ids=ids, **more), by_tag]}


_POST_BODIES = {
    "/v1/jobs/status": _many(),
    "/v1/jobs/wait": _many(**_WAITING),
    "/v1/jobs/cancel": _many(),
    "/v1/jobs": _JOB,
    "/v1/jobs/bulk": {
        "anyOf": [
            _object(["jobspecs"], jobspecs=_list(_JOB, limits.BULK_JOBS), cc=_COPY_NUMBERS),
            _object(["jobspec"], jobspec=_JOB, copies=_COPIES, cc=_COPY_NUMBERS),
        ]
    },
    "/v1/fit": _object(["jobspecs"], jobspecs=_list(_JOB, limits.FIT_JOBS)),
    "/v1/nodes/{name}/drain": _object([], reason=_TEXT | {"maxLength": limits.DRAIN_REASON}),
    "/v1/tokens": _object(
        ["user"],
        user=_TEXT,
        role={"enum": [role.value for role in Role]},
        label=_TEXT | {"maxLength": limits.TOKEN_LABEL},
        lifetime=_TEXT,
    ),
}
_PROBLEM = {
    "description": "An RFC 9457 problem document.",
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "type": _TEXT,
        "title": _TEXT,
        "status": {"type": "integer"},
        "detail": _TEXT,
        "errors": {"type": "array", "items": _object([], pointer=_TEXT, message=_TEXT)},
        "reason": {"type": "object"},
    },
}
_REFUSAL = {
    "description": "Refused; `detail` says why.",
    "content": {problems.MEDIA_TYPE: {"schema": {"$ref": f"{_SCHEMAS}problem"}}},
}


def complete(app: FastAPI) -> None:
    document = app.openapi()
    components = document.setdefault("components", {})
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    parts = orjson.dumps(schema()["$defs"]).replace(b"#/$defs/", _SCHEMAS.encode())
    components["schemas"] |= orjson.loads(parts) | {"problem": _PROBLEM}
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": _REFUSAL, "503": _REFUSAL, "507": _REFUSAL}
            if path in PUBLIC_PATHS:
                operation["security"] = []
    for path, body in _POST_BODIES.items():
        (content,) = document["paths"][path]["post"]["requestBody"]["content"].values()
        content["schema"] = body
