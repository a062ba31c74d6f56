"""HTTP exchanges with the daemon, over TCP, TLS or a Unix socket, and retries while it is away."""

import http.client
import json
import math
import os
import select
import socket
import ssl
import struct
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast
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

_OnReply = Callable[[http.client.HTTPResponse], None]  # before its body is read
Reply = TypeVar("Reply")

RESTART_PATIENCE = 600.0  # long enough to upgrade the daemon
_SUBMIT_PATIENCE = 20.0  # long enough to restart it
_SLOWEST_RETRY = 1.0
_CONNECT_TIMEOUT = 10.0
_REUSE_SECONDS = 1.0  # far below any server's idle limit, so that none closes as a request leaves
_CHUNK = 1 << 20
_PEER = struct.Struct("iII")  # pid, uid and gid


class UnreachableError(SkerryError):
    """No daemon answered, or the connection broke."""


class NoConnectionError(UnreachableError):
    """No connection could be made, so nothing was sent."""


class RefusedError(SkerryError):
    """The daemon answered with an HTTP error `status`, and a `problem` document."""

    def __init__(self, status: int, problem: dict[str, Any]) -> None:
        self.status = status
        self.problem = problem
        advice = "; pass it in SKERRY_TOKEN" if status == HTTPStatus.UNAUTHORIZED else ""
        super().__init__(f"{problem.get('detail') or problem['title']}{advice}")

    def __reduce__(self) -> tuple[type["RefusedError"], tuple[int, dict[str, Any]]]:
        return type(self), (self.status, self.problem)


class Request(NamedTuple, Generic[Reply]):
    """One call of a route, whose reply has the type `Reply`."""

    method: str
    path: str
    query: Mapping[str, object] = {}  # None leaves a name out, and a list repeats it
    body: Mapping[str, object] | None = None
    headers: Mapping[str, str] = {}


class _Idle(NamedTuple):
    connection: http.client.HTTPConnection
    caller: tuple[int, int]  # pid and uid; a fork must not read its parent's replies
    since: float


