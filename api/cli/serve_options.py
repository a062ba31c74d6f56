"""The options of `skerry serve`, from the command line and from the config file."""

import argparse
import tomllib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from skerry.api.cli import daemon_log
from skerry.api.server.settings import Settings
from skerry.api.text.arguments import Option, at_least_one, number_list
from skerry.jobspec import duration, size
from skerry.jobspec.errors import FormatError, SkerryError, quote, suggestion
from skerry.scheduler.graph.config import CLUSTER_KEYS
from skerry.scheduler.match.matcher import POLICIES as MATCH_POLICIES
from skerry.scheduler.queue.backfill import POLICIES as QUEUE_POLICIES
from skerry.scheduler.queue.rules import RULE_KEYS, read_rules


def host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16):
        raise FormatError(f"expected HOST:PORT, such as 127.0.0.1:8750, not {quote(text)}")
    return host.strip("[]"), int(port)


def path(text: str) -> Path:
    if text and "\0" not in text:
        with suppress(RuntimeError):  # ~nobody-known
            return Path(text).expanduser()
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


def _switch(flag: str, help: str, default: str = "off") -> Option:
    return Option(flag, f"{help} (default: {default})", action=argparse.BooleanOptionalAction)


def _choice(flag: str, help: str, choices: Collection[str]) -> Option:
    def parse(text: str) -> str:
        if text not in choices:
            raise FormatError(f"unknown value {quote(text)}; {suggestion(text, choices)}")
        return text

    return Option(f"{flag} {'|'.join(choices)}", help, parse)


_ALL = (
    Option(
        "--listen HOST:PORT", "port 0 takes a free one (default: 127.0.0.1:8750)", host_and_port
    ),
    Option("--tls-cert FILE", "serve HTTPS with this PEM certificate chain (default: HTTP)", path),
    Option("--tls-key FILE", "the certificate's key (default: it is in the same file)", path),
    _switch(
        "--allow-plain-http",
        "listen beyond loopback without TLS; tokens travel unencrypted, so use a TLS proxy",
    ),
    _switch("--open-resources", "let GET /v1/resources go without a token", "from this machine"),
    Option(
        "--state DIR",
        "for jobs, output and the token (default: skerry in $XDG_STATE_HOME or ~/.local/state)",
        path,
    ),
    Option(
        "--agents HOST:PORT",
        "where agents may join; port 0 takes a free one and prints it, but agents will not find "
        "the next after a restart (default: no agents)",
        host_and_port,
    ),
    Option(
        "--join-token-file FILE",
        "holds the agents' secret, and is made if it is missing (default: $SKERRY_JOIN_TOKEN, "
        "else the file join-token in the state directory)",
        path,
    ),
    _switch("--head", "run jobs only on agents; this machine is still rank 0"),
    Option("--node-timeout TIME", "a node silent for so long is down (default: 15s)", _seconds),
    Option("--node-grace TIME", "and so much later its jobs are given up (default: 45s)", _seconds),
    Option("--topology FILE", "rehearse on a recorded machine or cluster (default: none)", path),
    Option("--nodes N", "that many copies of the recorded machine (default: 1)", at_least_one),
    _choice(
        "--exec",
        "with none, no process starts: a job holds its resources for its duration, and then "
        "completes (default: real)",
        ("real", "none"),
    ),
    Option(
        "--reserve-cpus LIST",
        "OS CPU numbers to keep for the system; their cores are excluded (default: none)",
        number_list,
    ),
    _switch("--use-isolated", "take isolcpus cores in"),
    _choice("--match-policy", "where jobs go (default: pack)", MATCH_POLICIES),
    _choice("--queue-policy", "which job goes next (default: easy)", QUEUE_POLICIES),
    _switch("--mig-as-gpu", "let MIG slices meet requests for GPUs"),
    _switch(
        "--mps",
        "let the kernels of one user's GPU shares overlap, through one MPS server; to share an "
        "agent's GPUs in exclusive-process mode, give it to both the agent and the daemon",
    ),
    _switch("--use-busy-gpus", "hand out GPUs even while other programs use them"),
    Option("--ignore-xids LIST", "GPU errors that drain nothing (default: none)", number_list),
    Option("--max-jobs N", "the most jobs that may be active (default: 1000000)", at_least_one),
    Option("--max-output SIZE", "the most that is kept of a stream (default: 16GB)", size.parse),
    Option("--keep-for TIME", "delete jobs so long after they end: 30d (default: keep all)", _age),
    Option("--keep-jobs N", "keep only so many ended jobs (default: keep all)", at_least_one),
    _choice(
        "--containment", "enforce grants in the kernel (default: auto)", ("auto", "off", "required")
    ),
    _choice("--log-level", "info tells of jobs and nodes (default: warning)", daemon_log.LEVELS),
    _choice("--log-format", "of the lines on stderr (default: text)", daemon_log.FORMATS),
)
OPTIONS = {option.names[0].removeprefix("--"): option for option in _ALL}  # by their keys in TOML
CONFIG = Option(
    "--config FILE", "`serve`'s options in TOML; flags override it (default: none)", path
)


def some(*names: str) -> list[Option]:
    return [OPTIONS[name] for name in names]


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings(**given(args))


def given(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings from the config file, overridden by the command line."""
    values = _read_config(args.config) if args.config else {}
    return values | given_in(args, OPTIONS)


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
            if _field(key) in values and key.replace("_", "-") in OPTIONS:
                raise FormatError("it is set twice, with - and with _")
            value = _config_value(key.replace("_", "-"), written)
        except FormatError as error:
            raise SkerryError(f"{file}: {quote(key)}: {error}") from None
        values[_field(key)] = file.parent / value if isinstance(value, Path) else value
    return values


def _config_value(name: str, written: object) -> object:
    if name not in OPTIONS:
        known = [*OPTIONS, *CLUSTER_KEYS, *RULE_KEYS]
        raise FormatError(f"unknown option; {suggestion(name, known)}")
    option = OPTIONS[name]
    if not (metavar := option.how.get("metavar")):
        if not isinstance(written, bool):
            raise FormatError("expected true or false, without quotes")
        return written
    if metavar == "LIST" and isinstance(written, list):
        written = ",".join(map(str, written))
    if isinstance(written, float) and written.is_integer():
        written = int(written)
    if isinstance(written, float) and option.parse is _seconds:
        written = str(written)
    if isinstance(written, bool) or not isinstance(written, str | int):
        raise FormatError(f"expected {metavar}")
    return option.parse(str(written))


def _field(name: str) -> str:
    return name.replace("-", "_")
