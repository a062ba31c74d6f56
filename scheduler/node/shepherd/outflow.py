"""One part's output: carried by the shepherd while it is little, and otherwise by relays."""

import contextlib
import os
import signal
from collections.abc import Callable

from . import relay
from .carrier import Carrier, Outlet
from .forking import Mailbox

FLUSH_SECONDS = 300.0  # for a slow file server to take a part's last output


class Outflow:
    def __init__(self, carrier: Carrier) -> None:
        self.relays: set[int] = set()
        self.spooled = [0, 0]  # bytes of stdout and of stderr
        self._carrier = carrier
        self._outlet: Outlet | None = None

    def carry(
        self,
        channels: dict[int, relay.Channel],
        warn: Callable[[relay.Dropped], None],
        on_flood: Callable[[], None],
    ) -> None:
        self._outlet = Outlet(warn, on_flood)
        self._carrier.add(self._outlet, channels)

    def start_relay(self, mailbox: Mailbox) -> int:
        """Returns its pid. After an OSError the shepherd goes on carrying the output."""
        assert self._outlet, "there is no output to relay"
        pid = relay.start(self._outlet.channels, mailbox)
        self._carrier.release(self._outlet)
        return pid

    def drain(self) -> None:
        if self._outlet:
            self._carrier.drain(self._outlet)
            self._outlet = None

    def measure(self, spool: str) -> None:
        """So that the daemon can tell whether all of it has arrived."""
        for stream, name in enumerate(("stdout", "stderr")):
            with contextlib.suppress(OSError):
                self.spooled[stream] = os.stat(f"{spool}.{name}").st_size  # noqa: PTH116

    def wrap_up(self) -> None:
        for pid in self.relays:
            os.kill(pid, relay.WRAP_UP)

    def abandon(self) -> None:
        for pid in self.relays:
            os.kill(pid, signal.SIGKILL)
