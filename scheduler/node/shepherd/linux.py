"""What the shepherd needs of Linux beyond `os`: the C library, /proc, and raw descriptors.

A Python has only what the headers of its build had, and conda-forge's are old ones.
"""

import contextlib
import ctypes
import os
import re
import resource
import select
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

libc = ctypes.CDLL(None, use_errno=True)
now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)

IGNORED_SIGNALS = signal.SIGPIPE, signal.SIGXFSZ  # by Python, but not by tasks
RLIMIT_LOCKS = 10
SHEPHERD = "skerry-shepherd"  # the name of such a process
TICK = 1 / os.sysconf("SC_CLK_TCK")
_PR_SET_NAME = 15


def set_name(name: str) -> None:
    """Set this process's name, as `ps` and `pkill` know it."""
    libc.prctl(_PR_SET_NAME, name.encode())


def checked(result: int) -> int:
    """Return a C function's result, or raise its errno if that is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def read(path: str | Path) -> bytes:
    """Return a small file of the kernel's, in a third of the time that `open` takes."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 14)
    finally:
        os.close(fd)


def read_or_empty(path: str | Path) -> str:
    try:
        return read(path).decode()
    except OSError:
        return ""


def write(path: str | Path, value: object) -> None:
    """Set a file of the kernel's."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def take_lock(take: Callable[[], object], seconds: float, longest_pause: float) -> bool:
    """Try a lock that does not block, for at most so long. Returns whether it was had."""
    deadline, pause = now() + seconds, 0.001
    while now() < deadline:
        with contextlib.suppress(BlockingIOError, PermissionError):
            take()
            return True
        time.sleep(pause := min(2 * pause, longest_pause))
    return False


def is_at(fd: int, path: str | Path) -> bool:
    """Return whether the path still leads to the open file."""
    try:
        return fd >= 0 and os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


class Affinity:
    """This process's CPUs. It takes on those of a task, to pass them on."""

    def __init__(self) -> None:
        self.is_borrowed = False
        self._own = os.sched_getaffinity(0)

    def restore(self) -> None:
        if self.is_borrowed:
            self.is_borrowed = False
            try:
                os.sched_setaffinity(0, self._own)
            except OSError:  # all of them have been taken away
                os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


affinity = Affinity()


class Poller:
    """Calls the handlers of readable descriptors. Its own `fd` is readable while any is."""

    def __init__(self, most_per_turn: int = -1) -> None:
        self.deferred: dict[int, Callable[[], object]] = {}  # not watched yet
        self._handlers: dict[int, Callable[[], object]] = {}
        self._epoll, self._most = select.epoll(), most_per_turn
        self.fd = self._epoll.fileno()

    def add(self, fd: int, handle: Callable[[], object]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handle

    def watch_deferred(self) -> None:
        for fd, handle in list(self.deferred.items()):
            self.add(fd, handle)
            del self.deferred[fd]

    def remove(self, fd: int) -> None:
        self.deferred.pop(fd, None)
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def serve(self) -> None:
        for fd, _ in self._epoll.poll(0, self._most):
            if handle := self._handlers.get(fd):
                handle()


class Process(NamedTuple):
    """One entry of the process table."""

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
    """What the kernel tells of a child that has ended."""

    status: int
    cpu_seconds: float
    peak_memory: int
    tag: int | None  # of an orphan


@cache  # It is asked for again when no descriptor may be left.
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()


def look_up(pid: int) -> Process | None:
    try:
        head, _, rest = read(f"/proc/{pid}/stat").rpartition(b")")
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


def owner_of(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError:
        return None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


class Snapshot(dict[int, Process]):
    """The process table, by pid."""

    def __init__(self, without: int = 0) -> None:
        self.offspring: dict[int, list[Process]] = defaultdict(list)  # by the parent's pid
        for process in filter(None, (look_up(pid) for pid in all_pids() if pid != without)):
            self[process.pid] = process
            self.offspring[process.parent].append(process)

    def with_descendants(self, pids: Iterable[int]) -> list[Process]:
        """Return the processes and all their descendants, each once. Parents precede children."""
        roots = dict.fromkeys(filter(None, map(self.get, pids)))
        found = list(roots)
        for process in found:
            found += [child for child in self.offspring[process.pid] if child not in roots]
        return found


def children() -> list[int]:
    """Return our children, zombies included. Only our own reaping shortens the list."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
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
    """Reap each child that has ended. Returns their exits, and whether any child is left."""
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


def kill_and_reap(child: int) -> None:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def describe(status: int) -> str:
    """Return a wait status as a clause."""
    code = os.waitstatus_to_exitcode(status)
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"


def tag_of(pid: int) -> int | None:
    """Return a process's soft limit on file locks, which is its part's tag."""
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except ProcessLookupError:
        return None
    except OSError:  # another user's, and in a container even root may not ask
        with contextlib.suppress(OSError):
            if found := re.search(rb"Max file locks +(\d+)", read(f"/proc/{pid}/limits")):
                return int(found[1])
        return None


def tmpdir_of(pid: int) -> str | None:
    """Return the job directory in a process's environment: a second mark, if the tag is gone."""
    try:
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return None
    value = (b"\0" + environment).partition(b"\0SKERRY_JOB_TMPDIR=")[2].partition(b"\0")[0]
    return os.fsdecode(value) or None


def send(process: Process, signum: int) -> None:
    """Signal the process, unless its pid has passed to another."""
    current = look_up(process.pid)
    if current and current.began == process.began:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signum)
