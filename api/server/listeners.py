"""The daemon's sockets: one TCP port, with or without TLS, and a Unix socket."""

import errno
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skerry.api import address
from skerry.api.server.browsers import is_loopback
from skerry.jobspec.errors import SkerryError
from skerry.scheduler import state_dir

log = logging.getLogger(__name__)


def load_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise SkerryError("--tls-key needs --tls-cert")
        return None

    def refuse_to_ask() -> bytes:
        raise SkerryError(f"the key in {key or certificate} has a passphrase; store it without")

    for file in certificate, key or certificate:
        file.open("rb").close()  # OpenSSL would not say which it cannot read
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise SkerryError(f"{key or certificate} is not the key of {certificate}") from None
        raise SkerryError(
            f"expected a PEM certificate in {certificate}, and its PEM key in "
            f"{key or 'the same file or in --tls-key'}"
        ) from None
    return context


def bind_tcp(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(options, key=lambda option: option[0] != socket.AF_INET)
        if not beyond_loopback and not is_loopback(str(where[0])):
            raise SkerryError(
                f"{host} is not a loopback address, so tokens would cross the network unencrypted; "
                "pass --tls-cert and --tls-key or, if a proxy or a private network protects them, "
                "--allow-plain-http"
            )
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SkerryError(
                f"{host}:{port} is in use, perhaps by another daemon; choose another with --listen"
            ) from None
        raise SkerryError(f"cannot listen on {host}:{port}: {error}") from None


def socket_path(state: Path) -> Path:
    """The same for every daemon on this state directory, so that running jobs find the next."""
    directory = _prepare_shared_dir() if os.geteuid() == 0 else None
    return (directory or address.runtime_dir()) / f"{state_dir.short_name(state)}.sock"


def is_shared(path: Path) -> bool:
    return os.geteuid() == 0 and path.parent == address.shared_dir()


def _prepare_shared_dir() -> Path | None:
    directory = address.shared_dir()
    with suppress(OSError):  # It exists, or /run is read-only or not ours, as in some containers.
        directory.mkdir()
        directory.chmod(0o755)
    if address.is_roots_alone(directory) and os.access(directory, os.W_OK):
        return directory
    log.warning(
        "other users and their jobs get no socket, since %s cannot be made or is not root's "
        "alone; mend that, or set SKERRY_SHARED_DIR",
        directory,
    )
    return None


@contextmanager
def bind_unix(path: Path) -> Iterator[socket.socket]:
    """Only the owner of the state directory may call this: it replaces what is at `path`."""
    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        try:
            listener.bind(str(path))
        except OSError as error:
            raise SkerryError(f"cannot listen on {path}: {error}; check XDG_RUNTIME_DIR") from None
        path.chmod(0o666 if is_shared(path) else 0o600)
        listener.listen()
        ours = path.stat()
        try:
            yield listener
        finally:
            # If the state directory was deleted, another daemon may have taken the name.
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), ours):
                    path.unlink()


def become_default(path: Path) -> bool:
    """Whether this user's commands will find our socket without being told."""
    if is_shared(path):
        _link(path.with_name(address.DEFAULT_NAME), path)
    return _link(address.default_socket(), path)


def _link(default: Path, path: Path) -> bool:
    """Point a default socket at ours, unless another daemon answers there."""
    if default.resolve() == path.resolve():
        return True
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.settimeout(1)
        probe.connect(str(default))
        return False
    link = default.with_name(f"link-{os.getpid()}")
    link.unlink(missing_ok=True)
    link.symlink_to(path)
    link.replace(default)
    return True
