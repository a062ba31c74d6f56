"""Sending a submission's reply in one write spares a system call, and its client a wake-up."""

import asyncio
from typing import Any


class OneWrite:
    """A transport for one reply. It holds back a 201's head, whose body always follows at once."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None  # empty once it has gone

    def write(self, data: bytes) -> None:
        if self._head is None and data.startswith(b"HTTP/1.1 201 "):
            self._head = data
        else:
            self._transport.write(self._head + data if self._head else data)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
