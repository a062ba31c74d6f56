"""Reading request bodies, within bounds on the memory and time that they take, alone and in all."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request

from skerry.jobspec import size
from skerry.jobspec.limits import DOCUMENT_BYTES
from skerry.scheduler.model.submission import TooCostlyError
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import BusyError

T = TypeVar("T")

_FREE_BYTES = 32 << 10  # Such a body is never turned away for the sake of others.
_LIGHT_BYTES = 16 << 10
_MEDIUM_BYTES = 256 << 10

# One body at a time in each, so that a job with a long environment never waits for a bulk.
_MEDIUM_LANE, _LARGE_LANE = asyncio.Lock(), asyncio.Lock()


async def read_body(request: Request) -> bytes:
    """Return the request's body, or refuse it if it is too large, alone or beside the others."""
    if int(request.headers.get("content-length", 0)) > DOCUMENT_BYTES:
        raise _too_large()
    chunks, length, hold, has_more = [], 0, None, True
    while has_more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        has_more = message.get("more_body", False)
        chunks.append(message["body"])
        length += len(chunks[-1])
        if length > DOCUMENT_BYTES:
            raise _too_large()
        if length > _FREE_BYTES:
            hold = hold or _Hold()
            hold.grow_to(length)
    return b"".join(chunks)


async def decode(body: bytes, decoder: Callable[[bytes], T]) -> T:
    """Return what the decoder makes of the body. A heavy one is decoded in a thread."""
    return decoder(body) if _is_light(body) else await _in_thread(decoder, body)


def _too_large() -> TooCostlyError:
    return TooCostlyError(f"a body may hold {size.describe(DOCUMENT_BYTES)} at most")


class _Hold:
    """Memory that a body takes, until the end of the request that is being served."""

    _held_by_all = 0

    def __init__(self) -> None:
        self._size = 0
        task = asyncio.current_task()
        assert task is not None, "a body is being read outside any request"
        task.add_done_callback(lambda _: self._resize(0))

    def grow_to(self, size: int) -> None:
        if _Hold._held_by_all + size - self._size > limits.HELD_BODY_BYTES:
            self._resize(0)
            raise BusyError("the daemon is busy with other large requests; send this again")
        self._resize(size)

    def _resize(self, size: int) -> None:
        _Hold._held_by_all += size - self._size
        self._size = size


def _is_light(body: bytes) -> bool:
    """Return whether the body can be decoded on the event loop without holding others up."""
    if len(body) > _LIGHT_BYTES:
        return False
    if b"*" in body and b"&" in body:  # YAML's aliases can make much of little.
        try:
            orjson.loads(body)
        except orjson.JSONDecodeError:
            return False
    return True


async def _in_thread(decoder: Callable[[bytes], T], body: bytes) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(decoder(body))
            except Exception as error:
                # Its frames hold the whole document, until the garbage collector comes by.
                traceback.clear_frames(error.__traceback__)
                error.__context__ = None
                outcome.set_exception(error)

    async with _MEDIUM_LANE if len(body) <= _MEDIUM_BYTES else _LARGE_LANE:
        # An executor's thread would keep a daemon that is told to stop until it had finished.
        threading.Thread(target=work, daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            body = b""
