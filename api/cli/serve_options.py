"""The options of `skerry serve`, from the command line and from the config file."""

import argparse
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from skerry.api.cli import daemon_log
from skerry.api.server.settings import Settings
from skerry.api.text import arguments
from skerry.api.text.arguments import at_least_one, number_list
from skerry.jobspec import duration, size
from skerry.jobspec.errors import FormatError, SkerryError, quote, suggestion
from skerry.scheduler.graph.config import CLUSTER_KEYS
from skerry.scheduler.match.matcher import POLICIES as MATCH_POLICIES
from skerry.scheduler.queue.backfill import POLICIES as QUEUE_POLICIES
from skerry.scheduler.queue.rules import RULE_KEYS, read_rules


class _Option(NamedTuple):
    help: str
    metavar: str = ""
    parse: Callable[[str], object] | None = None  # None for a switch


def host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16):
        raise FormatError(f"expected HOST:PORT, such as 127.0.0.1:8750, not {quote(text)}")
    return host.strip("[]"), int(port)


def path(text: str) -> Path:
    try:
        if text and "\0" not in text:
            return Path(text).expanduser()
    except RuntimeError:  # ~nobody-known
        pass
    raise FormatError(f"{quote(text)} is not a path")


def _age(text: str) -> float:
    # Someone who writes 30 and means days must not lose their history within the minute.
    if not text[-1:].isalpha():
        raise FormatError(f"{quote(text)} needs a unit, as in 30d or 12h")
    return duration.parse(text)


def _seconds(text: str) -> float:
    if not 0.1 <= (seconds := duration.parse(text)) <= 86400:
        raise FormatError(f"expected a time from 0.1s to 1d, not {quote(text)}")
    return seconds


def _choice(help: str, choices: Collection[str]) -> _Option:
    def parse(text: str) -> str:
        if text not in choices:
            raise FormatError(f"unknown value {quote(text)}; {suggestion(text, choices)}")
        return text

    return _Option(help, "|".join(choices), parse)


_OPTIONS = {
    "listen": _Option(
        "default 127.0.0.1:8750; port 0 takes a free one", "HOST:PORT", host_and_port
    ),
    "tls-cert": _Option("serve HTTPS with this PEM certificate chain", "FILE", path),
    "tls-key": _Option("its key, if that is not in the same file", "FILE", path),
    "allow-plain-http": _Option("listen beyond loopback without TLS, as behind a proxy"),
    "open-resources": _Option(
        "whether GET /v1/resources needs no token (default: none from this machine)"
    ),
    "state": _Option("for the database, job output and token (~/.local/state/skerry)", "DIR", path),
    "agents": _Option("where agents may join; port 0 takes a free one", "HOST:PORT", host_and_port),
    "join-token-file": _Option("holds their secret, and is made if it is missing", "FILE", path),
    "head": _Option("run no jobs on this machine, only on agents"),
    "node-timeout": _Option("a node silent for so long is down (default 15s)", "TIME", _seconds),
    "node-grace": _Option("and so much later its jobs fail (default 45s)", "TIME", _seconds),
    "topology": _Option("rehearse on a recorded machine or cluster", "FILE", path),
    "nodes": _Option("that many copies of the recorded machine", "N", at_least_one),
    "exec": _choice("none starts no processes: jobs only hold resources", ("real", "none")),
    "reserve-cpus": _Option("OS CPU numbers to keep for the system", "LIST", number_list),
    "use-isolated": _Option("take isolcpus cores in"),
    "match-policy": _choice("where jobs go (default pack)", MATCH_POLICIES),
    "queue-policy": _choice("which job goes next (default easy)", QUEUE_POLICIES),
    "mig-as-gpu": _Option("let MIG slices meet requests for GPUs"),
    "mps": _Option("let the kernels of one user's GPU shares overlap, through one MPS server"),
    "use-busy-gpus": _Option("hand out GPUs even while other programs use them"),
    "ignore-xids": _Option("GPU errors that should drain nothing", "LIST", number_list),
    "max-jobs": _Option("the most jobs that may be active (default 1000000)", "N", at_least_one),
    "max-output": _Option("the most that is kept of a stream (default 16GB)", "SIZE", size.parse),
    "keep-for": _Option("delete jobs this long after they end, such as 30d", "TIME", _age),
    "keep-jobs": _Option("delete the oldest finished jobs beyond this many", "N", at_least_one),
    "containment": _choice(
        "enforce grants in the kernel (default auto)", ("auto", "off", "required")
    ),
    "log-level": _choice("info tells of jobs and nodes (default warning)", daemon_log.LEVELS),
    "log-format": _choice("of the lines on stderr (default text)", daemon_log.FORMATS),
}


def add_to(
    parser: argparse.ArgumentParser,
    names: Collection[str] = _OPTIONS,
    helps: Mapping[str, str] = {},
) -> None:
    """Add these options of `serve`, with the texts in `helps` in place of their own."""
    for name in names:
        help, metavar, parse = _OPTIONS[name]
        switch = {} if parse else {"action": argparse.BooleanOptionalAction}
        arguments.option(parser, f"--{name} {metavar}", helps.get(name, help), parse, **switch)


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings(**given(args))


def given(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings from the config file, overridden by the command line."""
    values = _read_config(args.config) if args.config else {}
    return values | given_in(args, _OPTIONS)


def given_in(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Return those of the named options that the command has, and that were given."""
    values = {_field(name): getattr(args, _field(name), None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _read_config(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SkerryError(f"{file} is not TOML in UTF-8: {error}") from None
    cluster = {key: table.pop(key) for key in CLUSTER_KEYS if key in table}
    values: dict[str, Any] = {"config": file, "cluster_tables": cluster}
    try:
        values["rules"] = read_rules({key: table.pop(key) for key in RULE_KEYS if key in table})
    except SkerryError as error:
        raise SkerryError(f"{file}: {error}") from None
    for key, written in table.items():
        try:
            if _field(key) in values and key.replace("_", "-") in _OPTIONS:
                raise FormatError("it is set twice, with - and with _")
            value = _config_value(key.replace("_", "-"), written)
        except FormatError as error:
            raise SkerryError(f"{file}: {quote(key)}: {error}") from None
        values[_field(key)] = file.parent / value if isinstance(value, Path) else value
    return values


def _config_value(name: str, written: object) -> object:
    if name not in _OPTIONS:
        raise FormatError(
            f"unknown option; {suggestion(name, [*_OPTIONS, *CLUSTER_KEYS, *RULE_KEYS])}"
        )
    option = _OPTIONS[name]
    if option.parse is None:
        if not isinstance(written, bool):
            raise FormatError("expected true or false, without quotes")
        return written
    if option.metavar == "LIST" and isinstance(written, list):
        written = ",".join(map(str, written))
    if isinstance(written, float) and written.is_integer():
        written = int(written)
    if isinstance(written, float) and option.parse is _seconds:
        written = str(written)
    if isinstance(written, bool) or not isinstance(written, str | int):
        raise FormatError(f"expected {option.metavar}")
    return option.parse(str(written))


def _field(name: str) -> str:
    return name.replace("-", "_")
