"""Finding our own cgroups, and getting a directory for jobs below each.

In v2, a cgroup that holds processes cannot give its children controllers. So its processes move to
a child, REST, which leaves their limits as they were. The last shepherd to leave moves them back.

In a unit without Delegate=, such as a terminal's, systemd takes controllers back when it reloads.
And it ends the whole unit when the kernel kills any process below it for want of memory. So the
shepherd leaves such a unit for a delegated scope in the same slice.
"""

import contextlib
import errno
import fcntl
import os
import re
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from .linux import read_or_empty, take_lock, write
from .mounts import mount_table

UNIFIED = ""  # the controller list of the v2 hierarchy
REST = "skerry-rest"

_MOVE_ATTEMPTS = 20  # processes may be born while the others are moved
_LOCK_SECONDS = 2.0  # any user can take the lock, so it is not awaited for ever
_SYSTEMD_BOOTED = Path("/run/systemd/system")
_ANSWER_SECONDS = 10  # for each of two calls; the daemon waits 30 for its shepherd
# A unit's limits, which jobs would escape in another.
_LIMIT_FILES = "memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "io.max"
_LIMIT_PROPERTIES = {"DevicePolicy": "auto", "DeviceAllow": "", "IPAddressDeny": ""}  # if unset


def own_cgroups() -> dict[str, Path]:
    """Return our directory for each v1 controller that is mounted, and for UNIFIED."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    memberships = {name: PurePosixPath(path) for names, path in lines for name in names.split(",")}
    found = {}
    for mount in mount_table():
        for name in {"cgroup2": [UNIFIED], "cgroup": mount.options.split(",")}.get(mount.type, ()):
            own = memberships.get(name)
            if own and own.is_relative_to(mount.root) and ".." not in own.parts:
                directory = Path(mount.point, own.relative_to(mount.root))
                if os.access(directory / "cgroup.procs", os.F_OK):  # or another mount hides it
                    found[name] = directory.parent if directory.name == REST else directory
    return found


class Hierarchy:
    """Our cgroup in one hierarchy, and the base below it that holds jobs' cgroups."""

    def __init__(self, own: Path, name: str, unified: bool) -> None:
        self.own = own
        self.base = own / name  # jobs' cgroups go in here
        self.unified = unified
        # In v1, moving a thread takes no system-wide lock, and we have only one.
        self.procs_file = "cgroup.procs" if unified else "tasks"
        self.own_procs = -1  # that file where the shepherd belongs, open for its way back
        self.controllers: list[str] = []  # those of v2 that jobs get

    def open(self) -> None:
        """Make the base, and may be repeated. After an OSError, `remove` must still be called."""
        self._open_procs(self.own)
        with _locked(self.own):
            self.base.mkdir(exist_ok=True)
            if not self.unified:
                return
            if wanted := " ".join(f"+{name}" for name in self.controllers):
                with _keeping_affinity(self.own):
                    self._enable_controllers(wanted)
                self.enable_children(self.base)
            if (self.own / REST).exists():
                self._open_procs(self.own / REST)

    def close(self) -> None:
        if self.own_procs >= 0:
            os.close(self.own_procs)
        self.own_procs = -1

    def _open_procs(self, cgroup: Path) -> None:
        fd = os.open(cgroup / self.procs_file, os.O_WRONLY)
        self.close()
        self.own_procs = fd

    def enable_children(self, directory: str | Path) -> None:
        """Make a cgroup of ours fit to hold others."""
        if self.unified:
            wanted = " ".join(f"+{name}" for name in self.controllers)
            write(f"{directory}/cgroup.subtree_control", wanted)
        else:  # Before Linux 5.11, its limit might not count its children.
            write(f"{directory}/memory.use_hierarchy", 1)

    def _enable_controllers(self, controllers: str) -> None:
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
    """Undo `Hierarchy.open`. Returns False if processes are still in the way."""
    if not remove_tree(str(base)):
        return False
    own, rest = base.parent, base.parent / REST
    with contextlib.suppress(OSError), _locked(own):
        if [child for child in own.iterdir() if child.is_dir()] == [rest]:
            with _keeping_affinity(own):
                for name in _subtree_control(own):
                    write(own / "cgroup.subtree_control", f"-{name}")
            for _ in range(_MOVE_ATTEMPTS):
                _move_all(rest, own)
                if remove_tree(str(rest)):
                    break
    return True


