"""One thing that was looked at."""

from typing import Literal, NamedTuple

# note: it works, with a limit. warning: something is lost, or at risk. problem: it cannot work.
Status = Literal["ok", "note", "warning", "problem"]


class Finding(NamedTuple):
    check: str
    status: Status
    message: str
    advice: str | None = None  # what to do; anything but "ok" has some
