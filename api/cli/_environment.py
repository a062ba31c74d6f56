"""A job's environment: the submitter's, changed by Flux's `--env` rules."""

import fnmatch
import os
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from skerry.jobspec.environment import SECRET_VARIABLES
from skerry.jobspec.errors import SkerryError


def apply_rules(start: Mapping[str, str | None], rules: Iterable[str]) -> dict[str, str]:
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
        yield from _with_files_read(
            (line for line in lines if line and not line.startswith("#")), (*within, path)
        )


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
