"""What a job takes from the process that submits it: environment, umask, limits and group."""

import fnmatch
import grp
import os
import pwd
import re
import resource
import string
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from skerry.api.submit import Document
from skerry.jobspec.environment import SECRET_VARIABLES
from skerry.jobspec.errors import FormatError, SkerryError, quote, suggestion
from skerry.jobspec.limits import RLIMITS

_COPIED = "as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack"
# Linux's own. A login node's would replace the node's, and starve MPI over InfiniBand.
_UNCHOSEN_MEMLOCK = (64 << 10, 64 << 10), (8 << 20, 8 << 20)
# These name places on this machine, and would hide an image's own values.
_NOT_FOR_CONTAINERS = "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "TMPDIR", "XDG_RUNTIME_DIR"


def variables_for(variables: dict[str, str], options: Document) -> dict[str, str]:
    """Return the variables to copy into a job that has these shell options."""
    if "container" not in options:
        return variables
    return {name: value for name, value in variables.items() if name not in _NOT_FOR_CONTAINERS}


def shell_options(rules: str = "") -> Document:
    """Return this process's umask, soft limits and group. `rules` are those of `--rlimit`."""
    copied = {name: _soft(name) for name in _COPIED}
    if resource.getrlimit(resource.RLIMIT_MEMLOCK) in _UNCHOSEN_MEMLOCK:
        del copied["memlock"]
    limits = rlimits(rules, copied)
    options: Document = {"umask": f"{_umask():03o}", "rlimit": limits, "group": _group()}
    return {name: value for name, value in options.items() if value}


def carry_over(jobspec: Document, options: Document | None = None) -> Document:
    """Return the jobspec or short form, with those shell options added that it does not state."""
    options = shell_options() if options is None else options
    if _is_scratch(jobspec):  # Limits and groups are those of a machine.
        options = {name: value for name, value in options.items() if name == "umask"}
    return with_options(jobspec, options) if options else jobspec


def with_options(jobspec: Document, options: Document) -> Document:
    path = () if "command" in jobspec else ("attributes", "system", "shell", "options")
    filled: Document = _filled(jobspec, path, options)
    return filled


def _is_scratch(jobspec: Document) -> bool:
    with suppress(LookupError, TypeError, AttributeError):  # The daemon will say what is wrong.
        section = jobspec if "command" in jobspec else jobspec["attributes"]["system"]
        return section.get("scratch") is True
    return False


def system_of(jobspec: Document) -> Document:
    system: Document = (jobspec["attributes"] or {}).get("system") or {}
    return system


def options_of(jobspec: Document) -> Document:
    options: Document = system_of(jobspec).get("shell", {}).get("options", {})
    return options


def _filled(section: Any, path: tuple[str, ...], options: Document) -> Any:
    if section is None:
        section = {}
    if not isinstance(section, dict):  # The daemon will say what is wrong with it.
        return section
    if path:
        return section | {path[0]: _filled(section.get(path[0]), path[1:], options)}
    filled = section | {name: value for name, value in options.items() if name not in section}
    if isinstance(stated := section.get("rlimit"), dict) and stated:
        filled["rlimit"] = options.get("rlimit", {}) | stated
    return filled


def _umask() -> int:
    with suppress(OSError), open("/proc/self/status", "rb") as status:  # noqa: PTH123
        if found := re.search(rb"^Umask:\s*([0-7]+)", status.read(), re.MULTILINE):
            return int(found[1], 8)
    # Only by setting it, so a file that another thread makes meanwhile is private at worst.
    os.umask(umask := os.umask(0o077))
    return umask


def _group() -> str | None:
    """Return this process's group if that is not the account's own, as after `newgrp`."""
    with suppress(KeyError):
        if pwd.getpwuid(os.geteuid()).pw_gid != os.getegid():
            return grp.getgrgid(os.getegid()).gr_name
    return None


def rlimits(rules: str, start: dict[str, int] | None = None) -> dict[str, int]:
    """Apply the rules of `--rlimit` to the limits in `start`."""
    limits = dict(start or {})
    for rule in rules.lower().replace(",", " ").split():
        pattern, has_value, value = rule.removeprefix("-").partition("=")
        names = fnmatch.filter(RLIMITS, "nofile" if pattern == "ofile" else pattern)
        if not names:
            raise FormatError(f"unknown limit {quote(pattern)}; {suggestion(pattern, RLIMITS)}")
        if rule.startswith("-"):
            limits = {name: soft for name, soft in limits.items() if name not in names}
        else:
            limits |= {name: _amount(value) if has_value else _soft(name) for name in names}
    return limits


def _soft(name: str) -> int:
    soft: int = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0]
    return soft if 0 <= soft < 2**63 - 1 else -1


def _amount(text: str) -> int:
    if text in ("unlimited", "infinity", "inf", "-1"):
        return -1
    if not re.fullmatch("[0-9]{1,18}", text):
        raise FormatError(f"expected a whole number or 'unlimited', not {quote(text)}")
    return int(text)


def apply_env_rules(start: Mapping[str, str | None], rules: Iterable[str]) -> dict[str, str]:
    """Apply the rules of Flux's `--env` to the variables in `start`."""
    environment = {name: value for name, value in start.items() if name and value is not None}
    for rule in _with_files_read(rules):
        name, is_assignment, value = rule.partition("=")
        if rule.startswith("-"):
            for unwanted in _matching(rule[1:], environment):
                del environment[unwanted]
        elif is_assignment:
            environment[name] = _expand(rule, value, environment)
        else:
            for wanted in _matching(rule, os.environ):
                environment.setdefault(wanted, os.environ[wanted])
    return {name: value for name, value in environment.items() if name not in SECRET_VARIABLES}


def _with_files_read(rules: Iterable[str], within: tuple[Path, ...] = ()) -> Iterator[str]:
    for rule in rules:
        if not rule.startswith("^"):
            yield rule
            continue
        path = Path(os.path.expanduser(rule[1:]))  # noqa: PTH111  Path's raises on an unknown user
        if path in within:
            raise SkerryError(f"--env: {path} includes itself")
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
        lines = (line.strip() for line in text.split("\n"))
        inner = (line for line in lines if line and not line.startswith("#"))
        yield from _with_files_read(inner, (*within, path))


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    if not pattern.startswith("/"):
        return fnmatch.filter(names, pattern)
    try:
        return list(filter(re.compile(pattern[1:].rstrip("/")).match, names))
    except re.error as error:
        raise SkerryError(f"--env: {pattern} is not a regular expression: {error}") from None


def _expand(rule: str, value: str, environment: dict[str, str]) -> str:
    if re.search(r"\{\{.*\}\}", value):
        raise SkerryError(
            f"--env {rule}: templates are not expanded in variables; "
            "read SKERRY_JOB_ID, SKERRY_TASK_RANK and the like in the job"
        )
    try:
        return string.Template(value).substitute(os.environ | environment)
    except KeyError as error:
        raise SkerryError(f"--env {rule}: {error.args[0]} is not set") from None
    except ValueError:
        raise SkerryError(f"--env {rule}: write $$ for a dollar sign") from None
