"""Where the daemon listens, and how a client finds it."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from skerry.jobspec.errors import SkerryError

DEFAULT_NAME = "skerry.sock"
RENEWAL_SECONDS = 2.0  # within which a socket that was removed is there again
LONGEST_SOCKET = 107  # bytes of its path

_LONGEST_DIRECTORY = LONGEST_SOCKET - len("/0123456789ab.sock")


class AddressError(SkerryError):
    """An address is malformed, cannot be trusted, or is not a daemon's."""


class Address(NamedTuple):
    """A daemon's URL, and the token to send it."""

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


def runtime_path(room: int = 0) -> Path:
    """Return this user's socket directory, leaving `room` bytes for a subdirectory."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # After su or on a compute node, the variable often names a directory that is gone or closed.
    if Path(base).is_absolute() and os.access(base, os.W_OK | os.X_OK):
        return _shortened(Path(base, "skerry"), _tmp_dir(), room)
    return _tmp_dir()


def runtime_dir(room: int = 0) -> Path:
    """Return this user's socket directory, which is made if it is missing."""
    return make_private(runtime_path(room))


def make_private(directory: Path) -> Path:
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise AddressError(f"cannot make {directory}: {error.strerror}") from None
    # Whoever can put a socket here receives the environment of every job that we submit.
    if not is_only_writable_by(os.geteuid(), directory):
        raise AddressError(
            f"{directory} cannot be trusted: it is a link, or another user owns it or can write "
            "to it; remove it, or set XDG_RUNTIME_DIR to a private directory"
        )
    return directory


def default_socket() -> Path:
    return runtime_dir() / DEFAULT_NAME


def shared_dir() -> Path:
    """Return the directory in which a root daemon listens for every user of the machine."""
    usual = Path("/run/skerry")
    return _shortened(Path(os.environ.get("SKERRY_SHARED_DIR") or usual).absolute(), usual)


def is_shared(socket: Path) -> bool:
    return os.geteuid() == 0 and socket.parent == shared_dir()


def spare_socket(socket: Path) -> Path:
    """Return where this user's daemon listens while it cannot have the path `socket`."""
    return _tmp_dir() / f"spare-{_digest(socket)}.sock"


def is_private(socket: Path) -> bool:
    """Return whether the socket lies where only this user's own daemons should listen."""
    in_tmp = str(socket).startswith((f"{_tmp_dir()}/", f"{_tmp_dir()}-"))
    return in_tmp or socket.is_relative_to(Path(os.environ.get("XDG_RUNTIME_DIR", ""), "skerry"))


def _tmp_dir() -> Path:
    return Path(f"/tmp/skerry-{os.geteuid()}")


def _shortened(directory: Path, beside: Path, room: int = 0) -> Path:
    """Return the directory or, if its path is too long for sockets, a substitute.

    A name that only Skerry's own client could connect to would leave out a job's `curl`.
    """
    if len(os.fsencode(directory)) + room <= _LONGEST_DIRECTORY:
        return directory
    return Path(f"{beside}-{_digest(directory)}")


def _digest(path: Path) -> str:
    import hashlib  # Most commands never need it.

    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def is_roots_alone(directory: Path) -> bool:
    try:
        return is_only_writable_by(0, directory)
    except OSError:
        return False


def may_have_local_daemon() -> bool:
    """Return whether a socket directory exists, so that looking for a daemon makes none."""
    return bool(_shared_socket()) or os.path.lexists(runtime_path())


def _local_socket() -> Path:
    """Return the socket of this user's own daemon if there is one, else the machine's."""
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
    """Return the given URL and token, else SKERRY_URL and SKERRY_TOKEN, else the local socket."""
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
    split = urlsplit(url)
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
    if not is_plain or split.scheme not in ("http", "https") or not split.hostname:
        raise ValueError(url)
    split.hostname.encode("idna")  # refuses an empty or overlong label
    if split.scheme == "https":
        return Address("https", split.path.rstrip("/"), split.hostname, split.port or 443)
    return Address("http", split.path.rstrip("/"), split.hostname, split.port or 80)


def is_only_writable_by(uid: int, directory: Path) -> bool:
    status = directory.lstat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == uid and not others_can_write
