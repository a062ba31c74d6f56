"""Bounds on the memory and time that request bodies take, each alone and all together."""

import asyncio
import mmap
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import orjson

from skerry.api.server.problems import RETRY_SOON, ProblemError
from skerry.scheduler.service import limits

T = TypeVar("T")

FREE_BYTES = 32 << 10  # Such a body is never turned away for the sake of others.
_LIGHT_BYTES = 16 << 10
_MEDIUM_BYTES = 256 << 10
_LOOK_SECONDS = 0.02

# The event loop waits this long for a decoding thread, after each of its system calls.
_SWITCH_SECONDS = 0.0005

# One body at a time in each, so that a job with a long environment never waits for a bulk.
_MEDIUM_LANE, _LARGE_LANE = asyncio.Lock(), asyncio.Lock()


class Hold:
    """Memory that a body takes, until the end of the request that is being served."""

    _held_by_all = 0

    def __init__(self) -> None:
        self._size = 0
        task = asyncio.current_task()
        assert task is not None, "a body is being read outside any request"
        task.add_done_callback(lambda _: self._resize(0))

    def grow_to(self, size: int) -> None:
        if Hold._held_by_all + size - self._size > limits.HELD_BODY_BYTES:
            self._resize(0)
            raise ProblemError(
                503, "the daemon is busy with other large requests; send this again", RETRY_SOON
            )
        self._resize(size)

    def _resize(self, size: int) -> None:
        Hold._held_by_all += size - self._size
        self._size = size


def is_light(body: bytes) -> bool:
    """Whether it can be decoded on the event loop without holding others up."""
    if len(body) > _LIGHT_BYTES:
        return False
    if b"*" in body and b"&" in body:  # YAML's aliases can make much of little.
        try:
            orjson.loads(body)
        except orjson.JSONDecodeError:
            return False
    return True


async def in_turn(decoder: Callable[[bytes], T], body: bytes) -> T:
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

    sys.setswitchinterval(_SWITCH_SECONDS)
    async with _MEDIUM_LANE if len(body) <= _MEDIUM_BYTES else _LARGE_LANE:
        # An executor's thread would keep a daemon that is told to stop until it had finished.
        threading.Thread(target=work, daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            body = b""


def rationed(items: Sequence[T], seconds: float) -> Iterator[T]:
    """The items, for as long as the work on them stays within its limits."""
    ration = Ration(seconds)
    for done, item in enumerate(items):
        ration.check(done)
        yield item


class Ration:
    """Each jobspec is bounded, but a body could hold thousands that each go to their bounds."""

    def __init__(self, seconds: float) -> None:
        self._until, self._memory = time.thread_time() + seconds, _resident_bytes()
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def check(self, done: int) -> None:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            is_slow = time.thread_time() > self._until
            if is_slow or _resident_bytes() - self._memory > limits.DECODE_BYTES:
                raise ProblemError(
                    413,
                    f"the first {done:,} jobspecs took all the {'time' if is_slow else 'memory'} "
                    "that one request may; send fewer at once",
                )


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
