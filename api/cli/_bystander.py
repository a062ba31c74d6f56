"""A command that only waits for jobs must outlive the signals that give them time to save."""

import os
import signal
from contextlib import suppress
from pathlib import Path

_NAME = "skerry-client"  # The shepherd knows it: see its signalling.py.


def stand_by() -> None:
    """Its jobs get these from their instance, and its death would fail the script."""
    spared = [signal.SIGUSR1, signal.SIGUSR2]
    if "SKERRY_JOB_ID" in os.environ:
        spared.append(signal.SIGALRM)
        with suppress(OSError):  # By this name it is spared a warning that is SIGTERM or SIGINT.
            Path("/proc/self/comm").write_text(_NAME, "ascii")
    for number in spared:
        signal.signal(number, lambda *_: None)
