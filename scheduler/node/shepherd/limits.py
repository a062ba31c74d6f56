"""Soft resource limits. Tasks inherit them from whichever process starts them."""

import resource
from collections.abc import Iterable
from typing import NamedTuple

from .processes import RLIMIT_LOCKS

Limits = dict[int, int]  # resource -> soft limit

_UNLIMITED = 2**63 - 1
# The least with which the shepherd itself still works for the length of a launch.
_BEARABLE = {
    "core": 0,
    "memlock": 0,
    "msgqueue": 0,
    "nice": 0,
    "rss": 0,
    "rtprio": 0,
    "nofile": 1024,
    "stack": 1 << 20,
}


class Wanted(NamedTuple):
    borrowed: Limits  # the starting process takes these on for a moment
    harsh: Limits  # these are set between fork and exec
    notes: list[str]


def sort_out(requested: Iterable[tuple[str, int]], tag: int) -> Wanted:
    wanted = Wanted({}, {}, [])
    if tag <= _GREATEST_TAG:
        wanted.borrowed[RLIMIT_LOCKS] = tag
    for name, value in requested:
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        soft, hard = map(_size, resource.getrlimit(kind))
        size = _size(value)
        if size > hard:
            wanted.notes.append(f"rlimit {name} was lowered to the hard limit, {hard}")
            size = hard
        if size != soft:
            bearable = size >= min(soft, _BEARABLE.get(name, soft))
            chosen = wanted.borrowed if bearable else wanted.harsh
            chosen[kind] = resource.RLIM_INFINITY if size == _UNLIMITED else size
    return wanted


def _size(limit: int) -> int:
    return _UNLIMITED if limit < 0 else min(limit, _UNLIMITED)


_GREATEST_TAG = _size(resource.getrlimit(RLIMIT_LOCKS)[1])


def apply(limits: Limits) -> Limits:
    """Returns the limits that were replaced."""
    before = {}
    for kind, soft in limits.items():
        before[kind], hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (soft, hard))
    return before
