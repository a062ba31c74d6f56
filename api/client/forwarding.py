"""Carries a port of a job to this machine's loopback, with a channel for each connection."""

import os
import socket
import socketserver
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from skerry.api.client.channel import Channel, ChannelError, running_attempt
from skerry.api.client.input import Input
from skerry.api.client.rest import RestClient
from skerry.api.submit.submitter import system_of
from skerry.jobspec.errors import SkerryError, quote, suggestion
from skerry.scheduler.node.shepherd import tcp

_LOOPBACK = "127.0.0.1"
_LOOK_SECONDS = 0.25
_PARTING_SECONDS = 1.0


class Forwarding:
    """A context manager. While it is entered, `port` on 127.0.0.1 leads to the job's port.

    That is `local`, or any. On the job's own node, the job's number would keep its server out.
    """

    def __init__(
        self,
        client: RestClient,
        job: str,
        name: str | None,
        local: int,
        on_error: Callable[[str], None],
    ) -> None:
        ports = _await_ports(client, job)
        if name is None and len(ports) == 1:
            [name] = ports
        if name not in ports:
            problem = "name a port" if name is None else f"it has no port {quote(name)}"
            raise ChannelError(f"{problem}; {suggestion(name or '', ports)}")
        self.name, self._client, self._job, self._on_error = name, client, job, on_error
        self._channels: set[Channel] = set()
        try:
            self._server = _Server(local, self._carry)
        except (OSError, OverflowError) as error:
            raise ChannelError(f"cannot listen on port {local}: {error}") from None
        self.port: int = self._server.server_address[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        for channel in list(self._channels):
            channel.close()
        self._server.server_close()
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._channels and time.monotonic() < deadline:  # or the node would await each
            time.sleep(0.01)

    def _carry(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            _check_owner(connection)
            attempt = running_attempt(self._client, self._job)
            self._channels.add(channel := Channel(self._client, self._job, attempt, port=self.name))
            try:
                with suppress(ConnectionError):
                    channel.carry(Input(connection.fileno()), lambda _, it: connection.sendall(it))
            finally:
                self._channels.remove(channel)
        except SkerryError as error:
            self._on_error(str(error))
            # It is reset, since a tidy end would pass a part of a reply off as the whole.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()


def _await_ports(client: RestClient, job: str) -> list[str]:
    """Return the names of the job's ports, once its node has picked them."""
    if not system_of(client.jobspec(job)).get("ports"):
        raise ChannelError(f"job {job} has no port; submit it with --port NAME")
    seen = client.job(job)
    while not seen["ports"] and seen["state"] != "INACTIVE":
        seen = client.job(job, wait=_LOOK_SECONDS)
    running_attempt(client, job)
    return list(seen["ports"])


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, carry: Callable[[socket.socket], None]) -> None:
        super().__init__((_LOOPBACK, port), socketserver.BaseRequestHandler)
        self._carry = carry

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket), "a TCP server got a datagram"
        self._carry(request)


def _check_owner(connection: socket.socket) -> None:
    """Raise ChannelError unless the caller is this user or root. Only Linux tells."""
    if sys.platform != "linux":
        return
    with suppress(OSError):  # It has been reset, and so has nothing more to say.
        theirs, ours = connection.getpeername()[1], connection.getsockname()[1]
        uids = {each.uid for each in tcp.sockets(theirs, ours)}
        if uids and uids <= {0, os.geteuid()}:
            return
    raise ChannelError("refused a connection that is not from this user")
