"""Forks of the shepherd: how they report to it, and how they become a job's user."""

import gc
import grp
import os
import pwd
import signal
import stat
import traceback
from collections.abc import Callable, Iterable
from typing import Generic

from .failure import LaunchError
from .limits import most_files, out_of_the_way
from .linux import affinity, checked, libc, set_name
from .protocol import Codec, Message, Unknown

_MFD_CLOEXEC = 1
_NO_GROUP = 65534  # for a uid that has no account

Forks = dict[int, Callable[[], None]]  # those of no part: what to do at each one's exit, by pid


class Mailbox(Generic[Message]):
    """Messages from forks. It is a file in memory, so it never fills up."""

    def __init__(self, codec: Codec[Message]) -> None:
        self.fd = out_of_the_way(checked(libc.memfd_create(b"events", _MFD_CLOEXEC)))
        # A starter opens its job's files, which could name this one as /dev/fd/N.
        os.fchmod(self.fd, 0)
        self._codec = codec
        self._offset, self._unread = 0, bytearray()

    def post(self, message: Message) -> None:
        os.write(self.fd, self._codec.encode([message]))

    def collect(self) -> list[Message | Unknown]:
        text = os.pread(self.fd, os.fstat(self.fd).st_size, self._offset)
        self._offset += len(text)
        return self._codec.decode(text, self._unread)

    def close(self) -> None:
        os.close(self.fd)


def is_mailbox(fd: int) -> bool:
    """Return whether a file is a mailbox. Its mode does not keep root out."""
    about = os.fstat(fd)
    return about.st_mode == stat.S_IFREG and not about.st_nlink


def fork(work: Callable[[], None], keep: Iterable[int] = ()) -> int:
    """Run `work` in a child that holds no descriptor but the standard ones and `keep`."""
    affinity.restore()
    pid = os.fork()
    if pid:
        return pid
    try:
        set_name("skerry-helper")  # Or it would pass for the shepherd, alive or dead.
        gc.disable()  # a collected socket would close a number that has been used again
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        low = 3
        for fd in sorted(keep):
            os.closerange(low, fd)
            low = fd + 1
        os.closerange(low, most_files())
        work()
    except BaseException:
        try:
            traceback.print_exc()
        finally:  # On a full disk that fails, and the child must not go on as a shepherd.
            os._exit(1)
    os._exit(0)


def _group_id(name: str, uid: int | None) -> int | None:
    """Return the group's id, if the user's job may have that group as its own."""
    try:
        gid = grp.getgrnam(name).gr_gid
        if os.geteuid():
            return gid if gid == os.getegid() else None
        account = pwd.getpwuid(uid or 0)
    except KeyError:
        return None
    return gid if not uid or gid in os.getgrouplist(account.pw_name, account.pw_gid) else None


def become(uid: int | None, group: str | None = None) -> bool:
    """Become the user, with no way back. Returns False if the user may not have that group."""
    gid = _group_id(group, uid) if group else None
    if uid is not None and uid != os.geteuid():
        _set_ids(uid, gid)
    elif gid is not None:
        os.setgid(gid)
    return not group or gid is not None


def _set_ids(uid: int, gid: int | None) -> None:
    try:
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            os.setgroups([])
            os.setgid(_NO_GROUP)
        else:
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid if gid is None else gid)
        os.setuid(uid)
    except OSError as error:
        raise LaunchError(f"cannot become user {uid}: {error.strerror}") from error
