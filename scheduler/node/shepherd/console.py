"""A *console*: a fork that holds the far ends of processes' streams, and serves channels to them.

It outlives any client, the daemon and an agent, and holds none of its job's resources. There is one
for a job's terminal or its stdin on a node, and one for each command and each forwarded connection.
The `switchboard` hands it its clients, and tells it when its processes have ended.
"""

import contextlib
import ctypes
import fcntl
import json
import math
import os
import select
import socket
import stat
import struct
import termios
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import channel
from .channel import (
    ABSENCE_SECONDS,
    CHUNK,
    CONFIRM_AFTER,
    STDIN,
    STDOUT,
    WINDOW,
    Data,
    Open,
    Window,
    framed,
)
from .linux import libc, now
from .protocol import Unknown
from .screen import Modes, without_queries

# For this long after a connection has broken, a job's terminal keeps all that its client lacks.
_RETURN_SECONDS = 120.0
_FIRST_CALL_SECONDS = 10.0  # However little patience a job has, its client needs time to come.
ABANDONED = 0  # All else that a console tells the shepherd is the number of a signal to send.
_SCREEN_BYTES = 256 << 10  # a terminal's window, and how much of it is shown to one who joins
_LARGEST_PACKET = 256 << 10
_PIPE_BYTES = 256 << 10
_USUAL_PIPE_BYTES = 64 << 10
_MOST_WRITERS = 1024
_TYPED_END = b"\x04\x04"  # The first only sends a line that has been begun.
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
_SIZE = struct.Struct("HH4x")


class Ends(NamedTuple):
    """The descriptors that a console serves."""

    inputs: Sequence[int]  # Each gets all that clients send.
    outputs: Mapping[int, int]  # their streams' numbers
    spool: int  # a file for the input that one of them has yet to take
    most_behind: int = 2 * WINDOW  # the bytes that it may hold
    is_typed: bool = False  # If so, the input simply ends when its client is gone.
    is_private: bool = False  # to one client, without which it is of no use


def resize(terminal: int, rows: int, columns: int) -> None:
    if rows and columns:  # else the client has no terminal
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, _SIZE.pack(rows, columns))


def _have_drawn_again(terminal: int) -> None:
    rows, columns = _SIZE.unpack(fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(_SIZE.size)))
    resize(terminal, rows, columns ^ 2)  # Only a change is signalled.
    resize(terminal, rows, columns)


def send_with(control: socket.socket, value: object, *fds: int) -> None:
    """Send a packet of JSON, and with it any descriptors."""
    socket.send_fds(control, [json.dumps(value).encode()], fds)


def receive_with(control: socket.socket) -> tuple[Any, int | None]:
    """Return a packet's value, and its descriptor if it has one. Raises EOFError at the end."""
    text, fds, _, _ = socket.recv_fds(control, _LARGEST_PACKET, 1)
    if not text:
        raise EOFError
    for fd in fds:
        os.set_inheritable(fd, False)
    return json.loads(text), fds[0] if fds else None


