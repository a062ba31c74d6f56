"""What the user asked of `skerry start`, and where this rank stands."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from skerry.api.server.settings import Settings
from skerry.api.start.launchers import Place

# Launchers send these to every rank. The first passes them on to the command.
ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGALRM
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2  # and these to the jobs too
OTHER_SIGNALS = signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, *WARNING_SIGNALS


class Request(NamedTuple):
    command: Sequence[str]
    environ: Mapping[str, str]  # as the launcher gave it
    open_files: tuple[int, int]  # that limit likewise, which the instance raises for itself
    place: Place
    settings: Settings
    keeps_state: bool
    listens: bool  # on TCP
    waits: bool | None  # for the jobs that the command leaves; None: if it exits with 0
    time_limit: float | None
    join_timeout: float
    rendezvous: Path | None


def heeded(numbers: Sequence[signal.Signals]) -> list[signal.Signals]:
    """What nohup or a shell's & has us ignore stays ignored, for the command too."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
