"""What some work costs a daemon in CPU time, and for how long it holds up another client."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from benchmarks.rig import Daemon, call

_PROBE_SECONDS = 0.02
_QUIET_SECONDS, _QUIET_SHARE = 0.3, 0.05


@dataclass
class Cost:
    """Both are the daemon's CPU time, so that a busy machine does not count."""

    seconds: float = 0.0
    stall: float = 0.0  # the most that it used while one `GET /healthz` waited

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, longest stall {1000 * self.stall:.0f} ms"

    def each(self, count: int) -> str:
        return (
            f"{1000 * self.seconds / count:.2f} ms each, longest stall {1000 * self.stall:.0f} ms"
        )


@contextmanager
def metered(daemon: Daemon) -> Iterator[Cost]:
    """Measure the block. The probe itself costs about 10 ms a second."""
    cost, done = Cost(), threading.Event()

    def probe() -> None:
        with closing(daemon.connect()) as connection:
            while not done.is_set():
                before = daemon.cpu_seconds()
                call(connection, "GET", "/healthz", None)
                cost.stall = max(cost.stall, daemon.cpu_seconds() - before)
                done.wait(_PROBE_SECONDS)

    start, prober = daemon.cpu_seconds(), threading.Thread(target=probe)
    prober.start()
    try:
        yield cost
    finally:
        cost.seconds = daemon.cpu_seconds() - start
        done.set()
        prober.join()


def settle(daemon: Daemon, most_seconds: float = 60) -> None:
    """Wait until the daemon has nothing left to do."""
    deadline = time.monotonic() + most_seconds
    while time.monotonic() < deadline:
        before = daemon.cpu_seconds()
        time.sleep(_QUIET_SECONDS)
        if daemon.cpu_seconds() - before < _QUIET_SECONDS * _QUIET_SHARE:
            return