class Feed:
    """Gives the same input to several readers, each at its own pace.

    A pipe starts with room for one write, so that the kernel says when its reader has taken that.
    Until then a client consumes nothing, and so a job that never reads leaves a script its input.
    """

    def __init__(self, ends: Ends) -> None:
        self.size = self.read = 0  # in all, and by the fastest
        self.has_ended = False
        self._spool, self._most_behind = ends.spool, ends.most_behind
        self._freed = 0
        self._positions = dict.fromkeys(ends.inputs, 0)
        self._unread = {fd for fd in ends.inputs if stat.S_ISFIFO(os.fstat(fd).st_mode)}
        for fd in self._unread:
            _resize_pipe(fd, select.PIPE_BUF)

    @property
    def room(self) -> int:
        return min(self._positions.values(), default=self.size) + self._most_behind

    def hungry(self) -> Iterable[int]:
        """Yield the descriptors to `serve` once they can be written to."""
        for fd, position in self._positions.items():
            if position < self.size or self.has_ended or (position and fd in self._unread):
                yield fd

    def append(self, data: bytes) -> None:
        while data:
            written = os.pwrite(self._spool, data, self.size)
            self.size, data = self.size + written, data[written:]

    def serve(self, fd: int, events: int) -> None:
        position = self._positions[fd]
        if position and fd in self._unread and events & select.POLLOUT:
            self._unread.remove(fd)
            # Past a total, all of the user's new pipes would be tiny.
            _resize_pipe(fd, max(_PIPE_BYTES // len(self._positions), _USUAL_PIPE_BYTES))
        is_over = events & (select.POLLERR | select.POLLHUP)  # Its reader is gone.
        is_over = is_over or (self.has_ended and position == self.size)
        with contextlib.suppress(OSError):  # The next poll says what is wrong.
            data = os.pread(self._spool, min(self.size - position, _PIPE_BYTES), position)
            self._positions[fd] += os.write(fd, data)
        if fd not in self._unread:
            self.read = max(self.read, self._positions[fd])
        if is_over:
            self._close(fd)

    def free_spool(self) -> None:
        if (slowest := self.room - self._most_behind) - self._freed >= WINDOW:
            libc.fallocate(self._spool, _PUNCH_HOLE, *map(ctypes.c_int64, (0, slowest)))
            self._freed = slowest

    def _close(self, fd: int) -> None:
        del self._positions[fd]
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
                connection.shutdown(socket.SHUT_WR)
        elif not os.isatty(fd):  # Closing that would hang it up.
            os.close(fd)


def _resize_pipe(fd: int, size: int) -> None:
    with contextlib.suppress(OSError):  # The user has too many large ones.
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


class History:
    """The latest output: at least `window` bytes of it."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.start = self.end = 0
        self._pieces: deque[tuple[int, bytearray]] = deque()  # each with its stream
        self._modes = Modes()  # at the start

    def append(self, stream: int, data: bytes) -> None:
        pieces = self._pieces
        if pieces and pieces[-1][0] == stream and len(pieces[-1][1]) + len(data) <= CHUNK:
            pieces[-1][1].extend(data)
        else:
            pieces.append((stream, bytearray(data)))
        self.end += len(data)
        while self.end - self.start - len(pieces[0][1]) >= self.window:
            self.start += len(dropped := pieces.popleft()[1])
            if self.window == _SCREEN_BYTES:
                self._modes.follow(dropped)

    def since(self, offset: int) -> Iterable[Data]:
        found, at = deque[Data](), self.end
        for stream, piece in reversed(self._pieces):
            if at <= offset:
                break
            at -= len(piece)
            found.appendleft(Data(stream, max(at, offset), bytes(piece[max(offset - at, 0) :])))
        return found

    def recent_screen(self) -> Data:
        """Return all of a terminal's history, fit to be shown again. It ends where that does."""
        shown = b"".join(piece for _, piece in self._pieces)
        if self.start:  # It may begin amid a sequence or a character.
            shown = self._modes.entering() + shown[shown.find(b"\n", 0, 4096) + 1 :]
        shown = without_queries(shown)
        return Data(STDOUT, self.end - len(shown), shown)


class Client:
    """One connection of a channel."""

    def __init__(self, fd: int, opening: Open) -> None:
        self.fd, self.name = fd, opening.client
        self.sent = self.confirmed = -1 if opening.offset is None else opening.offset
        self.unread, self.unsent = bytearray(), bytearray()
        self.told: Window | None = None
        self.knows_end = False


class Console:
    """The fork's loop. After `patience` seconds with no client, it tells the shepherd so."""

    def __init__(self, control: socket.socket, ends: Ends, patience: float) -> None:
        for fd in (*ends.inputs, *ends.outputs):
            os.set_blocking(fd, False)
        self._control, self._ends, self._patience = control, ends, patience
        self._terminal = next(filter(os.isatty, ends.outputs), None)
        self._is_connection = self._terminal is None and set(ends.inputs) == set(ends.outputs)
        self._is_stdin = not ends.outputs
        self._feed, self._outputs = Feed(ends), dict(ends.outputs)
        self._history = History(WINDOW if self._terminal is None else _SCREEN_BYTES)
        self._clients: list[Client] = []
        self._received: dict[str, int] = {}  # of each client's input
        self._confirmed = 0  # of the output, by any client
        self._end: channel.End | None = None
        self._moment = now()  # of this turn
        self._return_by = self._moment + _RETURN_SECONDS
        self._abandoned_at = self._moment + max(patience, _FIRST_CALL_SECONDS * bool(ends.outputs))
        self._is_abandoned = self._has_told_shepherd = self._has_been_full = False

    def run(self) -> None:
        while True:
            self._moment = now()
            if self._end and self._may_read():
                for fd in list(self._outputs):
                    self._read_output(fd)
            if self._is_abandoned or (not self._clients and self._moment >= self._abandoned_at):
                self._abandon()
            if self._is_over():
                return
            self._feed.free_spool()
            for client in self._clients:
                self._send(client)
            self._wait()

    def _is_over(self) -> bool:
        is_awaited = self._moment < self._return_by and not (self._is_stdin or self._is_abandoned)
        has_no_processes = self._end or (self._is_connection and self._is_abandoned)
        return bool(has_no_processes) and not self._clients and not is_awaited

    def _may_read(self) -> bool:
        """Whether more output can be held. A terminal that nobody watches just scrolls."""
        if self._terminal is not None and not self._clients and self._moment >= self._return_by:
            self._confirmed = self._history.end
        return self._history.end - self._confirmed < self._history.window

    def _wait(self) -> None:
        readers: dict[int, Callable[[], object]] = {self._control.fileno(): self._hear_shepherd}
        writers = set(self._feed.hungry())
        readers |= {client.fd: partial(self._receive, client) for client in self._clients}
        if may_read := self._may_read():
            readers |= {fd: partial(self._read_output, fd) for fd in self._outputs}
        poller, backed_up = select.poll(), {one.fd for one in self._clients if one.unsent}
        for fd in readers.keys() | writers:
            is_written = fd in writers or fd in backed_up
            poller.register(fd, select.POLLIN * (fd in readers) | select.POLLOUT * is_written)
        due = (at for at in (self._return_by, self._abandoned_at) if at > self._moment)
        seconds = min(due, default=math.inf) - self._moment
        if self._end and self._outputs and may_read:
            seconds = 0
        # The shepherd's news come last, since a new client may take the number of an old one.
        ready = poller.poll(min(seconds, 3600) * 1000)
        for fd, events in sorted(ready, key=lambda one: one[0] == self._control.fileno()):
            if events & ~select.POLLIN and fd in writers:
                self._feed.serve(fd, events)
            if events & ~select.POLLOUT and fd in readers:
                readers[fd]()

    def _hear_shepherd(self) -> None:
        """Take a client, or a wait status. A shepherd that has died has lost its jobs."""
        try:
            news, fd = receive_with(self._control)
        except (EOFError, OSError):
            os._exit(0)
        if not isinstance(news, list):
            self._end = channel.End(news)
        elif fd is not None:
            self._admit(Client(fd, opening := Open(*news)), opening)

    def _admit(self, client: Client, opening: Open) -> None:
        os.set_blocking(client.fd, False)
        for earlier in [one for one in self._clients if one.name == client.name]:
            self._drop(earlier)
        self._clients.append(client)
        self._received[client.name] = self._received.pop(client.name, 0)
        if len(self._received) > _MOST_WRITERS:
            del self._received[next(iter(self._received))]
        self._confirm(client, client.confirmed)
        if self._terminal is not None and opening.size:
            resize(self._terminal, *opening.size)

    def _read_output(self, fd: int) -> None:
        room = self._history.window - (self._history.end - self._confirmed)
        if room <= 0:
            return
        try:
            data = os.read(fd, min(room, CHUNK))
        except BlockingIOError:
            if not self._end:  # Else it is held open by a process that has outlived the others.
                return
            data = b""
        except OSError:
            data = b""
        if data:
            self._history.append(self._outputs[fd], data)
        else:
            del self._outputs[fd]
            if self._is_connection:
                self._end = channel.End()

    def _receive(self, client: Client) -> None:
        try:
            chunk = os.read(client.fd, 2 * CHUNK)
        except OSError:
            chunk = b""
        client.unread += chunk
        for message in channel.unframe(client.unread):
            if client in self._clients:
                self._handle(client, message)
        if not chunk and client in self._clients:
            self._drop(client)

    def _handle(self, client: Client, message: channel.Message | Unknown) -> None:
        match message:
            case Data(stream, offset, data) if stream == STDIN:
                self._take_input(client, offset, data)
            case channel.Ack(offset):
                self._confirm(client, offset)
            case channel.Resize(rows, columns) if self._terminal is not None:
                resize(self._terminal, rows, columns)
            case channel.Signal(number):
                send_with(self._control, number)
            case channel.Detach():
                self._drop(client)
                self._return_by = 0
                if self._ends.is_private:
                    self._abandoned_at = 0

    def _confirm(self, client: Client, offset: int) -> None:
        client.confirmed = min(offset, client.sent)
        self._confirmed = max(self._confirmed, min(offset, self._history.end))

    def _take_input(self, client: Client, offset: int, data: bytes) -> None:
        feed, received = self._feed, self._received.get(client.name, 0)
        fresh = data[received - offset :]  # Another node may have lacked the rest.
        if offset > received or feed.size + len(fresh) > feed.room:
            self._refuse(client, "its input came out of turn")
        elif not data and self._terminal is None:
            feed.has_ended |= offset == received and not self._is_abandoned
        elif not (feed.has_ended or self._is_abandoned):
            self._received[client.name] = received + len(fresh)
            try:
                feed.append(fresh if data else _TYPED_END)
            except OSError as error:
                self._refuse(client, f"its node cannot hold its input: {error.strerror}")
                self._tell_shepherd()

    def _abandon(self) -> None:
        """Tell the shepherd. A job needs no client until it has read all its stdin, though."""
        feed = self._feed
        if not self._is_stdin or self._has_told_shepherd:
            self._tell_shepherd()
        elif self._ends.is_typed or feed.has_ended:
            feed.has_ended = True
        elif not feed.size:
            self._is_abandoned = True
            feed.append(b"\0")  # Only this shows a read. An end would pass for the real one.
        elif feed.read == feed.size:
            self._tell_shepherd()

    def _tell_shepherd(self) -> None:
        if not self._has_told_shepherd:
            self._has_told_shepherd = self._is_abandoned = True
            send_with(self._control, ABANDONED)

    def _send(self, client: Client) -> None:
        unsent = client.unsent
        # If it is gone, its last words are still there to be read.
        with contextlib.suppress(OSError):
            while True:
                unsent += b"" if unsent else b"".join(map(framed, self._news_for(client)))
                if not unsent:
                    return
                del unsent[: os.write(client.fd, unsent)]

    def _news_for(self, client: Client) -> Iterable[channel.Message]:
        feed, history, told = self._feed, self._history, client.told
        shift = self._received.get(client.name, 0) - feed.size
        window = Window(feed.size + shift, max(feed.read + shift, 0), feed.room + shift)
        if not told or bool(window.read) > bool(told.read) or _has_moved(told, window):
            yield window
            client.told = window
        if feed.size == feed.room and not self._has_been_full:
            self._has_been_full = True
            yield channel.Note("stdin waits for a task that is too far behind in reading it")
        if client.sent - client.confirmed >= history.window:
            return
        if client.sent < history.start:
            yield history.recent_screen()
            self._confirmed = client.sent = client.confirmed = history.end
            if self._terminal is not None and history.start:
                _have_drawn_again(self._terminal)
        yield from history.since(client.sent)
        client.sent = history.end
        is_over = (self._end or (self._is_stdin and feed.has_ended)) and not self._outputs
        if is_over and not client.knows_end:
            client.knows_end = True
            yield self._end or channel.End()

    def _refuse(self, client: Client, why: str) -> None:
        with contextlib.suppress(OSError):
            os.write(client.fd, client.unsent + framed(channel.Refused(why)))
        self._drop(client)

    def _drop(self, client: Client) -> None:
        self._clients.remove(client)
        os.close(client.fd)
        # Nothing else has a command's output and status.
        self._return_by = now() + (ABSENCE_SECONDS if self._ends.is_private else _RETURN_SECONDS)
        self._abandoned_at = now() + self._patience


def _has_moved(told: Window, window: Window) -> bool:
    return any(new - old >= CONFIRM_AFTER for old, new in zip(told, window, strict=True))
