"""The kernel's table of TCP sockets, which tells where each is and whose."""

import contextlib
import ipaddress
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class TcpSocket(NamedTuple):
    """One that a process has open."""

    address: str  # its own; loopback in place of any
    uid: int


def sockets(port: int, peers_port: int = 0) -> Iterator[TcpSocket]:
    """Yield the sockets of that port with such a peer. One that listens has none."""
    # One that its owner has closed has no inode, and shows as root's.
    row = rf"(\w+):{port:04X} \w+:{peers_port:04X}(?: \S+){{4}} +(\d+) +\d+ [1-9]"
    for name, loopback in ("tcp", "127.0.0.1"), ("tcp6", "::1"):
        with contextlib.suppress(FileNotFoundError):
            for digits, uid in re.findall(row, Path("/proc/net", name).read_text("ascii")):
                words = (int(word, 16) for word in re.findall(".{8}", digits))
                address = ipaddress.ip_address(b"".join(struct.pack("I", word) for word in words))
                yield TcpSocket(loopback if address.is_unspecified else str(address), int(uid))
