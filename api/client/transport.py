"""One HTTP exchange with the daemon, over TCP, TLS or a Unix socket.

SkerryError
    UnreachableError        no daemon answered, or the connection broke
        NoConnectionError   nothing was sent
    RefusedError            the daemon answered with a problem document
"""

import http.client
import json
import os
import socket
import ssl
import struct
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from skerry.api.client.address import (
    LONGEST_SOCKET,
    RENEWAL_SECONDS,
    Address,
    AddressError,
    is_private,
    spare_socket,
)
from skerry.jobspec.errors import SkerryError

Json = dict[str, Any]

_CONNECT_TIMEOUT = 10.0
_CHUNK = 1 << 20
_PEER = struct.Struct("iII")  # pid, uid and gid


class UnreachableError(SkerryError):
    pass


class NoConnectionError(UnreachableError):
    pass


class RefusedError(SkerryError):
    def __init__(self, status: int, problem: Json) -> None:
        self.status = status
        self.problem = problem
        advice = "; pass it in SKERRY_TOKEN" if status == HTTPStatus.UNAUTHORIZED else ""
        super().__init__(f"{problem.get('detail') or problem['title']}{advice}")

    def __reduce__(self) -> tuple[type["RefusedError"], tuple[int, Json]]:
        return type(self), (self.status, self.problem)


class Request(NamedTuple):
    method: str
    path: str
    query: Mapping[str, object] = {}  # None leaves a name out, and a list repeats it
    body: Json | None = None
    headers: Mapping[str, str] = {}
    timeout: float | None = 120.0  # of silence; a large submission is answered once it is on disk


class Transport:
    """Each request has its own connection, so threads may share one of these."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.has_answered = False

    def call(self, request: Request) -> Json:
        reply = _json_object(b"".join(self.stream(request)))
        if reply is None:
            raise self._stranger("its reply is not JSON")
        return reply

    def stream(
        self, request: Request, on_connect: Callable[[socket.socket], None] | None = None
    ) -> Generator[bytes, None, None]:
        with closing(self._connect()) as connection:
            try:
                if on_connect:
                    on_connect(connection.sock)
                connection.sock.settimeout(request.timeout)
                self._send(connection, request)
                with connection.getresponse() as response:
                    self._check(response)
                    self.has_answered = True
                    while chunk := response.read1(_CHUNK):
                        yield chunk
                    if response.length:
                        raise http.client.IncompleteRead(b"", response.length)
            except (OSError, http.client.IncompleteRead) as error:
                is_unheard = self.address.scheme == "http" and not self.has_answered
                hint = "; should that be https://?" if is_unheard else ""
                raise UnreachableError(
                    f"lost the daemon at {self.address}: {error}{hint}"
                ) from error
            except http.client.HTTPException as error:
                raise self._stranger("its reply is not HTTP") from error

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        # SSL_CERT_FILE works too, but jobs would inherit it and then trust no public site.
        issuer = os.environ.get("SKERRY_CA_FILE") or None
        try:
            return ssl.create_default_context(cafile=issuer)
        except OSError as error:
            why = (
                "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise AddressError(f"cannot use SKERRY_CA_FILE, {issuer}: {why}") from None

    def _connect(self) -> http.client.HTTPConnection:
        where = self.address
        connection: http.client.HTTPConnection
        if where.scheme == "unix":
            connection = _UnixConnection(where.path, waits=self._is_own_instance())
        elif where.scheme == "http":
            connection = http.client.HTTPConnection(where.host, where.port, _CONNECT_TIMEOUT)
        else:
            connection = http.client.HTTPSConnection(
                where.host, where.port, timeout=_CONNECT_TIMEOUT, context=self._tls
            )
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise NoConnectionError(_why_no_connection(where, error)) from error
        # Followed output may be silent for days; only probes can tell that from a dead host.
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    def _is_own_instance(self) -> bool:
        """A job knows that its daemon was there. After a first answer, callers have patience."""
        is_given = os.environ.get("SKERRY_URL") == str(self.address) and self.address.token
        return bool(is_given) and not self.has_answered

    def _send(self, connection: http.client.HTTPConnection, request: Request) -> None:
        target = request.path if self.address.scheme == "unix" else self.address.path + request.path
        given = {name: value for name, value in request.query.items() if value is not None}
        if query := urlencode(given, doseq=True, errors="replace"):
            target += f"?{query}"
        headers, body = dict(request.headers), None
        if request.body is not None:
            headers["Content-Type"] = "application/json"
            body = json.dumps(request.body, separators=(",", ":"), default=_path_as_text).encode()
        if self.address.token:
            headers["Authorization"] = f"Bearer {self.address.token}"
        # The daemon refuses an oversized body without reading it all; its reply is still there.
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            connection.request(request.method, target, body, headers)

    def _check(self, response: http.client.HTTPResponse) -> None:
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return
        problem = _json_object(response.read(_CHUNK))
        if problem and "title" in problem:
            if response.status == HTTPStatus.SERVICE_UNAVAILABLE:  # busy, and worth another try
                self.has_answered = True
                raise UnreachableError(str(RefusedError(response.status, problem)))
            raise RefusedError(response.status, problem)
        answer = f"it answered {response.status} {response.reason}"
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # a proxy, or a stopping server
            raise UnreachableError(f"the daemon at {self.address} is not serving: {answer}")
        raise self._stranger(answer)

    def _stranger(self, evidence: str) -> AddressError:
        return AddressError(f"{self.address} is not a Skerry daemon: {evidence}")


class _UnixConnection(http.client.HTTPConnection):
    """With `waits`, a socket that is missing is given the time to be made again."""

    def __init__(self, path: str, *, waits: bool) -> None:
        super().__init__("localhost")
        self._path = Path(path)
        self._deadline = time.monotonic() + (RENEWAL_SECONDS if waits else 0)

    def connect(self) -> None:
        while True:
            try:
                self._connect_to(self._path)
                return
            except (FileNotFoundError, PermissionError):
                with suppress(OSError):
                    self._connect_to(spare_socket(self._path))
                    return
                if time.monotonic() >= self._deadline:
                    raise
            time.sleep(0.05)

    def _connect_to(self, path: Path) -> None:
        self.close()
        # With a timeout, connecting to a busy Unix socket fails at once instead of waiting.
        self.sock = socket.socket(socket.AF_UNIX)
        if len(os.fsencode(path)) <= LONGEST_SOCKET:
            self.sock.connect(str(path))
        else:  # a link to it, or a mount of it
            file = os.open(path, os.O_PATH)
            try:
                self.sock.connect(f"/proc/self/fd/{file}")
            finally:
                os.close(file)
        _, uid, _ = _PEER.unpack(
            self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        )
        # Once a cleaner has removed a directory from /tmp, anyone can take its name.
        if uid not in (0, os.geteuid()) and is_private(path):
            raise PermissionError(f"another user, uid {uid}, listens there")


def _why_no_connection(where: Address, error: OSError) -> str:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return (
            f"no daemon at {where}; start one with `skerry serve`, "
            "or name another with --url or SKERRY_URL"
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"cannot trust {where}: {error.verify_message}; "
            "set SKERRY_CA_FILE to the certificate of its issuer"
        )
    if isinstance(error, ssl.SSLError):
        return f"cannot speak TLS with {where} ({error.reason}); should that be http://?"
    return f"cannot reach {where}: {error.strerror or error}"


def _path_as_text(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise TypeError(f"expected text, a number, a path, a list or a dict, found {value!r}")
    return os.fsdecode(value)


def _json_object(data: bytes) -> Json | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
