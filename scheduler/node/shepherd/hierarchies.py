"""Finding our own cgroups, and making a directory for jobs below each.

In v2, a cgroup that holds processes cannot give its children controllers. So its processes move to
a child, REST, which leaves their limits as they were. The last shepherd to leave moves them back.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .mounts import unescape

UNIFIED = ""  # the controller list of the v2 hierarchy
REST = "skerry-rest"

_MOUNT = re.compile(rb"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)
_MOVE_ATTEMPTS = 20  # processes may be born while the others are moved
_LOCK_SECONDS = 2.0  # any user can take the lock, so it is not awaited for ever


def write(path: str | Path, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def own_cgroups() -> dict[str, Path]:
    """Our directory for each v1 controller that is mounted, and for UNIFIED."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    memberships = {name: PurePosixPath(path) for names, path in lines for name in names.split(",")}
    found = {}
    for top, point, kind, options in _MOUNT.findall(Path("/proc/self/mountinfo").read_bytes()):
        for name in [UNIFIED] if kind == b"cgroup2" else options.decode().split(","):
            own = memberships.get(name)
            if own and own.is_relative_to(unescape(top)) and ".." not in own.parts:
                directory = Path(unescape(point), own.relative_to(unescape(top)))
                if os.access(directory / "cgroup.procs", os.F_OK):  # or another mount hides it
                    found[name] = directory.parent if directory.name == REST else directory
    return found


class Hierarchy:
    def __init__(self, own: Path, name: str, unified: bool) -> None:
        self.own = own
        self.base = own / name  # jobs' cgroups go in here
        self.unified = unified
        # In v1, moving a thread takes no system-wide lock, and we have only one.
        self.door = "cgroup.procs" if unified else "tasks"
        self.way_home = f"{own}/{self.door}"
        self.controllers: list[str] = []  # those of v2 that jobs get

    def offered(self) -> list[str]:
        return (self.own / "cgroup.controllers").read_text().split()

    def open(self) -> None:
        """It may be repeated. Raises OSError, and then `remove` must still be called."""
        self.way_home = f"{self.own}/{self.door}"
        os.close(os.open(self.way_home, os.O_WRONLY))
        with _locked(self.own):
            self.base.mkdir(exist_ok=True)
            if not self.unified:
                return
            if wanted := " ".join(f"+{name}" for name in self.controllers):
                with keeping_affinity(self.own):
                    self._hand_down(wanted)
                self.hand_on(self.base)
            if (self.own / REST).exists():
                self.way_home = f"{self.own}/{REST}/{self.door}"

    def hand_on(self, directory: str | Path) -> None:
        """Makes a cgroup of ours fit to hold others."""
        if self.unified:
            wanted = " ".join(f"+{name}" for name in self.controllers)
            write(f"{directory}/cgroup.subtree_control", wanted)
        else:  # Before Linux 5.11, its limit might not count its children.
            write(f"{directory}/memory.use_hierarchy", 1)

    def _hand_down(self, controllers: str) -> None:
        is_root = not (self.own / "cgroup.type").exists()  # which may hold processes
        for attempts_left in reversed(range(_MOVE_ATTEMPTS)):
            if not is_root:
                (self.own / REST).mkdir(exist_ok=True)
                _move_all(self.own, self.own / REST)
            try:
                write(self.own / "cgroup.subtree_control", controllers)
            except OSError as error:
                if error.errno != errno.EBUSY or not attempts_left:
                    raise
            else:
                return


def remove(base: Path) -> bool:
    """Undoes `Hierarchy.open`. Returns False if processes are still in the way."""
    if not remove_tree(str(base)):
        return False
    own, rest = base.parent, base.parent / REST
    with contextlib.suppress(OSError), _locked(own):
        if [child for child in own.iterdir() if child.is_dir()] == [rest]:
            with keeping_affinity(own):
                for name in _handed_down(own):
                    write(own / "cgroup.subtree_control", f"-{name}")
            for _ in range(_MOVE_ATTEMPTS):
                _move_all(rest, own)
                if remove_tree(str(rest)):
                    break
    return True


@contextlib.contextmanager
def keeping_affinity(directory: Path) -> Iterator[None]:
    """For a step that may give cpuset to this v2 cgroup's children, or take it from them.

    Before Linux 6.2, each thread whose cpuset changes is given all of the new one's CPUs.
    """
    # To reach the directory, systemd may have to hand it down from further up.
    line = [one for one in (directory, *directory.parents) if (one / "cgroup.procs").exists()]
    before = {one: "cpuset" in _handed_down(one) for one in line}
    top = next((one for one in reversed(line) if not before[one]), directory)
    masks = _affinities(top)
    own = os.sched_getaffinity(0)
    try:
        yield
    finally:
        # Otherwise a mask that has changed was changed on purpose.
        is_reset = before[top] != ("cpuset" in _handed_down(top))
        for thread, mask in ((masks if is_reset else {}) | {0: own}).items():
            with contextlib.suppress(OSError):
                if mask < os.sched_getaffinity(thread):
                    os.sched_setaffinity(thread, mask)


def _handed_down(directory: Path) -> list[str]:
    return (directory / "cgroup.subtree_control").read_text().split()


def _affinities(directory: Path) -> dict[int, set[int]]:
    masks = {}
    for thread in pids_below(str(directory), "cgroup.threads"):
        with contextlib.suppress(OSError):
            masks[thread] = os.sched_getaffinity(thread)
    return masks


def remove_tree(directory: str) -> bool:
    """Returns whether it is gone. A job may have made cgroups of its own inside."""
    for parent, _, _ in os.walk(directory, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(parent)  # noqa: PTH106
    return not os.access(directory, os.F_OK)


def pids_below(directory: str, listing: str = "cgroup.procs") -> set[int]:
    found: set[int] = set()
    for parent, _, _ in os.walk(directory):
        with contextlib.suppress(OSError):
            found.update(_pids_in(Path(parent, listing)))
    return found - {os.getpid()}


def _pids_in(listing: Path) -> Iterator[int]:
    # 0 stands for a process of another pid namespace.
    return filter(None, map(int, listing.read_text().split()))


def _move_all(source: Path, target: Path) -> None:
    for pid in _pids_in(source / "cgroup.procs"):
        with contextlib.suppress(ProcessLookupError):
            write(target / "cgroup.procs", pid)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Against other shepherds in the same cgroup."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _try_lock(fd) and time.monotonic() < deadline:
            time.sleep(0.005)
        yield
    finally:
        os.close(fd)
