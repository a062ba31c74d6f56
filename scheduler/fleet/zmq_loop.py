"""A ZeroMQ socket on the event loop, without a future for each message."""

import asyncio
import struct
import time
from collections.abc import Callable

import zmq

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

_TURN_SECONDS = 0.005  # then others get theirs, however much is waiting
_POLLIN = int(zmq.POLLIN)
_EVENT = struct.Struct("=HI")


class Receiver:
    """Calls `receive` with the frames of each message."""

    def __init__(self, socket: Socket, receive: Callable[[list[zmq.Frame]], None]) -> None:
        self.socket = socket
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._fd = socket.fileno()
        self._is_due = False
        self._loop.add_reader(self._fd, self._drain)
        self.look_soon()

    def look_soon(self) -> None:
        """After each send, which may swallow the signal that a message has come."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._drain)

    def close(self, linger: int = 0) -> None:
        """`linger` is how many milliseconds unsent messages may take."""
        self._loop.remove_reader(self._fd)
        self.socket.close(linger)

    def _drain(self) -> None:
        self._is_due = False
        socket, deadline = self.socket, time.monotonic() + _TURN_SECONDS
        is_empty = False
        try:
            while not (is_empty := socket.closed or not int(socket.get(zmq.EVENTS)) & _POLLIN):
                self._receive(socket.recv_multipart(zmq.DONTWAIT, copy=False))
                if time.monotonic() > deadline:
                    break
        finally:
            if not is_empty:
                self.look_soon()


def monitor(socket: Socket, events: int, hear: Callable[[int, int], None]) -> Receiver:
    """Calls `hear` with each of those events of the socket's connections, and its value."""
    address = f"inproc://monitor-{id(socket)}-{time.monotonic_ns()}"
    socket.monitor(address, events)
    listener = socket.context.socket(zmq.PAIR)
    listener.rcvhwm = 0  # ZeroMQ's one thread would wait for room, and all traffic with it
    listener.connect(address)
    return Receiver(listener, lambda frames: hear(*_EVENT.unpack(frames[0].bytes)))


def endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
