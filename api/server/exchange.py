"""What every route needs of a request and a reply."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import orjson
from fastapi import Request, Response

from skerry.api.server.problems import ProblemError
from skerry.jobspec import limits, size
from skerry.scheduler.daemon import Daemon
from skerry.scheduler.instance import Instance

T = TypeVar("T")

# YAML is read at about 3 ms a kilobyte. Past this size that is done beside the event loop.
_INLINE_BYTES = 16 << 10


def instance_of(request: Request) -> Instance:
    instance: Instance = request.app.state.instance
    return instance


def daemon_of(request: Request) -> Daemon:
    return instance_of(request).daemon


async def read_body(request: Request) -> bytes:
    too_large = int(request.headers.get("content-length", 0)) > limits.DOCUMENT_BYTES
    body = bytearray()
    if not too_large:
        async for chunk in request.stream():
            body += chunk
            if too_large := len(body) > limits.DOCUMENT_BYTES:
                break
    if too_large:
        raise ProblemError(413, f"a body may hold {size.describe(limits.DOCUMENT_BYTES)} at most")
    return bytes(body)


async def decode(body: bytes, decoder: Callable[[bytes], T]) -> T:
    return decoder(body) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(decoder, body)


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def body_example(example: object, *, required: bool = True) -> dict[str, Any]:
    """Documents a body that the route reads itself, since it takes any content type."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": required, "content": content}}
