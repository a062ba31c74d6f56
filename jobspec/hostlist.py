"""Ordered lists of host names (RFC 29), such as `node[0-3],login`."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from skerry.jobspec import idset, limits
from skerry.jobspec.errors import FormatError, quote

_NAME = r"[^\[\],\s\x00-\x1f\x7f]*+"
_PART = re.compile(rf"({_NAME})(?:\[([^\[\]]*+)\]({_NAME}))?(?:,|\Z)")
_RUN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")


class Pattern(NamedTuple):
    """One `prefix[ids]suffix`. A plain name has no runs, and is all prefix."""

    prefix: str
    runs: idset.Runs = ()
    width: int = 0
    suffix: str = ""

    def size(self) -> int:
        return sum(last - first + 1 for first, last in self.runs) or 1

    def hosts(self) -> Iterator[str]:
        if not self.runs:
            yield self.prefix
        for first, last in self.runs:
            for number in range(first, last + 1):
                yield f"{self.prefix}{number:0{self.width}}{self.suffix}"

    def names(self, host: str) -> bool:
        if not self.runs:
            return host == self.prefix
        if not (host.startswith(self.prefix) and host.endswith(self.suffix)):
            return False
        digits = host[len(self.prefix) : len(host) - len(self.suffix)]
        if not (digits.isascii() and digits.isdigit()):
            return False
        number = int(digits)
        return digits == f"{number:0{self.width}}" and any(
            first <= number <= last for first, last in self.runs
        )


def patterns(text: str) -> list[Pattern]:
    """Read a hostlist's patterns, checked but not expanded."""
    if text.count(",") >= limits.HOSTS:
        raise _too_many(text)
    found = []
    position = 0
    while position < len(text):
        match = _PART.match(text, position)
        if not match:
            raise _malformed(text)
        position = match.end()
        prefix, ids, suffix = match.groups()
        if len(prefix) + len(suffix or "") > limits.NAME_LENGTH:
            raise FormatError(f"{quote(prefix)} is too long for a host name")
        if ids is not None:
            width = _width(re.split("[,-]", ids, maxsplit=1)[0])
            found.append(Pattern(prefix, _runs(ids, text), width, suffix))
        elif prefix:
            found.append(Pattern(prefix))
    if sum(pattern.size() for pattern in found) > limits.HOSTS:
        raise _too_many(text)
    return found


def _runs(ids: str, text: str) -> idset.Runs:
    runs = []
    for part in ids.split(","):
        match = _RUN.fullmatch(part)
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise _malformed(text)
        runs.append((first, last))
    return tuple(runs)


def _width(first_id: str) -> int:
    return len(first_id) if first_id.startswith("0") else 0


def _malformed(text: str) -> FormatError:
    return FormatError(f"{quote(text)} is not a hostlist: expected names such as node[0-3,8],login")


def _too_many(text: str) -> FormatError:
    return FormatError(f"{quote(text)} names more than the limit of {limits.HOSTS} hosts")


def decode(text: str) -> list[str]:
    return [host for pattern in patterns(text) for host in pattern.hosts()]


def encode(hosts: Iterable[str]) -> str:
    """Return the hostlist, which keeps the hosts' order and any repeats."""
    groups: list[tuple[str, int, list[int]]] = []
    open_prefix, width, numbers = None, 0, []
    for host in hosts:
        prefix, digits, number = _split(host)
        if digits and prefix == open_prefix and _is_padded_to(digits, width):
            numbers.append(number)
        else:
            open_prefix = prefix if digits else None
            width, numbers = _width(digits), [number] if digits else []
            groups.append((prefix, width, numbers))
    return ",".join([_encode_group(*group) for group in groups])


@lru_cache(maxsize=1 << 14)  # a large cluster's names
def _split(host: str) -> tuple[str, str, int]:
    match = _NUMBERED.fullmatch(host)
    return (match[1], match[2], int(match[2])) if match else (host, "", 0)


def _is_padded_to(digits: str, width: int) -> bool:
    return len(digits) == (width or 1) if digits[0] == "0" else len(digits) >= width


def _encode_group(prefix: str, width: int, numbers: list[int]) -> str:
    if len(numbers) < 2:
        return f"{prefix}{numbers[0]:0{width}}" if numbers else prefix
    runs = idset.runs(numbers)
    parts = [f"{a:0{width}}" if a == b else f"{a:0{width}}-{b:0{width}}" for a, b in runs]
    return f"{prefix}[{','.join(parts)}]"
