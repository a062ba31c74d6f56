"""Adds to FastAPI's document what it cannot know: tokens, bodies, replies and our errors."""

from http import HTTPStatus
from typing import Any

import orjson

from skerry.api.server import openapi_jobs, openapi_nodes, openapi_routes, problems
from skerry.api.server.auth import PUBLIC_PATHS
from skerry.api.server.openapi_parts import SCHEMAS, Json, example_of, ref
from skerry.api.server.openapi_routes import Reply
from skerry.jobspec.validator import schema

_NAMED = openapi_jobs.SCHEMAS | openapi_nodes.SCHEMAS


def _refusal(description: str, status: int, detail: str, **more: Any) -> Json:
    problem = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    content = {"schema": ref("Problem"), "example": problem | {"detail": detail, **more}}
    return {"description": description, "content": {problems.MEDIA_TYPE: content}}


_REFUSALS = {
    "4XX": _refusal("Refused; `detail` says why.", 403, "this token is read-only"),
    "503": _refusal("Too busy; try again after `Retry-After`.", 503, "the daemon is too busy"),
    "507": _refusal("The disk is failing.", 507, "cannot write to the state directory"),
}
_NO_TOKEN = _refusal("No valid token.", 401, "this route needs the header 'Authorization: ...'")
_UNKNOWN = _refusal("There is no such thing.", 404, "there is no job 'f2B7xYz'")
_BY_TAG = ("/v1/jobs/status", "/v1/jobs/wait", "/v1/jobs/cancel")
_INVALID = _refusal(
    "The body is invalid (`errors`), or asks for what can never be had (`reason`).",
    422,
    "/cores: expected a whole number",
    errors=[{"pointer": "/cores", "message": "expected a whole number"}],
)


def complete(document: Json) -> None:
    jobspec = orjson.loads(orjson.dumps(schema()["$defs"]).replace(b"#/$defs/", SCHEMAS.encode()))
    document["security"] = [{"token": []}]
    document["components"] = {
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        "schemas": _NAMED | jobspec,
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _describe(operation, method.upper(), path)


def _describe(operation: Json, method: str, path: str) -> None:
    route, replies = f"{method} {path}", operation["responses"]
    replies.pop("422", None)
    if route in openapi_routes.REPLIES:
        replies[min(replies)] = _response(openapi_routes.REPLIES[route])
    for (other, status), reply in openapi_routes.OTHER_REPLIES.items():
        if other == route:
            replies[status] = _response(reply)
    if path in PUBLIC_PATHS:
        operation["security"] = []
    else:
        replies["401"] = _NO_TOKEN
    if "{" in path or path in _BY_TAG:
        replies["404"] = _UNKNOWN
    if "requestBody" in operation:
        (content,) = operation["requestBody"]["content"].values()
        content["schema"] = openapi_routes.BODIES[route]
        replies["422"] = _INVALID
    replies |= _REFUSALS


def _response(reply: Reply) -> Json:
    content = {
        media_type: {"schema": each, "example": example_of(each, _NAMED)}
        for media_type, each in reply.content.items()
    }
    return {"description": reply.description, "content": content}
