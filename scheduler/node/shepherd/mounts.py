"""The mount table: which paths are local, and how to append to a file on NFS."""

import contextlib
import fcntl
import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .linux import now, take_lock, write_all

_LOCAL = "ext2 ext3 ext4 xfs btrfs zfs bcachefs tmpfs ramfs devtmpfs overlay squashfs erofs"
_LOCAL_TYPES = frozenset(_LOCAL.split())
_FRESH_SECONDS = 2.0
_MAX_LINKS = 40  # the kernel's own limit
_LOCK_SECONDS = 30.0  # The holder may be frozen, or be the job's own program.
_LONGEST_PAUSE = 0.1
_MOUNTINFO = Path("/proc/self/mountinfo")
_ROW = re.compile(rb"^\S+ \S+ (\S+) (\S+) (\S+) .*? - (\S+) \S* (\S+)$", re.MULTILINE)


class Mount(NamedTuple):
    """One line of mountinfo."""

    device: str  # major:minor
    root: str  # the directory of its file system that is mounted
    point: str
    type: str
    options: str


def mount_table(file: Path = _MOUNTINFO) -> list[Mount]:
    return [Mount(*map(_unescape, row)) for row in _ROW.findall(file.read_bytes())]


class Mounts:
    """Tells whether a path can be touched without waiting on a server, and touches none."""

    def __init__(self, table: Path = _MOUNTINFO) -> None:
        self._table = table
        self._remote: set[str] = set()
        self._answers: dict[object, bool] = {}
        self._stale_at = 0.0

    def is_local(self, path: str) -> bool:
        if now() > self._stale_at:
            table = mount_table(self._table)
            self._remote = {mount.point for mount in table if mount.type not in _LOCAL_TYPES}
            self._answers = {}
            self._stale_at = now() + _FRESH_SECONDS
        if path not in self._answers:
            self._answers[path] = self._walk(path)
        return self._answers[path]

    def are_local(self, paths: tuple[str | None, ...], cwd: str) -> bool:
        """Return whether each path that is given is local. They may be relative to `cwd`."""
        if now() > self._stale_at or (answer := self._answers.get((paths, cwd))) is None:
            answer = all(self.is_local(os.path.join(cwd, path)) for path in paths if path)
            self._answers[paths, cwd] = answer
        return answer

    def _walk(self, path: str) -> bool:
        """Follow the path a name at a time, stopping short of any mount that is not local."""
        here, names, links = "", path.split("/")[::-1], 0
        while names and links < _MAX_LINKS:
            name = names.pop()
            if name == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                step = f"{here}/{name}"
                if step in self._remote:
                    return False
                try:
                    target = os.readlink(step)
                except OSError:
                    here = step
                else:
                    here = "" if target.startswith("/") else here
                    names += target.split("/")[::-1]
                    links += 1
        return not names


def _unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field)
    return os.fsdecode(field)


def is_on_nfs(fd: int) -> bool:
    device = os.fstat(fd).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        return any(one.device == number and one.type in ("nfs", "nfs4") for one in mount_table())
    return False


def append_locked(fd: int, data: bytes) -> bool:
    """Append to a file that other machines append to. Returns whether the lock could be had.

    An NFS client writes at the end that it last heard of, so two can overwrite each other. Taking a
    lock makes it ask again, and giving the lock back sends what it wrote.
    """
    is_locked, take = False, partial(fcntl.lockf, fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with contextlib.suppress(OSError):  # The server has no locks.
        is_locked = take_lock(take, _LOCK_SECONDS, _LONGEST_PAUSE)
    try:
        write_all(fd, data)
        if is_locked:
            os.fdatasync(fd)  # The unlock would do it too, but not tell of a failure.
    finally:
        if is_locked:
            fcntl.lockf(fd, fcntl.LOCK_UN)
    return is_locked
