"""Where the daemon listens: one TCP port, with or without TLS, and the path of a Unix socket."""

import errno
import logging
import os
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from skerry.api.client import address
from skerry.api.server.browsers import is_loopback
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import state_dir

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
            advice = "perhaps by another daemon; choose another with --listen"
            raise SkerryError(f"{host}:{port} is in use, {advice}") from None
        raise SkerryError(f"cannot listen on {host}:{port}: {error}") from None


def socket_path(state: Path) -> Path:
    """Return the socket of every daemon on this state directory, so that jobs find the next."""
    directory = _prepare_shared_dir() if os.geteuid() == 0 else None
    return (directory or address.runtime_dir()) / f"{state_dir.short_name(state)}.sock"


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