@contextlib.contextmanager
def _keeping_affinity(directory: Path) -> Iterator[None]:
    """Keep threads' CPUs over a step that gives cpuset to a v2 cgroup's children, or takes it.

    Before Linux 6.2, each thread whose cpuset changes is given all of the new one's CPUs.
    """
    # To reach the directory, systemd may have to hand it down from further up.
    line = [one for one in (directory, *directory.parents) if (one / "cgroup.procs").exists()]
    before = {one: "cpuset" in _subtree_control(one) for one in line}
    top = next((one for one in reversed(line) if not before[one]), directory)
    masks = {}
    for thread in pids_below(str(top), "cgroup.threads"):
        with contextlib.suppress(OSError):
            masks[thread] = os.sched_getaffinity(thread)
    own = os.sched_getaffinity(0)
    try:
        yield
    finally:
        # Otherwise a mask that has changed was changed on purpose.
        is_reset = before[top] != ("cpuset" in _subtree_control(top))
        for thread, mask in ((masks if is_reset else {}) | {0: own}).items():
            with contextlib.suppress(OSError):
                if mask < os.sched_getaffinity(thread):
                    os.sched_setaffinity(thread, mask)


def _subtree_control(directory: Path) -> list[str]:
    return (directory / "cgroup.subtree_control").read_text().split()


def remove_tree(directory: str) -> bool:
    """Remove a cgroup and any that a job has made inside. Returns whether it is gone."""
    for parent, _, _ in os.walk(directory, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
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


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Lock a cgroup against the other shepherds in it."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        take_lock(lambda: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB), _LOCK_SECONDS, 0.005)
        yield
    finally:
        os.close(fd)


class _RefusalError(Exception):
    """Why the shepherd cannot leave its unit."""


def secure_delegation(own: Path) -> str | None:
    """Move this process if need be. Returns why it must use no controllers, if it must not."""
    units = [one for one in (own, *own.parents) if one.suffix in (".scope", ".service")]
    if not (units and _SYSTEMD_BOOTED.is_dir() and os.access(own, os.W_OK)):
        return None
    unit, properties = units[0], {}
    manager = "--user" if f"user@{os.geteuid()}.service" in unit.parent.parts else "--system"
    # Under sudo the unit may be another user's, whose manager we cannot ask.
    is_reachable = manager == "--user" or len(units) == 1
    if is_reachable:
        with contextlib.suppress(_RefusalError):
            names = ",".join(["Delegate", "OOMPolicy", *_LIMIT_PROPERTIES])
            shown = _run("systemctl", manager, "show", f"--property={names}", "--", unit.name)
            found = dict(line.partition("=")[::2] for line in shown.splitlines())
            properties = found if "Delegate" in found else {}
    is_delegated = properties["Delegate"] == "yes" if properties else _is_marked(unit)
    if is_delegated and properties.get("OOMPolicy", "continue") == "continue":
        return None
    try:
        if own != unit:
            raise _RefusalError("another program has put Skerry below it")
        _leave(own, (unit if is_reachable else units[-1]).parent, manager, properties)
    except _RefusalError as error:
        lacking = "OOMPolicy=continue" if is_delegated else "Delegate=yes"
        return f"{unit.name} needs {lacking}, and jobs cannot have a scope of their own: {error}"
    return None


def _is_marked(unit: Path) -> bool:
    for name in "trusted.delegate", "user.delegate":
        with contextlib.suppress(OSError):
            return os.getxattr(unit, name) == b"1"
    return False


def _leave(own: Path, parent: Path, manager: str, properties: dict[str, str]) -> None:
    """Move to a new scope in `parent`, which is a slice's cgroup or the manager's own."""
    left = [one for one in (own, *own.parents) if parent in one.parents]
    limits = [name for name in _LIMIT_FILES if any(setting(one / name) for one in left)]
    limits += (name for name, off in _LIMIT_PROPERTIES.items() if properties.get(name, off) != off)
    if limits:
        raise _RefusalError(f"they would escape its {limits[0]}")
    tasks = min((int(most) for one in left if (most := setting(one / "pids.max"))), default=0)
    scope = parent / f"skerry-jobs-{os.urandom(6).hex()}.scope"
    in_slice = parent.name if parent.suffix == ".slice" else "-.slice"
    options = [f"--unit={scope.name}", f"--slice={in_slice}", "--description=Skerry's jobs"]
    options += "--property=Delegate=yes", f"--property=TasksMax={tasks or 'infinity'}"
    # A scope lasts while any process is in it, so its first one need only let us in.
    admit = ["tee", str(scope / "cgroup.procs")]
    with _keeping_affinity(parent):
        run = ["systemd-run", manager, "--scope", "--quiet", "--collect", *options, *admit]
        _run(*run, given=str(os.getpid()))


def setting(file: Path) -> str:
    """Return the limit that a file sets, or an empty string."""
    first = read_or_empty(file).strip().partition(" ")[0]
    return "" if first == "max" else first


def _run(*command: str, given: str = "") -> str:
    environment = {"PATH": os.defpath, "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
    run = partial(subprocess.run, env=environment, capture_output=True, timeout=_ANSWER_SECONDS)
    try:
        done = run([command[0], "--no-ask-password", *command[1:]], input=given, errors="replace")
    except OSError as error:
        raise _RefusalError(f"{command[0]} did not run ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise _RefusalError(f"{command[0]} did not answer") from error
    if done.returncode:
        raise _RefusalError(f"{command[0]} failed ({done.stderr.strip()[-200:]})")
    return done.stdout
