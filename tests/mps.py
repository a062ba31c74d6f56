"""Finds the MPS processes of one test's daemon, real or not, and of no other."""

import contextlib
import json
from pathlib import Path

PROGRAM = "nvidia-cuda-mps-control"


def processes(daemon):
    """The control daemons and servers whose pipes are in the daemon's runtime directory."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_mps = (entry / "comm").read_text().startswith(PROGRAM[:15])
            if is_mps and bytes(daemon.runtime) in (entry / "environ").read_bytes():
                found.append(int(entry.name))
    return sorted(found)


def control_pid(daemon):
    ((*_, sessions),) = json.loads((daemon.state / "mps.json").read_text())["daemons"]
    return sessions[-1]


def is_gone(daemon):
    return not processes(daemon) and not list(daemon.runtime.glob("skerry/skerry-mps-*"))
