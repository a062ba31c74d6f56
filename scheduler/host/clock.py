"""The clocks that a daemon, its store and its hub are given, so that a test can give them others.

Timers are asyncio's own: `sleep`, `timeout` and `call_later`. They count on `Clock.monotonic`, so
whoever replaces the clock also replaces the event loop.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple


@cache  # It is asked for again when no descriptor may be left.
def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()


class Clock(NamedTuple):
    """A machine's clocks, in seconds. The fields are functions, so a reading costs no more call."""

    wall: Callable[[], float]  # since 1970; it can step either way
    monotonic: Callable[[], float]  # never steps, and stands still while the machine is suspended
    uptime: Callable[[], float]  # like `monotonic`, but runs on while the machine is suspended
    boot_id: Callable[[], str]  # Two uptimes can be compared only if this is the same for both.


SYSTEM_CLOCK = Clock(
    time.time, time.monotonic, partial(time.clock_gettime, time.CLOCK_BOOTTIME), _read_boot_id
)
