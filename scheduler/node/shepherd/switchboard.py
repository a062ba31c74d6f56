"""The shepherd's side of its consoles: making each, and leading calls to it."""

import contextlib
import os
import pwd
import signal
import socket
import tempfile
import termios
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from . import console, tcp
from .channel import (
    ABSENCE_SECONDS,
    DETACH_SECONDS,
    STDERR,
    STDOUT,
    WINDOW,
    Call,
    End,
    Open,
    Refused,
    framed,
)
from .console import ABANDONED, Console, Ends, receive_with, send_with
from .failure import LaunchError
from .forking import Forks, become, fork
from .limits import descriptor_budget, out_of_the_way, up_to_the_hard_limit
from .linux import Poller, checked, libc
from .output import Descriptors
from .protocol import Key, Plan

_MOST_OF_A_PART = 256
_SHARE_OF_DESCRIPTORS = 8  # The rest are for parts, which seldom take all that they may.
_CONNECT_SECONDS = 10.0
_IUTF8 = 0o40000
_USUAL_SIZE = 24, 80

Name = tuple[Key, str]  # the part, and the client unless it is the job's own console
OnNews = Callable[[int], None]  # gets a signal to send, or ABANDONED, also if the console dies


def answer(fd: int, reply: End | Refused) -> None:
    """Give a caller its only message."""
    with contextlib.suppress(OSError):
        os.write(fd, framed(reply))


def refuse(fd: int, why: str | Exception) -> None:
    answer(fd, Refused(getattr(why, "strerror", None) or str(why)))


class Switchboard:
    """All consoles of one shepherd. One may outlast its part, until its client has the rest."""

    def __init__(self, forks: Forks, poller: Poller) -> None:
        self.controls: dict[Name, socket.socket] = {}
        self._forks, self._poller = forks, poller
        self._listeners: dict[Name, OnNews] = {}  # until their processes have ended

    def open(
        self, name: Name, work: Callable[[socket.socket], None], keep: Iterable[int], news: OnNews
    ) -> None:
        """Fork a console, which keeps those descriptors. Raises OSError."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            pid = fork(partial(work, theirs), {theirs.fileno(), *keep})
            control = self.controls[name] = socket.socket(fileno=out_of_the_way(ours.detach()))
        control.setblocking(False)  # Its user can stop it.
        self._listeners[name], self._forks[pid] = news, partial(self._on_exit, name)
        self._poller.add(control.fileno(), partial(self._hear, name))

    def connect(self, call: Call, fd: int) -> bool:
        """Pass a caller's socket on, and return whether there is such a console."""
        if control := self.controls.get((call.key, "" if call.is_for_job else call.opening.client)):
            with contextlib.suppress(OSError):  # The caller tries again.
                send_with(control, call.opening._replace(command=()), fd)
        return bool(control)

    def end(self, name: Name, status: int | None = None) -> None:
        """Tell a console that its processes have ended."""
        if self._listeners.pop(name, None):
            try:
                send_with(self.controls[name], status)
            except OSError:
                self.controls[name].shutdown(socket.SHUT_RDWR)

    def _hear(self, name: Name) -> None:
        try:
            news, _ = receive_with(self.controls[name])
        except (EOFError, OSError):
            self._poller.remove(self.controls[name].fileno())
            news = ABANDONED
        if listener := self._listeners.get(name):
            listener(news)

    def _on_exit(self, name: Name) -> None:
        with self.controls.pop(name) as control:
            self._poller.remove(control.fileno())
        if listener := self._listeners.pop(name, None):
            listener(ABANDONED)