class Transport:
    """Sends requests, and gives up on a reply after `timeout` seconds of silence.

    Threads may share one: a request has its connection to itself, and then leaves it to the next.
    """

    def __init__(
        self,
        address: Address,
        timeout: float,
        patience: float | None,
        on_outage: Callable[[str], None] | None,
    ) -> None:
        self.address = address
        self.has_answered = False
        self._timeout = timeout
        self._patience = RESTART_PATIENCE if patience is None else patience
        self._submit_patience = _SUBMIT_PATIENCE if patience is None else patience
        self._on_outage = on_outage
        self._outage = threading.Lock()
        self._idle: list[_Idle] = []
        weakref.finalize(self, _close_all, self._idle)

    def call(self, request: Request[Reply], deadline: float = math.inf) -> Reply:
        """Return the reply to a request that does no harm if it arrives twice."""
        return self.with_retries(lambda: self.call_once(request), deadline)

    def with_retries(
        self, attempt: Callable[[], Reply], deadline: float = math.inf, *, submits: bool = False
    ) -> Reply:
        """Return what `attempt` returns, trying again while the daemon is away.

        One that has never answered is not waited for, unless a submission may have reached it.
        """
        try:
            return attempt()
        except UnreachableError as error:
            first, lost = error, None if isinstance(error, NoConnectionError) else error
        if not self.has_answered and not (submits and lost):
            raise first
        patience = self._submit_patience if submits else self._patience
        deadline, pause = min(deadline, time.monotonic() + patience), 0.05
        with ExitStack() as reporting:
            # Of the threads that meet one outage, only the first reports it.
            if self._on_outage and self._outage.acquire(blocking=False):
                reporting.callback(self._outage.release)
                self._on_outage(f"{first}; trying again")
            while time.monotonic() < deadline:
                time.sleep(pause := min(1.5 * pause, _SLOWEST_RETRY))
                try:
                    return attempt()
                except UnreachableError as error:
                    lost = lost or (None if isinstance(error, NoConnectionError) else error)
        if submits and lost:
            raise UnreachableError(f"{lost}; the job may have been submitted") from first
        raise first

    def call_once(self, request: Request[Reply]) -> Reply:
        """Return the reply's JSON object, which is trusted to have the route's type."""
        reply = _json_object(self.read(request))
        if reply is None:
            raise self._not_a_daemon("its reply is not JSON")
        return cast(Reply, reply)

    def read(self, request: Request[Reply]) -> bytes:
        """Return the reply's whole body."""
        connection = self._reuse() or self._connect()
        try:
            body = b"".join(self._exchange(connection, request, self._timeout))
        except BaseException:
            connection.close()
            raise
        if connection.sock:  # or the server has said that it closes
            self._idle.append(_Idle(connection, (os.getpid(), os.geteuid()), time.monotonic()))
        return body

    def stream(
        self,
        request: Request[bytes],
        timeout: float | None = None,
        on_connect: Callable[[socket.socket], None] | None = None,
        on_reply: _OnReply | None = None,
    ) -> Generator[bytes, None, None]:
        """Yield the reply's body as it arrives, on a connection that nothing else will use."""
        with closing(self._connect()) as connection:
            if on_connect:
                on_connect(connection.sock)
            yield from self._exchange(connection, request, timeout, on_reply)

    def upgrade(self, request: Request[bytes], protocol: str) -> socket.socket:
        """Return a connection that has switched to the protocol, in which we speak first."""
        headers = {**request.headers, "Connection": "Upgrade", "Upgrade": protocol}
        with closing(self._connect()) as connection:
            for _ in self._exchange(
                connection, request._replace(headers=headers), _CONNECT_TIMEOUT
            ):
                raise self._not_a_daemon(f"it did not switch to {protocol}")
            upgraded: socket.socket = connection.sock
            connection.sock = None
            return upgraded

    def _exchange(
        self,
        connection: http.client.HTTPConnection,
        request: Request[Reply],
        timeout: float | None,
        on_reply: _OnReply | None = None,
    ) -> Iterator[bytes]:
        try:
            connection.sock.settimeout(timeout)
            self._send(connection, request)
            with connection.getresponse() as response:
                self._check(response)
                self.has_answered = True
                if on_reply:
                    on_reply(response)
                while chunk := response.read1(_CHUNK):
                    yield chunk
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
        except (OSError, http.client.IncompleteRead) as error:
            may_want_tls = self.address.scheme == "http" and not self.has_answered
            hint = "; should that be https://?" if may_want_tls else ""
            raise UnreachableError(f"lost the daemon at {self.address}: {error}{hint}") from error
        except http.client.HTTPException as error:
            raise self._not_a_daemon("its reply is not HTTP") from error

    def _reuse(self) -> http.client.HTTPConnection | None:
        """Take a connection that has just served this caller, and that the server has kept open."""
        with suppress(IndexError):
            while True:
                # The oldest first, or those of a past burst of threads would stay open for good.
                connection, caller, since = self._idle.pop(0)
                is_fresh = time.monotonic() - since < _REUSE_SECONDS
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                if is_fresh and caller == (os.getpid(), os.geteuid()) and not poll.poll(0):
                    return connection
                connection.close()
        return None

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
            connection = _UnixConnection(where.path, waits=self._expects_socket())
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

    def _expects_socket(self) -> bool:
        """Return whether this is a job's first call to its own daemon. Later calls are retried."""
        is_given = os.environ.get("SKERRY_URL") == str(self.address) and self.address.token
        return bool(is_given) and not self.has_answered

    def _send(self, connection: http.client.HTTPConnection, request: Request[Reply]) -> None:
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
            refusal = RefusedError(response.status, problem)
            if response.status == HTTPStatus.SERVICE_UNAVAILABLE:  # busy, and worth another try
                self.has_answered = True
                raise UnreachableError(str(refusal))
            raise refusal
        answer = f"it answered {response.status} {response.reason}"
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # a proxy, or a stopping server
            raise UnreachableError(f"the daemon at {self.address} is not serving: {answer}")
        raise self._not_a_daemon(answer)

    def _not_a_daemon(self, evidence: str) -> AddressError:
        return AddressError(f"{self.address} is not a Skerry daemon: {evidence}")


class _UnixConnection(http.client.HTTPConnection):
    """HTTP over a Unix socket. With `waits`, a missing one is given time to be made again."""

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


def _close_all(idle: list[_Idle]) -> None:
    for each in idle:
        each.connection.close()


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


def _json_object(data: bytes) -> Any:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
