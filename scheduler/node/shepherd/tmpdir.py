"""A part's private temporary directory, and the jobspec's files in it."""

import binascii
import contextlib
import errno
import fcntl
import os
import shutil
import stat
import struct
import zlib
from functools import cache
from pathlib import Path

from .failure import LaunchError, UnpackError
from .journal import is_at
from .mounts import Mounts
from .processes import boot_id

_SPARES = 64
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_PRIME = 2**61 - 1


def unpack(directory: str, files: list[tuple[str, int, str, int | None]]) -> None:
    try:
        # Links come last, so that no file is written through one.
        for name, mode, data, _ in sorted(files, key=lambda file: stat.S_ISLNK(file[1])):
            path = Path(directory, name)
            if not path.parent.resolve().is_relative_to(Path(directory).resolve()):
                raise LaunchError(f"the file {name!r} lies outside the job's temporary directory")
            _create(path, mode, binascii.a2b_base64(data))
        # Deepest first, since a directory's mode may shut us out of it.
        for name, mode, _, mtime in sorted(files, key=lambda file: file[0], reverse=True):
            if mtime is not None:
                os.utime(Path(directory, name), (mtime, mtime), follow_symlinks=False)
            if not stat.S_ISLNK(mode):
                Path(directory, name).chmod(mode & 0o777)
    except OSError as error:
        shutil.rmtree(directory, ignore_errors=True)  # Or the disk would seem to have been full.
        raise UnpackError(f"cannot unpack the file {name!r}: {error.strerror}") from error
    except RuntimeError as error:
        raise LaunchError(f"cannot unpack the file {name!r}: its links form a loop") from error


def _create(path: Path, mode: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(mode):
        path.mkdir(exist_ok=True)
    elif stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(data))
    else:
        path.write_bytes(data)


@cache
def mark(temporary: str, state: Path) -> str:
    """In the names of a node's directories. On a network, a lock holds for one mount only."""
    mount = "" if Mounts().is_local(temporary) else boot_id() + os.readlink("/proc/self/ns/mnt")  # noqa: PTH115
    return f"{zlib.crc32(bytes(state) + mount.encode()) >> 8:06x}"


def new_name(temporary: str, state: Path) -> str:
    return f"{temporary}/skerry-job-{mark(temporary, state)}-{os.urandom(6).hex()}"


class Directories:
    """Those of one shepherd.

    It *holds* each by a lock on a byte of the parent that follows from the name. So the kernel
    knows which have no living shepherd, whatever has become of the journal.

    Empty ones are renamed and used again: rmdir can wait milliseconds for the disk.
    """

    def __init__(self) -> None:
        self.mark = ""
        self._parents: dict[str, int] = {}
        self._spares: list[str] = []

    def make(self, directory: str) -> None:
        self.hold(directory)
        try:
            if not (self._spares and self._reuse(self._spares.pop(), directory)):
                os.mkdir(directory, 0o700)  # noqa: PTH102
        except OSError:
            self.let_go(directory)
            raise

    def take_back(self, directory: str) -> bool:
        """Returns whether the directory is gone, which it is unless something is in it."""
        spare = self._new_spare(directory.rpartition("/")[0])
        with contextlib.suppress(OSError):
            if len(self._spares) < _SPARES:
                with os.scandir(directory) as entries:
                    if next(entries, None):
                        return False
                self.hold(spare)
                os.rename(directory, spare)  # noqa: PTH104
                self._spares.append(spare)
                return True
        self.let_go(spare)
        return remove_if_empty(directory)

    def try_out(self, temporary: str) -> None:
        """Raises OSError if none can be made there. Its name is one that a sweep would find."""
        os.mkdir(trial := self._new_spare(temporary), 0o700)  # noqa: PTH102
        remove_if_empty(trial)

    def clear(self) -> None:
        while self._spares:
            remove_if_empty(self._spares.pop())

    def hold(self, directory: str) -> None:
        parent, _, name = directory.rpartition("/")
        try:
            fcntl.fcntl(self._open(parent), _F_OFD_SETLK, _lock(fcntl.F_RDLCK, name))
        except OSError as error:  # Where none can be held, none is taken for abandoned.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                raise

    def let_go(self, directory: str) -> None:
        parent, _, name = directory.rpartition("/")
        with contextlib.suppress(OSError, KeyError):
            fcntl.fcntl(self._parents[parent], _F_OFD_SETLK, _lock(fcntl.F_UNLCK, name))

    def abandoned(self, temporary: Path) -> list[str]:
        """This node's that no shepherd holds. Raises OSError."""
        ours = f"skerry-job-{self.mark}-", f"skerry-spare-{self.mark}-"
        fd = os.open(temporary, os.O_RDONLY)  # anew, or our own locks would not show
        try:
            names = [name for name in os.listdir(fd) if name.startswith(ours)]  # noqa: PTH208
            return [f"{temporary}/{name}" for name in names if not _is_held(fd, name)]
        finally:
            os.close(fd)

    def _new_spare(self, temporary: str) -> str:
        return f"{temporary}/skerry-spare-{self.mark}-{os.urandom(6).hex()}"

    def _reuse(self, spare: str, directory: str) -> bool:
        with contextlib.suppress(OSError):
            if _is_private(spare):
                os.rename(spare, directory)  # noqa: PTH104
                self.let_go(spare)
                return True
        remove_if_empty(spare)
        self.let_go(spare)
        return False

    def _open(self, parent: str) -> int:
        if not is_at(old := self._parents.get(parent, -1), path := Path(parent)):
            make_parent(path)
            self._parents[parent] = os.open(path, os.O_RDONLY)
            if old >= 0:
                os.close(old)
        return self._parents[parent]


def _lock(kind: int, name: str) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, int.from_bytes(os.fsencode(name)) % _PRIME, 1, 0)


def _is_held(parent: int, name: str) -> bool:
    found = fcntl.fcntl(parent, _F_OFD_GETLK, _lock(fcntl.F_WRLCK, name))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def make_parent(temporary: Path) -> None:
    """In case a cleaner has taken it. Other users' jobs must be able to pass through."""
    temporary.mkdir(0o711, parents=True, exist_ok=True)


def _is_private(directory: str) -> bool:
    about = os.lstat(directory)
    return about.st_mode == stat.S_IFDIR | 0o700 and about.st_uid == os.geteuid()


def remove_if_empty(directory: str) -> bool:
    try:
        os.rmdir(directory)  # noqa: PTH106
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def remove(directory: str) -> None:
    """Removes even what the job made read-only. This may take long."""
    if not stat.S_ISDIR(os.lstat(directory).st_mode):  # the job put a link or a file in its place
        Path(directory).unlink()
        return
    _open_up(Path(directory))
    for parent, children, _ in os.walk(directory):
        for child in children:
            _open_up(Path(parent, child))
    shutil.rmtree(directory, ignore_errors=True)


def _open_up(directory: Path) -> None:
    with contextlib.suppress(OSError):
        if not directory.is_symlink():
            directory.chmod(0o700)