class PartConsoles:
    """One part's consoles. That of its stdin is forked only when somebody calls."""

    def __init__(self, switchboard: Switchboard, key: Key, plan: Plan, state: Path) -> None:
        self.guests: dict[int, Name] = {}  # the commands that clients run, by pid
        self.clients: set[str] = set()  # that have had a console, and never get another
        self._switchboard, self._key, self._plan, self._state = switchboard, key, plan, state
        self._stdins: list[int] = []  # the writing ends, until a console has them

    def open_terminal(self, on_abandoned: Callable[[], None]) -> int:
        """Make the job's terminal and its console, and return the task's end."""
        master, slave = self._new_terminal(self._plan["terminal"])
        try:
            ends = partial(_with_spool, [master], {master: STDOUT})
            # While it has the task's end too, a task that closes its own is not taken for ended.
            self._open("", ends, [master, slave], self.patience, _if_abandoned(on_abandoned))
        except OSError:
            os.close(slave)
            raise
        finally:
            os.close(master)
        return slave

    def new_stdin(self) -> int:
        """Make a pipe for a task's stdin, and return the task's end."""
        with up_to_the_hard_limit():
            reading, writing = self._new_pipe()
        self._stdins.append(out_of_the_way(writing))
        return reading

    def open_stdin(self, on_abandoned: Callable[[], None], *, is_late: bool = False) -> None:
        """Fork the console of the tasks' stdin, unless there is none or that has been done."""
        if not self._stdins:
            return
        stdin = self._plan["stdin"]
        is_typed, patience = stdin["is_typed"], 0 if is_late else stdin["patience"]
        most = max(self._plan["kept_limit"][0], 2 * WINDOW) if stdin["readers"] > 1 else None

        def ends() -> Ends:
            return _with_spool(self._stdins, {}, most, self._state)._replace(is_typed=is_typed)

        self._open("", ends, self._stdins, patience, _if_abandoned(on_abandoned))
        self._close_stdins()

    def open_command(self, opening: Open, start: Callable[[Descriptors], int]) -> None:
        """Have `start` fork a client's command with its streams, and return the pid."""
        with contextlib.ExitStack() as closing:

            def closed_later(pair: tuple[int, int]) -> tuple[int, int]:
                for fd in pair:
                    closing.callback(os.close, fd)
                return pair

            if opening.size:
                master, slave = closed_later(self._new_terminal(opening.size))
                inputs, outputs, theirs = [master], {master: STDOUT}, [slave] * 3
                keep = [master, slave]
            else:
                stdin, stdout, stderr = (closed_later(self._new_pipe()) for _ in range(3))
                inputs, outputs = [stdin[1]], {stdout[0]: STDOUT, stderr[0]: STDERR}
                theirs, keep = [stdin[0], stdout[1], stderr[1]], [*inputs, *outputs]

            def on_news(number: int) -> None:
                if pid in self.guests:
                    _signal_guest(pid, signal.SIGKILL if number == ABANDONED else number)

            pid, ends = 0, partial(_with_spool, inputs, outputs)
            self._open(opening.client, ends, keep, self.patience, on_news)
            try:
                pid = start(dict(enumerate(theirs)))
            except OSError:
                self._switchboard.end((self._key, opening.client), 126 << 8)
                raise
            self.guests[pid] = self._key, opening.client

    def open_port(self, opening: Open, port: int) -> None:
        def ends() -> Ends:
            become(self._plan.get("user"))
            fd = _connect(port)
            return _with_spool([fd], {fd: STDOUT})

        self._open(opening.client, ends, [], ABSENCE_SECONDS, lambda _: None)

    def on_guest_exit(self, pid: int, status: int) -> None:
        self._switchboard.end(self.guests.pop(pid), status)

    def end_own(self) -> None:
        """Note that the tasks which had the terminal or stdin have ended."""
        self._close_stdins()
        self._switchboard.end((self._key, ""))

    def hang_up(self) -> None:
        """Hang up on the commands, as the part has no more tasks. Shells ignore SIGTERM."""
        self.end_own()
        for pid in self.guests:
            _signal_guest(pid, signal.SIGHUP)

    @property
    def patience(self) -> float:
        return self._plan.get("detach_timeout", DETACH_SECONDS)

    def _open(
        self,
        client: str,
        make_ends: Callable[[], Ends],
        keep: Iterable[int],
        patience: float,
        on_news: OnNews,
    ) -> None:
        def work(control: socket.socket) -> None:
            os.setsid()
            try:
                ends = make_ends()._replace(is_private=bool(client))
                become(self._plan.get("user"))
            except (OSError, LaunchError) as error:
                control.settimeout(_CONNECT_SECONDS)
                with contextlib.suppress(EOFError, OSError):
                    if caller := receive_with(control)[1]:
                        refuse(caller, error)
                return
            with up_to_the_hard_limit():
                Console(control, ends, patience).run()

        if client:  # The job's own is among the descriptors that its part was given.
            self._check_room()
        self._switchboard.open((self._key, client), work, keep, on_news)
        self.clients.add(client)

    def _check_room(self) -> None:
        keys = [key for key, client in self._switchboard.controls if client]
        if len(keys) >= descriptor_budget() // _SHARE_OF_DESCRIPTORS:
            raise LaunchError("its node has too many channels for its limit on open files")
        if keys.count(self._key) >= _MOST_OF_A_PART:
            raise LaunchError(f"the job has {_MOST_OF_A_PART} channels there, which is the limit")

    def _new_pipe(self) -> tuple[int, int]:
        reading, writing = os.pipe()
        self._give_to_user(reading)
        return reading, writing

    def _new_terminal(self, size: tuple[int, int]) -> tuple[int, int]:
        master, slave = os.openpty()
        self._give_to_user(slave)
        modes = termios.tcgetattr(slave)
        termios.tcsetattr(slave, termios.TCSANOW, [modes[0] | _IUTF8, *modes[1:]])
        console.resize(master, *(size if all(size) else _USUAL_SIZE))
        return master, slave

    def _give_to_user(self, fd: int) -> None:
        """Only its owner can open it by name, as /dev/stdin."""
        if "user" in self._plan:
            os.fchown(fd, self._plan["user"], -1)

    def _close_stdins(self) -> None:
        while self._stdins:
            os.close(self._stdins.pop())


def _if_abandoned(action: Callable[[], None]) -> OnNews:
    return lambda news: action() if news == ABANDONED else None


def _signal_guest(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        try:
            os.killpg(pid, number)
        except ProcessLookupError:  # It has yet to make its group.
            os.kill(pid, number)


def _with_spool(
    inputs: list[int], outputs: dict[int, int], most: int | None = None, state: Path | None = None
) -> Ends:
    """Return ends whose input waits in memory, or on disk if a reader may fall `most` behind."""
    if most is not None:
        # A full disk must not fail a job that reads little or nothing.
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=state) as spool:
            os.posix_fallocate(spool.fileno(), 0, WINDOW)
            return Ends(inputs, outputs, os.dup(spool.fileno()), most)
    return Ends(inputs, outputs, checked(libc.memfd_create(b"input", 0)))


def _connect(port: int) -> int:
    """Return a connection to the server of that port, at whichever address it listens."""
    for address, uid in tcp.sockets(port):
        if uid not in (0, os.geteuid()):
            with contextlib.suppress(KeyError):  # The users of a container have no account.
                raise LaunchError(f"{pwd.getpwuid(uid).pw_name} has taken port {port} of its node")
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect((address, port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection.detach()
    raise LaunchError(f"nothing listens on port {port} of its node yet")
