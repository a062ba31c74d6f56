"""What every route needs of a request and a reply."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import Query, Request, Response
from pydantic import BeforeValidator

from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.runtime import Runtime

T = TypeVar("T")
# FastAPI would refuse a bare `?follow`.
Flag = Annotated[bool, BeforeValidator(lambda value: value == "" or value), Query()]


def instance_of(request: Request) -> Runtime:
    instance: Runtime = request.app.state.instance
    return instance


def daemon_of(request: Request) -> Daemon:
    return instance_of(request).daemon


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def body_example(example: object, *, required: bool = True) -> dict[str, Any]:
    """Documents a body that the route reads itself, since it takes any content type."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": required, "content": content}}
