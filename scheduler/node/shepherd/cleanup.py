"""What a part leaves on its node, and its removal: a temporary directory, and containers."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import shutil
import signal
import stat
import struct
import time
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NotRequired, TypedDict

from .failure import LaunchError
from .forking import become, fork
from .linux import IGNORED_SIGNALS, boot_id, describe, libc, now
from .mounts import Mounts
from .protocol import Plan

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_PRIME = 2**61 - 1
_SWEEP_TRIES = 60
_MOST_PINNED = 8
_AS_MADE = stat.S_IFDIR | 0o700, os.geteuid(), os.getegid()
COMMAND_SECONDS = 30.0  # then it is killed
# An empty file in the part's directory, made before any of its processes. It tells the command that
# nobody has emptied the directory.
WITNESS = ".skerry-witness"
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


@cache
def tmpdir_mark(temporary: str, state: str) -> str:
    """Return the mark in a node's directories' names. A remote lock holds for one mount only."""
    mount = "" if Mounts().is_local(temporary) else boot_id() + os.readlink("/proc/self/ns/mnt")
    return f"{zlib.crc32(os.fsencode(state + mount)) >> 8:06x}"


def new_tmpdir(temporary: str, state: Path) -> str:
    return _new_name(temporary, tmpdir_mark(temporary, str(state)))


def _new_name(temporary: str, mark: str) -> str:
    return f"{temporary}/skerry-job-{mark}-{os.urandom(6).hex()}"


class TempDirectories:
    """The temporary directories of one shepherd's parts.

    It *holds* each by a lock on a byte of the parent that follows from the name. So the kernel
    knows which have no living shepherd, whatever has become of the journal.

    To make a directory and free it again can wait for the disk. So one that its job has left as it
    was is renamed for a successor that begins in the same turn.
    """

    def __init__(self) -> None:
        self.mark = ""
        self._parents: dict[str, tuple[int, int, int]] = {}  # descriptor, device and inode
        self._pinned: list[int] = []
        self._spares: list[str] = []  # until the turn ends

    def make(self, directory: str) -> None:
        self.hold(directory)
        try:
            if not self._reuse_as(directory):
                os.mkdir(directory, 0o700)
        except OSError:
            self.let_go(directory)
            raise

    def keep_spare(self, directory: str) -> bool:
        """Take over the directory of a part that ends, if it is as good as new. Return whether."""
        try:
            about = os.lstat(directory)
            if (about.st_mode, about.st_uid, about.st_gid) != _AS_MADE:
                return False
            if libc.listxattr(os.fsencode(directory), None, ctypes.c_size_t(0)):  # such as an ACL
                return False
            with os.scandir(directory) as entries:
                if any(entries):
                    return False
        except OSError:
            return False
        self._spares.append(directory)
        return True

    def _reuse_as(self, directory: str) -> bool:
        if not self._spares:
            return False
        try:
            os.utime(self._spares[-1])  # Cleaners go by its age.
            os.rename(self._spares[-1], directory)
        except OSError:
            return False
        self.let_go(self._spares.pop())
        return True

    def remove_spares(self) -> None:
        while self._spares:
            remove_if_empty(spare := self._spares.pop())
            self.let_go(spare)

    def try_out(self, temporary: str) -> None:
        """Raise OSError if none can be made there. Its name is one that a sweep would find."""
        os.mkdir(trial := _new_name(temporary, self.mark), 0o700)
        remove_if_empty(trial)

    def hold(self, directory: str) -> None:
        parent, _, name = directory.rpartition("/")
        try:
            fcntl.fcntl(self._open(parent), _F_OFD_SETLK, _lock(fcntl.F_RDLCK, name))
        except OSError as error:  # Where none can be held, none is taken for abandoned.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                raise

    def let_go(self, directory: str) -> None:
        parent, _, name = directory.rpartition("/")
        try:
            fcntl.fcntl(self._parents[parent][0], _F_OFD_SETLK, _lock(fcntl.F_UNLCK, name))
        except (OSError, KeyError):  # It could not be held.
            return

    def pin(self, directory: str) -> None:
        """Keep the inode until `unpin`, since freeing it can wait for the disk."""
        try:
            if len(self._pinned) < _MOST_PINNED:
                self._pinned.append(os.open(directory, os.O_PATH | os.O_NOFOLLOW))
        except OSError:
            return

    def unpin(self) -> None:
        while self._pinned:
            os.close(self._pinned.pop())

    def abandoned(self, temporary: Path) -> list[str]:
        """Return this node's directories that no shepherd holds. Raises OSError."""
        ours = f"skerry-job-{self.mark}-"
        fd = os.open(temporary, os.O_RDONLY)  # anew, or our own locks would not show
        try:
            names = [name for name in os.listdir(fd) if name.startswith(ours) and name.isascii()]
            locks = {one: fcntl.fcntl(fd, _F_OFD_GETLK, _lock(fcntl.F_WRLCK, one)) for one in names}
            free = (name for name in names if _FLOCK.unpack(locks[name])[0] == fcntl.F_UNLCK)
            return [f"{temporary}/{name}" for name in free]
        finally:
            os.close(fd)

    def _open(self, parent: str) -> int:
        try:
            about = os.stat(parent)
        except FileNotFoundError:
            make_parent(Path(parent))
            about = os.stat(parent)
        fd, device, inode = self._parents.get(parent, (-1, 0, 0))
        if about.st_ino != inode or about.st_dev != device:
            self._parents[parent] = os.open(parent, os.O_RDONLY), about.st_dev, about.st_ino
            if fd >= 0:
                os.close(fd)
        return self._parents[parent][0]


