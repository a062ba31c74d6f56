"""Habits from Slurm and Flux with which a submission would succeed, and do something else.

What can hardly be meant is refused. What may be meant gets a warning.
"""

import argparse
import os
import re
from contextlib import suppress
from pathlib import Path

from skerry.api.text import say
from skerry.jobspec.errors import quote
from skerry.jobspec.template import COPY_NUMBER

_DIRECTIVE = re.compile(
    r"^(?:#(SBATCH|BSUB|PBS)\s|[^\w\n]*(skerry|SKERRY|flux|FLUX):[ \t]*-)", re.MULTILINE
)
_INTERPRETER = re.compile(r"(ba|da|z|k|c|tc)?sh|python[0-9.]*")
_HEAD_BYTES = 1 << 16
_ARRAY_INDEX = re.compile(r"(SLURM_ARRAY_TASK_ID|PBS_ARRAY_?I(?:D|NDEX)|LSB_JOBINDEX)\b(?!=|:[-=])")


def check_options(args: argparse.Namespace) -> None:
    for text in args.setopt:
        _check_shell_option(args, text)
    for name in "input", "output", "error":
        if getattr(args, name) == "-":
            args.usage_error(f"--{name} takes a file; leave it out, or write ./- for one so named")
    if args.scratch and args.cwd is not None:
        args.usage_error("give either --scratch or --cwd")
    for rule in args.env:
        _check_rule(args, rule)
    texts = [*args.command, *getattr(args, "wrapped", ()), args.output, args.error, args.input]
    if not args.cc and any(COPY_NUMBER.search(text or "") for text in texts):
        say("warning: {cc} stays as it is written, since there is no --cc")


def check_command(command: list[str], cwd: str | None = None, *, is_copied: bool = False) -> None:
    """Warn of directives in a script that is run as a command, where nothing reads them."""
    name, text = _script_in(command, cwd or ".")
    # In a here-document, they would be those of another script.
    if found := _DIRECTIVE.search(text.partition("<<")[0]):
        lines = f"#{found[1]}" if found[1] else f"`# {found[2]}:`"
        which = "`# skerry: OPTIONS` lines" if found[1] else "them"
        advice = f"only `skerry batch` reads {which}"
        say(f"warning: {name}: {lines} lines have no effect here; {advice}")
    if is_copied:
        check_copies(name, text)


def check_copies(name: str, text: str) -> None:
    """Warn if a script that `--cc` copies reads an index that no copy is given."""
    code = "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))
    found = _ARRAY_INDEX.search(code) or COPY_NUMBER.search(code)
    if found and "_JOB_CC" not in code:
        say(f"warning: {name}: {found[0]} is not the copy's number here; read $SKERRY_JOB_CC")


def _check_shell_option(args: argparse.Namespace, text: str) -> None:
    key, has_value, _ = text.partition("=")
    if has_value and "/" not in key and key != "utput":
        return
    from skerry.jobspec.shell import KNOWN_OPTIONS  # loads the validators

    first, dot, _ = key.partition(".")
    is_known = first in KNOWN_OPTIONS and "/" not in key
    if is_known and (first != "output" or key.endswith(".label")):
        return
    advice = f"-o sets a shell option, and {quote(text)} is none; for a file, use --output"
    if dot or is_known or key == "utput" or not re.fullmatch(r"[\w-]*", key):
        args.usage_error(advice)
    say(f"warning: {advice}")  # It may be a flag of some site's.


def _check_rule(args: argparse.Namespace, rule: str) -> None:
    """Catch an `--env` that is written as for Slurm's --export, with ALL, NONE or a list."""
    name, _, value = rule.partition("=")
    if rule in ("ALL", "NONE") and rule not in os.environ:
        args.usage_error("--env: every variable is copied already; --env='-*' copies none")
    if "," in name and not name.startswith(("/", "-/", "^")):
        args.usage_error(f"--env {rule}: give each variable an --env of its own")
    if found := re.match(r"[^=]*?,([A-Z][A-Z0-9_]*)=", value):
        say(f"warning: --env: all of {quote(value)} goes to {name}; give {found[1]} its own --env")
    elif rule.isidentifier() and rule not in os.environ:
        say(f"warning: --env {rule}: it is not set here, so there is nothing to copy")


def _script_in(command: list[str], cwd: str) -> tuple[str, str]:
    """Return the name and the start of the script that a command runs, if it is readable here."""
    name = command[0]
    if _INTERPRETER.fullmatch(name.rpartition("/")[2]):
        name = next((word for word in command[1:] if word == "-c" or word[:1] != "-"), "")
    elif "/" not in name:  # A script that is installed on the PATH is a program.
        return name, ""
    path = Path(cwd, name)
    with suppress(OSError):
        if path.is_file():  # and no pipe, which reading would empty
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            return name, "" if b"\0" in head else head.decode(errors="replace")
    return name, ""
