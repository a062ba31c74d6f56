"""Signals, as people write them."""

import signal

from skerry.jobspec.errors import FormatError, quote

_NUMBERS = {name.removeprefix("SIG"): int(one) for name, one in signal.Signals.__members__.items()}
_NUMBERS |= {str(number): number for number in range(1, signal.NSIG)}


def parse(text: str) -> int:
    """Return the number of a signal such as `USR1`, `sigusr1` or `10`."""
    if not (number := _NUMBERS.get(text.upper().removeprefix("SIG"))):
        raise FormatError(f"{quote(text)} is not a signal")
    return number
