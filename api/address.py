"""Where the daemon listens, and how a client finds it."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from skerry.jobspec.errors import SkerryError

DEFAULT_NAME = "skerry.sock"


class AddressError(SkerryError):
    pass


class Address(NamedTuple):
    scheme: Literal["http", "https", "unix"]
    path: str  # of the socket, or the prefix that a proxy puts before every route
    host: str = ""
    port: int = 0
    token: str | None = None

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix:{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"

    def __repr__(self) -> str:
        return f"<Address {self}>"  # without the token, which must stay out of logs


def runtime_path() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # After su or on a compute node, the variable often names a directory that is gone or closed.
    if Path(base).is_absolute() and os.access(base, os.W_OK | os.X_OK):
        return Path(base, "skerry")
    return Path(f"/tmp/skerry-{os.geteuid()}")


def runtime_dir() -> Path:
    """This user's private directory for sockets, made if it is missing."""
    directory = runtime_path()
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise AddressError(f"cannot make {directory}: {error.strerror}") from None
    # Whoever can put a socket here receives the environment of every job that we submit.
    if not _is_only_writable_by(os.geteuid(), directory):
        raise AddressError(
            f"{directory} cannot be trusted: it is a link, or another user owns it or can write "
            "to it; remove it, or set XDG_RUNTIME_DIR to a private directory"
        )
    return directory


def default_socket() -> Path:
    return runtime_dir() / DEFAULT_NAME


def shared_dir() -> Path:
    """Where daemons that run as root keep their sockets, for every user of the machine."""
    return Path(os.environ.get("SKERRY_SHARED_DIR") or "/run/skerry").absolute()


def is_roots_alone(directory: Path) -> bool:
    try:
        return _is_only_writable_by(0, directory)
    except OSError:
        return False


def may_have_local_daemon() -> bool:
    """If so, looking for it makes no directory."""
    return bool(_shared_socket()) or os.path.lexists(runtime_path())


def _local_socket() -> Path:
    """That of this user's own daemon if there is one, else that of the machine's."""
    if not (shared := _shared_socket()):
        return default_socket()
    with suppress(AddressError):
        if os.path.lexists(runtime_path()) and (own := default_socket()).exists():
            return own
    return shared


def _shared_socket() -> Path | None:
    shared = shared_dir() / DEFAULT_NAME
    # Root with a runtime directory that no login gave it has set a daemon apart on purpose.
    runtime = os.environ.get("XDG_RUNTIME_DIR") or "/run/user/0"
    is_set_apart = os.geteuid() == 0 and not runtime.startswith("/run/user/")
    is_there = not is_set_apart and is_roots_alone(shared.parent) and os.access(shared, os.F_OK)
    return shared if is_there else None


def resolve(url: str | None = None, token: str | None = None) -> Address:
    """The given URL and token, else SKERRY_URL and SKERRY_TOKEN, else the default socket."""
    url = (url or os.environ.get("SKERRY_URL", "")).strip()
    token = (token or os.environ.get("SKERRY_TOKEN", "")).strip() or None
    if token and not (token.isascii() and token.isprintable()):
        raise AddressError("SKERRY_TOKEN is not a token: it may hold only printable ASCII")
    if not url:
        return Address("unix", str(_local_socket()), token=token)
    try:
        return _parse(url)._replace(token=token)
    except ValueError:
        raise AddressError(
            f"{url!r} is not a daemon's address; write http://HOST:PORT, https://HOST:PORT "
            "or unix:PATH"
        ) from None


def _parse(url: str) -> Address:
    if url.startswith("unix:") and (path := url.removeprefix("unix:").removeprefix("//")):
        return Address("unix", path)
    parts = urlsplit(url)
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
    if not is_plain or parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(url)
    parts.hostname.encode("idna")  # refuses an empty or overlong label
    if parts.scheme == "https":
        return Address("https", parts.path.rstrip("/"), parts.hostname, parts.port or 443)
    return Address("http", parts.path.rstrip("/"), parts.hostname, parts.port or 80)


def _is_only_writable_by(uid: int, directory: Path) -> bool:
    status = directory.lstat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == uid and not others_can_write
