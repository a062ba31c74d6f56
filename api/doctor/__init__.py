"""What `skerry doctor` looks at. Only the trial, which runs jobs, touches the machine."""

from typing import Literal, NamedTuple

# note: it works, with a limit. warning: something is lost, or at risk. problem: it cannot work.
Status = Literal["ok", "note", "warning", "problem"]


class Finding(NamedTuple):
    """One thing that a check has found, and how serious it is."""

    check: str
    status: Status
    message: str
    advice: str | None = None  # what to do; anything but "ok" has some
