"""Flux standard durations (RFC 23), such as `30m` and `1.5h`, and Slurm's time limits."""

import math
import re

from skerry.jobspec.errors import FormatError, quote

_DURATION = re.compile(r"\+?((?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?)(ms|s|m|h|d)?")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_FIELD = "([0-9]{1,9})"
_WITH_DAYS = re.compile(f"{_FIELD}-{_FIELD}(?::{_FIELD}(?::{_FIELD})?)?")
_CLOCK = re.compile(rf"{_FIELD}:{_FIELD}(?::([0-9]{{1,9}}(?:\.[0-9]*)?))?")


def parse(text: str) -> float:
    """Return a duration's seconds; `inf` gives infinity."""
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


def parse_limit(text: str, bare_unit: str = "m") -> float:
    """Return the seconds of a duration, `H:M:S` or `D-H[:M[:S]]`. Zero gives infinity."""
    if text.lower() in ("inf", "infinity", "infinite", "unlimited"):
        return math.inf
    if match := _WITH_DAYS.fullmatch(text) or _CLOCK.fullmatch(text):
        if match.re is _CLOCK and match[3] is None:
            first, second = int(match[1]), int(match[2])
            raise FormatError(
                f"{quote(text)} could mean {describe(first * 60 + second)}, as in Slurm, or "
                f"{describe((first * 60 + second) * 60)}, as in LSF; "
                f"write 0:{text} or {text}:00"
            )
        fields = zip(reversed(match.groups("0")), "smhd", strict=False)
        return sum(float(field) * _SECONDS[unit] for field, unit in fields) or math.inf
    if not (match := _DURATION.fullmatch(text)):
        raise FormatError(
            f"{quote(text)} is not a time limit: expected one such as 90s, 1.5h, 1:30:00, "
            "2-12:00 or inf"
        )
    return parse(text if match[2] else text + bare_unit) or math.inf


def parse_addition(text: str, bare_unit: str = "m") -> float:
    """Return the seconds of `+TIME`, in which the time is written as a limit is."""
    if (seconds := parse_limit(text.removeprefix("+"), bare_unit)) == math.inf:
        raise FormatError(f"{quote(text)} adds no length of time: expected one such as +2h")
    return seconds


def describe(seconds: float) -> str:
    """Write seconds for people, in at most two units: `250ms`, `4.2s`, `2m 30s`, `3d 4h`."""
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
