"""Flux standard durations (RFC 23), such as `30m` and `1.5h`."""

import math
import re

from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote

_DURATION = re.compile(r"\+?((?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?)(ms|s|m|h|d)?")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse(text: str) -> float:
    """Seconds; `inf` gives infinity."""
    if text.lower() in ("inf", "infinity"):
        return math.inf
    match = _DURATION.fullmatch(text)
    if not match:
        raise FormatError(
            f"{quote(text)} is not a duration: expected one number and one of "
            "ms, s, m, h or d, such as 90s or 1.5h"
        )
    seconds = float(match[1]) * _SECONDS[match[2] or "s"]
    if seconds == math.inf:
        raise FormatError(f"the duration {quote(text)} is too long")
    return seconds


def describe(seconds: float) -> str:
    """For people, in at most two units: `250ms`, `4.2s`, `2m 30s`, `3d 4h`."""
    if seconds == math.inf:
        return "unlimited"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    if seconds < 59.95:
        return f"{round(max(seconds, 0), 1):g}s"
    for large, small, ceiling in (("m", "s", 3600), ("h", "m", 86400), ("d", "h", math.inf)):
        rounded = round(seconds / _SECONDS[small]) * _SECONDS[small]
        if rounded < ceiling:
            whole, rest = divmod(rounded, _SECONDS[large])
            remainder = f" {rest // _SECONDS[small]}{small}" if rest else ""
            return f"{whole}{large}{remainder}"
    raise AssertionError(f"{seconds} seconds fit no unit")
