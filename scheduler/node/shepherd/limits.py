"""Tasks' soft resource limits and umask, and room for the shepherd's own descriptors.

Tasks inherit limits from whichever process starts them. A fork, to set them before exec, would
triple the cost of a launch. So that process takes them on itself, for the one call that makes a
task, unless they are too *harsh* for that. Its soft limit on open files is otherwise left alone.
"""

import fcntl
import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from .linux import RLIMIT_LOCKS, read
from .protocol import Plan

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
_OWN_DESCRIPTORS = 64  # for the shepherd itself, and for the length of a launch
_RESERVED = 4
_LOW = 32  # A descriptor below this is not worth a look at the limit.
FEW_TASKS = 8  # The shepherd may start so many itself, at about a millisecond each.


def resolve(requested: Iterable[tuple[str, int]], note: Callable[[str], None]) -> Limits:
    """Return the limits that differ from this process's, and note what cannot be had."""
    limits = {}
    for name, value in requested:
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        soft, hard = resource.getrlimit(kind)
        if value == soft:
            continue
        if _size(value) > _size(hard):
            if name != "nproc" or hard < _AMPLE_PROCESSES:
                note(f"rlimit {name} was lowered to the hard limit, {hard}")
            value = hard
        if _size(value) != _size(soft):
            limits[kind] = resource.RLIM_INFINITY if _size(value) == _UNLIMITED else value
    return limits


def are_harsh(limits: Limits) -> bool:
    return any(_size(soft) < _least(kind) for kind, soft in limits.items())


def _least(kind: int) -> float:
    if kind == resource.RLIMIT_CPU:
        return time.process_time() + _SPARE_SECONDS
    if kind == resource.RLIMIT_NPROC:  # All of the machine's threads may be the user's.
        try:
            return int(read("/proc/loadavg").split()[3].partition(b"/")[2]) + _SPARE_PROCESSES
        except OSError:
            return _UNLIMITED
    return _BEARABLE.get(kind, 0)


def _size(limit: int) -> int:
    return _UNLIMITED if limit < 0 else min(limit, _UNLIMITED)


_OWN_TAG, _GREATEST_TAG = resource.getrlimit(RLIMIT_LOCKS)
_TAGS = range(_size(_GREATEST_TAG))


def set_tag(tag: int | None) -> None:
    """Set the tag that children inherit, if the hard limit allows. None is the shepherd's own."""
    if tag is None or tag in _TAGS:
        resource.setrlimit(RLIMIT_LOCKS, (tag or _OWN_TAG, _GREATEST_TAG))


def apply(limits: Limits) -> Limits:
    """Set soft limits, and return those that were replaced."""
    before = {}
    for kind, soft in limits.items():
        before[kind], hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (soft, hard))
    return before


def descriptors_for(plan: Plan) -> int:
    """Return the most that a part takes: a pipe and a file an output, a mailbox, and its ports."""
    tasks = len(plan["tasks"])
    outputs = 2 * tasks if tasks <= FEW_TASKS else 2
    ports = len(plan["ports"]["names"]) if "ports" in plan else 0
    pairs = tasks * (("pmi" in plan) + ("lease" in plan) + ("stdin" in plan))
    return 2 * outputs + 1 + ports + 2 * pairs


def files_to_start(tasks: int) -> int:
    """Return the most that a starter has open: for each task, two pipes, a socket and stdin."""
    return 8 * (tasks + 2)


def most_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def descriptor_budget() -> int:
    """Return how many descriptors parts may hold, so that none that runs is ever short of one."""
    limit = most_files()
    return limit - min(_OWN_DESCRIPTORS, limit // 2)


class Reserve:
    """A few low descriptors, for what must be done even if the limit is lowered under us."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._refill()

    @contextmanager
    def lent(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            self._refill()

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def _refill(self) -> None:
        with suppress(OSError):
            while len(self._held) < _RESERVED:
                self._held.append(os.open("/", os.O_PATH))


@contextmanager
def up_to_the_hard_limit() -> Iterator[None]:
    """Raise the soft limit on open files for the length of the block."""
    before = apply({resource.RLIMIT_NOFILE: most_files()})
    try:
        yield
    finally:
        apply(before)


def out_of_the_way(fd: int) -> int:
    """Move a long-lived descriptor above the usual soft limit, if low numbers are scarce."""
    if fd < _LOW or fd < (usual := min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024)) // 4:
        return fd
    with up_to_the_hard_limit():
        try:
            moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, usual)
        except OSError:
            return fd
    os.close(fd)
    return moved
