"""Denying character devices to a v2 cgroup, which takes a BPF program rather than a file."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Iterable

from .libc import libc

_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}  # all little-endian
_PROG_LOAD, _PROG_ATTACH = 5, 8
_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the filters of ancestors go on applying, and descendants may add more
_CHARACTER_DEVICE = 2
_TRIES = 5

_LOAD_WORD, _AND, _SET, _SKIP_IF_EQUAL, _SKIP_UNLESS_EQUAL = 0x61, 0x57, 0xB7, 0x15, 0x55
_RETURN = 0x95
_VERDICT, _REQUEST, _KIND, _MAJOR, _MINOR = range(5)  # registers


def deny(directory: str, devices: Iterable[tuple[int, int]]) -> None:
    """The filter lasts as long as the cgroup. `devices` are (major, minor)."""
    program = load(devices)
    try:
        group = os.open(directory, os.O_RDONLY)
        try:
            _bpf(
                _PROG_ATTACH, struct.pack("4I", group, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI)
            )
        finally:
            os.close(group)
    finally:
        os.close(program)


def load(devices: Iterable[tuple[int, int]]) -> int:
    """The filter, as a descriptor."""
    code = _program(devices)
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    attributes = struct.pack("IIQQ", _TYPE_CGROUP_DEVICE, len(code) // 8, *addresses)
    # The kernel's verifier gives up with EAGAIN at any signal, such as another job's SIGCHLD.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        for _ in range(_TRIES - 1):  # for a stop or a freeze, which cannot be blocked
            with contextlib.suppress(BlockingIOError):
                return _bpf(_PROG_LOAD, attributes)
        return _bpf(_PROG_LOAD, attributes)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def _program(devices: Iterable[tuple[int, int]]) -> bytes:
    code = [
        _instruction(_LOAD_WORD, _KIND, source=_REQUEST, offset=0),
        _instruction(_AND, _KIND, value=0xFFFF),  # the upper half is the kind of access
        _instruction(_LOAD_WORD, _MAJOR, source=_REQUEST, offset=4),
        _instruction(_LOAD_WORD, _MINOR, source=_REQUEST, offset=8),
        _instruction(_SET, _VERDICT, value=1),
        _instruction(_SKIP_IF_EQUAL, _KIND, offset=1, value=_CHARACTER_DEVICE),
        _instruction(_RETURN),
    ]
    for major, minor in devices:
        code += [
            _instruction(_SKIP_UNLESS_EQUAL, _MAJOR, offset=3, value=major),
            _instruction(_SKIP_UNLESS_EQUAL, _MINOR, offset=2, value=minor),
            _instruction(_SET, _VERDICT, value=0),
            _instruction(_RETURN),
        ]
    return b"".join([*code, _instruction(_RETURN)])


def _instruction(
    code: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    number = _SYSCALL.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, f"no device filter for {os.uname().machine}")
    long = ctypes.c_long
    result: int = libc.syscall(long(number), long(command), attributes, long(len(attributes)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
