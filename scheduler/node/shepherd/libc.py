"""What the C library has and Python's `os` lacks.

A Python has only what the headers of its build had, and conda-forge's are old ones.
"""

import ctypes
import errno
import os
import signal
from collections.abc import Mapping

from . import limits

libc = ctypes.CDLL(None, use_errno=True)

IGNORED_SIGNALS = signal.SIGPIPE, signal.SIGXFSZ  # by Python, but not by tasks

_SETSIGDEF, _SETSID, _SETCGROUP = 0x04, 0x80, 0x100
_MFD_CLOEXEC = 1
_PR_SET_NAME = 15
_Opaque = ctypes.c_uint64 * 64  # larger than posix_spawn's structures, and than a signal set


def can_spawn_into(cgroup: str) -> bool:
    """It takes glibc 2.39 and Linux 5.7, and a container's seccomp filter may forbid it."""
    if not hasattr(libc, "posix_spawnattr_setcgroup_np"):
        return False
    try:
        spawn("/dev/null/none", ["none"], {}, {}, cgroup)
    except OSError as error:
        return error.errno == errno.ENOTDIR
    return False


def set_name(name: str) -> None:
    """Of this process, as `ps` and `pkill` know it."""
    libc.prctl(_PR_SET_NAME, name.encode())


def memory_file(name: bytes) -> int:
    fd: int = libc.memfd_create(name, _MFD_CLOEXEC)
    _check(ctypes.get_errno() if fd < 0 else 0)
    return fd


def spawn(
    path: str,
    argv: list[str],
    environment: Mapping[str, str],
    streams: Mapping[int, int],
    cgroup: str = "",
    task_limits: limits.Limits | None = None,
) -> int:
    """Starts a session's leader. Given a v2 cgroup, it is born there, and so is never moved."""
    arguments = _strings(argv)
    variables = _strings([f"{name}={value}" for name, value in environment.items()])
    attributes, actions, signals, pid = _Opaque(), _Opaque(), _Opaque(), ctypes.c_int()
    flags = _SETSIGDEF | _SETSID | (_SETCGROUP if cgroup else 0)
    fd = os.open(cgroup, os.O_RDONLY) if cgroup else -1
    try:
        for signum in IGNORED_SIGNALS:
            libc.sigaddset(signals, signum)
        _check(libc.posix_spawnattr_init(attributes))
        _check(libc.posix_spawnattr_setflags(attributes, flags))
        _check(libc.posix_spawnattr_setsigdefault(attributes, signals))
        if cgroup:
            _check(libc.posix_spawnattr_setcgroup_np(attributes, fd))
        _check(libc.posix_spawn_file_actions_init(actions))
        for number, stream in streams.items():
            if stream != number:
                _check(libc.posix_spawn_file_actions_adddup2(actions, stream, number))
        program = os.fsencode(path)
        call = ctypes.byref(pid), program, actions, attributes, arguments, variables
        own_limits = limits.apply(task_limits or {})
        try:
            code = libc.posix_spawn(*call)
        finally:
            limits.apply(own_limits)
        _check(code)
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
        if cgroup:
            os.close(fd)
    return pid.value


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = os.fsencode("\0".join(texts)).split(b"\0") if texts else []
    if len(encoded) != len(texts):
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(texts) + 1))(*encoded)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))