def _lock(kind: int, name: str) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, int.from_bytes(name.encode()) % _PRIME, 1, 0)


def make_parent(temporary: Path) -> None:
    """Make the directory, in case a cleaner has taken it. Other users' jobs must pass through."""
    temporary.mkdir(0o711, parents=True, exist_ok=True)


def remove_if_empty(directory: str) -> bool:
    """Remove an empty directory. Returns whether it is gone."""
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _remove(directory: str) -> None:
    """Remove even what the job made read-only. It is for a fork, and may take long."""
    with contextlib.suppress(OSError, LaunchError):
        # As its owner, who could otherwise steer root through links that are swapped meanwhile.
        become(os.lstat(directory).st_uid)
        if not stat.S_ISDIR(os.lstat(directory).st_mode):  # The job has put a link or a file there.
            os.unlink(directory)
            return
        below = (Path(parent, name) for parent, names, _ in os.walk(directory) for name in names)
        for inner in itertools.chain([Path(directory)], below):  # each before the walk enters it
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(directory, ignore_errors=True)


class Command(TypedDict):
    """A command that removes a part's containers. The journal has it for the next shepherd."""

    argv: list[str]
    environment: dict[str, str]
    user: NotRequired[int]


def command_in(plan: Plan) -> Command | None:
    if "cleanup" not in plan or not plan["tasks"]:
        return None
    first = plan["tasks"][0]
    environment = plan["environments"][first["environment"]] | first["variables"]
    command: Command = {"argv": plan["cleanup"], "environment": environment}
    return command | {"user": plan["user"]} if "user" in plan else command


class Cleanup:
    """One part's cleanup command and the removal of its directory, each in a fork."""

    def __init__(self) -> None:
        self.command: Command | None = None  # until it has succeeded
        self.failures = 0
        self.due = 0.0  # when it may be tried again
        self.pid = 0  # of the step that is under way
        self._overdue = False
        self._emptied = False

    def start_command(self, warn: Callable[[str], None]) -> bool:
        """Start the command if it is due. Returns whether a process was started."""
        if not self.command or self.pid or now() < self.due:
            return False
        try:
            self.pid, self._overdue = fork_command(self.command), False
        except OSError as error:
            self._postpone(f"did not run ({error.strerror})", warn)
        return bool(self.pid)

    def on_exit(self, status: int, warn: Callable[[str], None]) -> None:
        self.pid = 0
        if status and self.command:
            how = f"did not end within {COMMAND_SECONDS:g} s" if self._overdue else describe(status)
            self._postpone(how, warn)
        else:
            self.command = None

    def _postpone(self, how: str, warn: Callable[[str], None]) -> None:
        """Schedule a retry. Freed now, its cores would go to a job beside its containers."""
        self.due = now() + min(_FIRST_PAUSE * 2 ** min(self.failures, 8), _LONGEST_PAUSE)
        self.failures += 1
        if self.failures == 1:
            warn(
                f"the command that removes its containers {how}; it keeps its resources until "
                "that succeeds, or an admin gives up with `skerry undrain`"
            )

    def abandon(self, pid: int) -> None:
        if self.pid == pid:
            self._overdue = True
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def start_removal(self, directory: str, warn: Callable[[str], None]) -> bool:
        """Remove the directory if it is empty, or else fork. Returns whether it has forked."""
        if remove_if_empty(directory):
            return False
        if self._emptied:
            warn(f"{directory} could not be removed")
            return False
        self._emptied = True
        try:
            self.pid = fork(partial(_remove, directory))
        except OSError as error:
            warn(f"{directory} was not removed: {error.strerror}")
        return bool(self.pid)


def fork_command(command: Command) -> int:
    def run() -> None:
        os.setsid()
        os.dup2(1, 2)  # both to /dev/null
        for signum in IGNORED_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        with contextlib.suppress(OSError, LaunchError):
            become(command.get("user"))
            os.execvpe(command["argv"][0], command["argv"], command["environment"])
        os._exit(127)

    return fork(run)


def remove_all(directories: list[str]) -> None:
    """Remove the directories, which may take long. What fails is left to the next shepherd."""
    for _ in range(_SWEEP_TRIES):
        with contextlib.suppress(OSError):  # The node is short of processes or memory.
            for directory in directories:
                if not remove_if_empty(directory):
                    os.waitpid(fork(partial(_remove, directory)), 0)
                    remove_if_empty(directory)
            return
        time.sleep(1)
