"""The daemon's sockets: one TCP port, and a Unix socket that knows who is at the other end."""

import asyncio
import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skerry.api import address
from skerry.api.server.auth import is_loopback
from skerry.jobspec.errors import SkerryError
from skerry.scheduler import state_dir

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid


class PeerAwareProtocol(HttpToolsProtocol):
    """Puts a Unix peer's uid in each request's state, as `peer_uid`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = transport.get_extra_info("socket")
        if peer.family == socket.AF_UNIX:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.app_state = {"peer_uid": _CREDENTIALS.unpack(credentials)[1]}


def bind_tcp(host: str, port: int, *, allow_plain_http: bool) -> socket.socket:
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(options, key=lambda option: option[0] != socket.AF_INET)
        if not allow_plain_http and not is_loopback(str(where[0])):
            raise SkerryError(
                f"{host} is not a loopback address, so tokens would cross the network unencrypted; "
                "if a proxy or a private network protects them, pass --allow-plain-http"
            )
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SkerryError(
                f"{host}:{port} is in use, perhaps by another daemon; choose another with --listen"
            ) from None
        raise SkerryError(f"cannot listen on {host}:{port}: {error}") from None


def own_socket_path(state: Path) -> Path:
    """The same for every daemon on this state directory, so that running jobs find the next."""
    return address.runtime_dir() / f"{state_dir.short_name(state)}.sock"


@contextmanager
def bind_unix(path: Path) -> Iterator[socket.socket]:
    """Only the owner of the state directory may call this: it replaces what is at `path`."""
    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        try:
            listener.bind(str(path))
        except OSError as error:
            raise SkerryError(f"cannot listen on {path}: {error}; check XDG_RUNTIME_DIR") from None
        path.chmod(0o600)
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def become_default(path: Path) -> bool:
    """Point the default socket at ours, unless another of this user's daemons answers there."""
    default = address.default_socket()
    if default.resolve() == path.resolve():
        return True
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.settimeout(1)
        probe.connect(str(default))
        return False
    link = default.with_name(f"link-{os.getpid()}")
    link.unlink(missing_ok=True)
    link.symlink_to(path.name)
    link.replace(default)
    return True
