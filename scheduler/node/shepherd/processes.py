"""Reading the kernel's process table."""

import contextlib
import os
import re
import resource
import time
from collections import defaultdict
from collections.abc import Collection, Container
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

RLIMIT_LOCKS = 10
SHEPHERD = "skerry-shepherd"  # the name of such a process
TICK = 1 / os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    began: float  # on the clock of `now`, rounded down to a TICK
    dead: bool  # a zombie
    stopped: bool
    name: str
    cpu_seconds: float  # with those of the children that it has waited for
    memory: int  # resident bytes


class Exit(NamedTuple):
    status: int
    cpu_seconds: float
    peak_memory: int
    tag: int | None  # of an orphan


now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def look_up(pid: int) -> Process | None:
    try:
        head, _, rest = _read(f"/proc/{pid}/stat").rpartition(b")")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = rest.split()
    # A leader that has exited shows as a zombie while its other threads run on.
    dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    name = head.partition(b"(")[2].decode(errors="replace")
    began, cpu_seconds = int(fields[19]) * TICK, sum(map(int, fields[11:15])) * TICK
    memory = int(fields[21]) * resource.getpagesize()
    parent, group, stopped = int(fields[1]), int(fields[2]), fields[0] == b"T"
    return Process(pid, parent, group, began, dead, stopped, name, cpu_seconds, memory)


def cpus_of(pid: int) -> list[int]:
    try:
        return sorted(os.sched_getaffinity(pid))
    except OSError:
        return []


def uid_of(pid: int) -> int | None:
    try:
        return Path(f"/proc/{pid}").stat().st_uid
    except OSError:
        return None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


def with_descendants(pids: Collection[int]) -> list[Process]:
    """Parents come first."""
    table = {one.pid: one for one in filter(None, map(look_up, all_pids()))}
    offspring = defaultdict(list)
    for process in table.values():
        offspring[process.parent].append(process)
    found = [table[pid] for pid in pids if pid in table]
    for process in found:
        found += offspring.pop(process.pid, ())
    return found


def children() -> list[int]:
    """Ours, zombies included. None is missed, since only our own reaping shortens the list."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:  # noqa: PTH123
            return list(map(int, file.read().split()))
    except FileNotFoundError:  # the kernel was built without it
        return list(filter(_is_child, all_pids()))


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def reap(known: Container[int]) -> tuple[dict[int, Exit], bool]:
    """Each child that has ended, and whether any child is left."""
    ended: dict[int, Exit] = {}
    while True:
        try:
            child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return ended, False
        if not child:
            return ended, True
        tag = None if child.si_pid in known else tag_of(child.si_pid)
        pid, status, used = os.wait4(child.si_pid, 0)
        ended[pid] = Exit(status, used.ru_utime + used.ru_stime, used.ru_maxrss << 10, tag)


def describe(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"


def tag_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except ProcessLookupError:
        return None
    except OSError:  # another user's, and in a container even root may not ask
        with contextlib.suppress(OSError):
            if found := re.search(rb"Max file locks +(\d+)", _read(f"/proc/{pid}/limits")):
                return int(found[1])
        return None


def tmpdir_of(pid: int) -> str | None:
    """The job directory named in a process's environment: a second mark, should the tag be gone."""
    try:
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return None
    value = (b"\0" + environment).partition(b"\0SKERRY_JOB_TMPDIR=")[2].partition(b"\0")[0]
    return os.fsdecode(value) or None


def send(process: Process, signum: int) -> None:
    """Signals the process, unless its pid has passed to another."""
    current = look_up(process.pid)
    if current and current.began == process.began:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signum)
