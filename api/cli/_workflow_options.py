"""The options that say when a job may start, and what happens when it is cut short."""

import argparse
import signal
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from skerry.api.cli._arguments import moment, parsed_later, whole_number
from skerry.api.client import Json
from skerry.jobspec import duration
from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote, suggestion

_CAUSES = ("failure", "node-loss", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("when it runs").add_argument
    add("-q", "--queue", metavar="NAME", help="see `skerry queues`")
    add(
        "--dependency",
        action="append",
        default=[],
        metavar="SCHEME:VALUE",
        help="afterok:ID, afternotok:ID, afterany:ID, afterstart:ID, afterexcept:ID, or singleton",
    )
    add("--begin-time", metavar="WHEN", help="not before +90m, 22:00, or 2030-01-31T22:00")
    add("--retries", metavar="N", help="try again at most this often")
    add(
        "--retry-on",
        metavar="CAUSES",
        help=f"some of {','.join(_CAUSES)} (default: the first two)",
    )
    add(
        "--retry-delay",
        metavar="TIME",
        help="the pause before the first retry; later ones grow (default: 1s)",
    )
    add(
        "--preemptible-after",
        metavar="TIME",
        help="yield to more urgent jobs after running this long, such as 0 or 10m, and wait again",
    )
    add("--signal", metavar="SIGNAL@TIME", help="send it that long before the limit: USR1@60s")
    add("--grace", metavar="TIME", help="from SIGTERM to SIGKILL, such as 2m (default: 5s)")


def attributes(args: argparse.Namespace) -> Json:
    """Their part of `attributes.system`."""
    for name, text in ("--retry-on", args.retry_on), ("--retry-delay", args.retry_delay):
        if text is not None and args.retries is None:
            args.usage_error(f"{name} goes with --retries")
    parsers: dict[str, Callable[[str], Any]] = {
        "queue": str,
        "retries": whole_number,
        "retry-on": _causes,
        "retry-delay": _finite,
        "preemptible-after": _time_with_unit,
        "grace": _finite,
    }
    system = {
        name: parsed_later(args, f"--{name}", parse, text)
        for name, parse in parsers.items()
        if (text := getattr(args, name.replace("-", "_"))) is not None
    }
    dependencies = [_dependency(text) for text in args.dependency]
    if args.begin_time is not None:
        begin = parsed_later(args, "--begin-time", partial(moment, ahead=True), args.begin_time)
        dependencies.append({"scheme": "begin-time", "value": str(begin)})
    if dependencies:
        system["dependencies"] = dependencies
    if args.signal is not None:
        warning = parsed_later(args, "--signal", _warning_signal, args.signal)
        system["shell"] = {"options": {"signal": warning}}
    return system


def _dependency(text: str) -> dict[str, str]:
    """From SCHEME:VALUE?KEY=VALUE&..., where `singleton` needs no value."""
    address, _, query = text.partition("?")
    scheme, _, value = address.partition(":")
    return {**dict(parse_qsl(query)), "scheme": scheme, "value": value}


def _causes(text: str) -> list[str]:
    causes = [cause.strip() for cause in text.split(",")]
    for cause in causes:
        if cause not in _CAUSES:
            raise FormatError(f"unknown cause {quote(cause)}; {suggestion(cause, _CAUSES)}")
    return list(dict.fromkeys(causes))


def _time_with_unit(text: str) -> float:
    seconds = _finite(text)
    if seconds and not text[-1].isalpha():  # minutes after -t, but seconds in a jobspec
        raise FormatError(f"give {quote(text)} a unit, as in {text}s or {text}m")
    return seconds


def _warning_signal(text: str) -> Json:
    """As in Flux, either half may be left out, and a bare time is seconds."""
    name, _, left = text.partition("@")
    name = name.upper().removeprefix("SIG") or "USR1"
    number = (
        whole_number(name, 1) if name.isdigit() else signal.Signals.__members__.get(f"SIG{name}")
    )
    if number is None or number >= signal.NSIG:
        raise FormatError(f"{quote(name)} is not a signal")
    return {"signum": int(number), "timeleft": _finite(left or "60")}


def _finite(text: str) -> float:
    if (seconds := duration.parse(text)) == float("inf"):
        raise FormatError(f"expected a length of time, not {quote(text)}")
    return seconds
