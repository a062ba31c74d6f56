"""Soft resource limits and the umask. Tasks inherit them from whichever process starts them.

A fork, to set them before exec, would triple the cost of a launch. So that process takes them on
itself, for the one call that makes a task, unless they are too *harsh* for that.
"""

import os
import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .processes import RLIMIT_LOCKS

Limits = dict[int, int]  # resource -> soft limit

UMASK = 0o022  # the shepherd's own
_UNLIMITED = 2**63 - 1
# The least under which that call works.
_BEARABLE = {
    resource.RLIMIT_AS: 512 << 20,
    resource.RLIMIT_DATA: 512 << 20,
    resource.RLIMIT_NOFILE: 128,
    resource.RLIMIT_STACK: 1 << 20,
}
_SPARE_SECONDS, _SPARE_PROCESSES = 2, 256
# Linux sets the limit on processes by the machine's memory, so the submitter's is often higher.
_AMPLE_PROCESSES = 1 << 14


def sort_out(requested: Iterable[tuple[str, int]]) -> tuple[Limits, list[str]]:
    """Those that differ from this process's, and notes of what cannot be had."""
    limits, notes = {}, []
    for name, value in requested:
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        soft, hard = resource.getrlimit(kind)
        if value == soft:
            continue
        if _size(value) > _size(hard):
            if name != "nproc" or hard < _AMPLE_PROCESSES:
                notes.append(f"rlimit {name} was lowered to the hard limit, {hard}")
            value = hard
        if _size(value) != _size(soft):
            limits[kind] = resource.RLIM_INFINITY if _size(value) == _UNLIMITED else value
    return limits, notes


def are_harsh(limits: Limits) -> bool:
    return any(_size(soft) < _least(kind) for kind, soft in limits.items())


def _least(kind: int) -> float:
    if kind == resource.RLIMIT_CPU:
        return time.process_time() + _SPARE_SECONDS
    if kind == resource.RLIMIT_NPROC:  # All of the machine's threads may be the user's.
        try:
            with open("/proc/loadavg", "rb", buffering=0) as load:  # noqa: PTH123
                return int(load.read(256).split()[3].partition(b"/")[2]) + _SPARE_PROCESSES
        except OSError:
            return _UNLIMITED
    return _BEARABLE.get(kind, 0)


def _size(limit: int) -> int:
    return _UNLIMITED if limit < 0 else min(limit, _UNLIMITED)


_GREATEST_TAG = _size(resource.getrlimit(RLIMIT_LOCKS)[1])


def of_tag(tag: int) -> Limits:
    return {RLIMIT_LOCKS: tag} if tag <= _GREATEST_TAG else {}


@contextmanager
def umask(mask: int) -> Iterator[None]:
    own = os.umask(mask)
    try:
        yield
    finally:
        os.umask(own)


def apply(limits: Limits) -> Limits:
    """Returns the limits that were replaced."""
    before = {}
    for kind, soft in limits.items():
        before[kind], hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (soft, hard))
    return before
