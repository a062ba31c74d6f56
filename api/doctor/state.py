"""The state directory: who can use it, what it lies on, and what is in it."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from skerry.api.doctor import Finding, Status
from skerry.jobspec import size
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.node.shepherd.mounts import mount_table
from skerry.scheduler.store.database import SCHEMA_VERSION, format_of, lock_holder

_NO_ROOM, _LITTLE_ROOM = 16 << 20, 1 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = "nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "9p", "fuse", "panfs", "wekafs"
_PRIVATE_FILES = (state_dir.DATABASE, state_dir.TOKEN, state_dir.JOIN_TOKEN)
_ELSEWHERE = "choose another --state"


def check(state: Path) -> Iterator[Finding]:
    state = Path(os.path.realpath(state))
    nearest = next(path for path in (state, *state.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir():
        yield Finding("state", "problem", f"{nearest} is not a directory", _ELSEWHERE)
        return
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        advice = f"run as its owner, mend its mode or its mount, or {_ELSEWHERE}"
        yield Finding("state", "problem", f"this user cannot write to {nearest}", advice)
        return
    if nearest == state:
        yield from _permissions(state)
    else:
        yield Finding("state", "ok", f"{state} does not exist yet; the daemon can make it")
    yield _file_system(nearest)
    yield _room(nearest)
    if (database := state / state_dir.DATABASE).exists():
        yield _database(database)


def _permissions(state: Path) -> Iterator[Finding]:
    about, quoted = state.stat(), shlex.quote(str(state))
    will_start = state_dir.is_volume(state) or state_dir.is_own_and_empty(state)
    status: Status = "warning" if will_start else "problem"
    if about.st_uid not in (0, os.geteuid()):
        message = f"{state} belongs to uid {about.st_uid}, who could run commands as the daemon"
        yield Finding("state", status, message, f"run as that user, or: chown -R $USER {quoted}")
    elif state_dir.others_can_write(about):
        message = f"others can write to {state}, and so can run commands as the daemon's user"
        yield Finding("state", status, message, f"chmod 700 {quoted}")
    else:
        yield Finding("state", "ok", f"only its owner can write to {state}")
    is_open = about.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    for file in (state / name for name in _PRIVATE_FILES if is_open):
        if file.exists() and file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            message = f"others can open {file.name}, which holds secrets"
            yield Finding("state", "warning", message, f"chmod 600 {shlex.quote(str(file))}")


def _file_system(directory: Path, table: Path = Path("/proc/self/mountinfo")) -> Finding:
    kinds = {Path(mount.point): mount.type for mount in mount_table(table)}
    kind = next((kinds[path] for path in (directory, *directory.parents) if path in kinds), "")
    if kind in _IN_MEMORY:
        message = f"it is on {kind}, so a reboot loses every job"
        return Finding("state", "warning", message, f"{_ELSEWHERE}, on a disk")
    if kind.startswith(_REMOTE):
        message = f"it is on {kind}, where every submission waits for the server"
        return Finding("state", "note", message, "a local disk is faster")
    return Finding("state", "ok", f"it is on {kind or 'a local file system'}")


def _room(directory: Path) -> Finding:
    free, about = shutil.disk_usage(directory).free, os.statvfs(directory)
    advice = f"free some, bound the history with --keep-for or --keep-jobs, or {_ELSEWHERE}"
    if about.f_files and not about.f_favail:
        return Finding("state", "problem", "its file system has no inode left", advice)
    if free >= _LITTLE_ROOM:
        return Finding("state", "ok", f"{size.describe(free)} is free there")
    status: Status = "problem" if free < _NO_ROOM else "warning"
    message = f"only {size.describe(free)} is free there, and on a full disk no job starts"
    return Finding("state", status, message, advice)


def _database(file: Path) -> Finding:
    try:
        pid = lock_holder(file)
    except OSError as error:
        advice = f"mend its owner and mode, turn on its mount's file locks, or {_ELSEWHERE}"
        return Finding("state", "problem", f"cannot lock {file}: {error.strerror}", advice)
    if pid is not None:  # Its file may be half-way through a write, and is best left alone.
        who = f"process {pid}" if pid > 0 else "a process on another host or in a container"
        message = f"the database is locked by {who}; a second daemon is refused"
        return Finding("state", "ok", message)
    try:
        found = format_of(file)
    except StoreError as error:
        return Finding("state", "problem", str(error), f"put a backup there, or {_ELSEWHERE}")
    if found > SCHEMA_VERSION:
        message = f"the database has format {found}, and this Skerry reads up to {SCHEMA_VERSION}"
        return Finding("state", "problem", message, f"upgrade Skerry, or {_ELSEWHERE}")
    if file.with_name(f"{file.name}-wal").exists():
        return Finding("state", "ok", "the last daemon was cut off; the next replays its log")
    if found < SCHEMA_VERSION:
        message = f"the next daemon migrates the database from format {found} to {SCHEMA_VERSION}"
        return Finding("state", "note", message, "copy it first, if you may want to go back")
    return Finding(
        "state", "ok", f"the database has the current format, {found}, and is not in use"
    )
