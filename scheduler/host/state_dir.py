"""The state directory: the database, job output, and the owner's token."""

import grp
import hashlib
import logging
import os
import pwd
import secrets
import stat
from pathlib import Path

from skerry.jobspec.errors import SkerryError

log = logging.getLogger(__name__)

DATABASE = "skerry.db"
TOKEN = "token"
JOIN_TOKEN = "join-token"

_secrets_read: dict[Path, str] = {}


def default_path() -> Path:
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".local" / "state") / "skerry"


def prepare(path: Path) -> Path:
    """Make the directory, check that it is private, and return its real path."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A directory that holds other things keeps its mode; our own files are private anyway.
        if is_own_and_empty(path):
            path.chmod(0o700)
        about = path.stat()
    except OSError as error:
        raise SkerryError(f"cannot keep state in {path}: {error.strerror}") from None
    real = path.resolve()
    if others_can_write(about):
        danger = (
            f"others can write to {path}, and so could run commands as the daemon's user; make it "
            "that user's alone with chown and chmod 700, or choose another with --state"
        )
        if not is_volume(real):
            raise SkerryError(danger)
        log.warning("%s", danger)
    return real


def is_own_and_empty(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid() and not any(path.iterdir())


def others_can_write(about: os.stat_result) -> bool:
    if about.st_uid not in (0, os.geteuid()) or about.st_mode & stat.S_IWOTH:
        return True
    return bool(about.st_mode & stat.S_IWGRP) and not _is_own_group(about.st_gid)


def is_volume(path: Path) -> bool:
    """Return whether the directory is a container's volume: often open to all, with no other users.

    /tmp and its kin may be mounts too, but are sticky.
    """
    return path.is_mount() and not path.stat().st_mode & stat.S_ISVTX


def _is_own_group(gid: int) -> bool:
    # Where each user has a group, the usual umask lets that group write.
    try:
        group = grp.getgrgid(gid)
    except KeyError:  # Kubernetes opens all of a volume to a pod's fsGroup, at every start.
        return gid in (os.getegid(), *os.getgroups())
    try:
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def kept_secret(file: Path) -> str:
    """Return the secret in the file, which is made if need be. Only the daemon may call this."""
    if not file.exists():
        file.touch(mode=0o600)
    token = file.read_text("utf-8-sig", "surrogateescape").strip()
    if not token:
        token = secrets.token_urlsafe(32)
        file.write_text(f"{token}\n", "utf-8")
    _secrets_read[file] = token
    return token


def write_secrets_again(state: Path) -> None:
    """Put the secrets back into a directory that was deleted, so that they outlast a restart."""
    for file, secret in _secrets_read.items():
        if file.parent == state and not file.exists():
            file.touch(mode=0o600)
            file.write_text(f"{secret}\n", "utf-8")


def short_name(path: Path) -> str:
    """Return a name for the directory where its path would be too long, as in a socket's."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
