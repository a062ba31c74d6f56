"""The Unix socket of a daemon or an agent. It is made again when something cleans it away."""

import asyncio
import logging
import os
import select
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.api.client import address
from skerry.api.client.address import AddressError

log = logging.getLogger(__name__)

_CHECK_SECONDS = address.RENEWAL_SECONDS / 4
_BACKLOG = 2048


class _Directory:
    """A directory of ours, and the way to it, as they were at the start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._way = [(each, each.lstat()) for each in reversed((path, *path.parents))]

    def restore(self) -> None:
        """Make what is missing, from the top down, so that nothing is made inside a stranger's."""
        for directory, before in self._way:
            if before.st_uid == os.geteuid() and not os.path.lexists(directory):
                directory.mkdir(mode=0o700)
                if stat.S_ISDIR(before.st_mode):
                    directory.chmod(stat.S_IMODE(before.st_mode))
            if directory.lstat().st_uid not in (before.st_uid, os.geteuid(), 0):
                raise AddressError(f"{directory} now belongs to another user")
        if not address.is_only_writable_by(os.geteuid(), self.path):
            raise AddressError(f"{self.path} is now a link, or others can write to it")


class _Bound(NamedTuple):
    """A listener, and the file that it was bound to."""

    listener: socket.socket
    path: Path
    file: os.stat_result

    def is_there(self) -> bool:
        try:
            return os.path.samestat(self.path.lstat(), self.file)
        except OSError:
            return False


class UnixSocket(socket.socket):
    """A listener that also accepts for its successors, since a socket is bound only once.

    An event loop that waits for it is woken by any of them. If its own path cannot be had, as after
    a logout, the successor is at the spare path, where clients look next.
    """

    def __init__(self, path: Path, runtime: Path) -> None:
        super().__init__(socket.AF_UNIX)
        self._path = path
        self._home, self._runtime = _Directory(path.parent), _Directory(runtime)
        self._poller = select.epoll()
        self._bound: dict[int, _Bound] = {}  # by descriptor, oldest first
        self._is_default = self._is_everyones_default = False
        self._trouble = ""

    def fileno(self) -> int:
        return -1 if self._poller.closed else self._poller.fileno()

    def accept(self) -> tuple[socket.socket, Any]:
        for fd, _ in self._poller.poll(0, 1):
            return socket.socket.accept(self._bound[fd].listener)
        raise BlockingIOError

    def close(self) -> None:
        self._poller.close()
        while self._bound:
            _, bound = self._bound.popitem()
            with suppress(OSError):
                if bound.is_there():
                    bound.path.unlink()
            socket.socket.close(bound.listener)
        super().close()

    def become_default(self) -> bool:
        """Take the default socket's name, and return whether this user's commands now find it."""
        if address.is_shared(self._path):
            self._is_everyones_default = _vacate_default(self._home.path, self._path)
        self._is_default = _vacate_default(self._runtime.path, self._path)
        self._try_to_mend()  # It makes the links, and whatever has been cleaned away meanwhile.
        return self._is_default

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._poller.closed:
                return
            self._try_to_mend()

    def listen_at(self, path: Path, listener: socket.socket) -> None:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o666 if address.is_shared(path) else 0o600)
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        fd = socket.socket.fileno(listener)
        self._poller.register(fd, select.EPOLLIN)
        self._bound[fd] = _Bound(listener, path, path.lstat())

    def _try_to_mend(self) -> None:
        try:
            self._mend()
        except (OSError, AddressError) as error:
            if str(error) != self._trouble:
                log.error("cannot keep the socket %s in place: %s", self._path, error)
            self._trouble = str(error)
        else:
            self._trouble = ""

    def _mend(self) -> None:
        place = self._path
        try:
            self._renew(place, self._home)
        except (OSError, AddressError) as error:
            place = address.spare_socket(self._path)
            if not self._has(place):
                self._renew(place, _Directory(address.make_private(place.parent)))
                log.warning("cannot make %s again (%s); %s stands in", self._path, error, place)
        if self._is_everyones_default and place == self._path:
            _link_default(self._home.path, place)
        try:
            self._runtime.restore()
            is_restored = True
        except (OSError, AddressError):
            is_restored = False
        if self._is_default:
            _link_default(self._runtime.path if is_restored else address.runtime_dir(), place)

    def _renew(self, path: Path, directory: _Directory) -> None:
        if self._has(path):
            return
        directory.restore()
        if _answers(path):  # If the state directory was deleted, another may have taken the name.
            return
        # The first is this object, and callers may still wait in the backlog of the last.
        unnamed = [fd for fd, each in self._bound.items() if not each.is_there()]
        for fd in unnamed[1:-1]:
            self._poller.unregister(fd)
            self._bound.pop(fd).listener.close()
        successor = socket.socket(socket.AF_UNIX)
        try:
            self.listen_at(path, successor)
        except OSError:
            successor.close()
            raise
        if path == self._path:
            log.warning("the socket %s had been removed, and was made again", path)

    def _has(self, path: Path) -> bool:
        return any(each.path == path and each.is_there() for each in self._bound.values())


@contextmanager
def kept_socket(path: Path, runtime: Path) -> Iterator[UnixSocket]:
    """Yield a listener at `path`, and keep it and the private directory `runtime` in place.

    It replaces what is at `path`, so only the owner of the state directory may call this.
    """
    with UnixSocket(path, runtime) as listener:
        try:
            listener.listen_at(path, listener)
        except OSError as error:
            raise AddressError(f"cannot listen on {path}: {error}; check XDG_RUNTIME_DIR") from None
        keeping = asyncio.create_task(listener.keep())
        try:
            yield listener
        finally:
            keeping.cancel()


def _vacate_default(directory: Path, path: Path) -> bool:
    """Leave the directory's default socket to `path`, unless another daemon answers there."""
    default = directory / address.DEFAULT_NAME
    if default.resolve() == path.resolve():
        return True
    if _answers(default):
        return False
    default.unlink(missing_ok=True)
    return True


def _link_default(directory: Path, path: Path) -> None:
    default = directory / address.DEFAULT_NAME
    if default.exists():
        return
    link = default.with_name(f"link-{os.getpid()}")
    link.unlink(missing_ok=True)
    link.symlink_to(path)
    link.replace(default)


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.setblocking(False)
        with suppress(BlockingIOError):  # It is busy.
            probe.connect(str(path))
        return True
    return False
