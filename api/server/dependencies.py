"""What every route needs of a request and a reply."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import Query, Request, Response
from pydantic import BeforeValidator

from skerry.api.server import body_limits
from skerry.api.server.problems import ProblemError
from skerry.jobspec import limits, size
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


async def read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > limits.DOCUMENT_BYTES:
        raise _too_large()
    chunks, length, hold = [], 0, None
    async for chunk in request.stream():
        chunks.append(chunk)
        length += len(chunk)
        if length > limits.DOCUMENT_BYTES:
            raise _too_large()
        if length > body_limits.FREE_BYTES:
            hold = hold or body_limits.Hold()
            hold.grow_to(length)
    return b"".join(chunks)


def _too_large() -> ProblemError:
    return ProblemError(413, f"a body may hold {size.describe(limits.DOCUMENT_BYTES)} at most")


async def decode(body: bytes, decoder: Callable[[bytes], T]) -> T:
    return decoder(body) if body_limits.is_light(body) else await body_limits.in_turn(decoder, body)


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def body_example(example: object, *, required: bool = True) -> dict[str, Any]:
    """Documents a body that the route reads itself, since it takes any content type."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": required, "content": content}}
