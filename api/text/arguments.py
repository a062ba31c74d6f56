"""How commands declare their arguments, those that several take, and the parsers of values."""

import argparse
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from skerry.jobspec import duration, idset, jobid, limits
from skerry.jobspec.errors import FormatError, JobspecError, quote, suggestion

_Value = TypeVar("_Value")

Run = Callable[[argparse.Namespace], int | None]  # carries out a command; None is exit code 0
Arguments = Callable[[argparse.ArgumentParser], None]  # adds some to a parser

TIME_LIMIT_HELP = "minutes, or such as 30s, 1.5h, 1:30:00, 2-12:00, inf"


class Option:
    """An argument, written as in the help: `-t --time-limit TIME`, `--json` or `ids ID`.

    Flags with no value are a switch. A FormatError from `parse` is shown as it is worded.
    """

    def __init__(
        self,
        synopsis: str,
        help: str | None = None,
        parse: Callable[[str], object] = str,
        **how: Any,
    ) -> None:
        self.names, self.help, self.parse, self.how = synopsis.split(), help, parse, how
        if len(self.names) > 1 and not self.names[-1].startswith("-"):
            how.update(metavar=self.names.pop(), type=self._convert)
        elif not how.keys() & {"choices", "metavar"}:
            how.setdefault("action", "store_true")

    def __call__(self, parser: argparse._ActionsContainer) -> None:
        parser.add_argument(*self.names, help=self.help, **self.how)

    def with_help(self, help: str | None) -> "Option":
        return Option(" ".join(self.names), help, self.parse, **self.how) if help else self

    def _convert(self, text: str) -> object:
        try:
            return self.parse(text)
        except FormatError as error:
            raise argparse.ArgumentTypeError(str(error)) from None


def command(*arguments: Arguments) -> Callable[[Run], Callable[[argparse.ArgumentParser], Run]]:
    """Make a command of a function: called with a parser, it adds these, and gives the function."""

    def set_up(run: Run, parser: argparse.ArgumentParser) -> Run:
        for add in arguments:
            add(parser)
        return run

    return lambda run: partial(set_up, run)


def group(title: str | None, *options: Option, **defaults: object) -> Arguments:
    """Return options under a heading. Without a title, they exclude each other instead."""

    def add_all(parser: argparse.ArgumentParser) -> None:
        parser.set_defaults(**defaults)
        into = parser.add_argument_group(title) if title else parser.add_mutually_exclusive_group()
        for add in options:
            add(into)

    return add_all


def one_of(*options: Option) -> Arguments:
    return group(None, *options)


def command_words(*usages: str) -> Arguments:
    """Return the argument `command`, which takes all the words after the options."""

    def add(parser: argparse.ArgumentParser) -> None:
        parser.usage = "\n       ".join(usages)
        parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    return add


def parsed_later(
    args: argparse.Namespace, flag: str, parse: Callable[[str], _Value], text: str
) -> _Value:
    """Parse an option that argparse has kept as text, since `{cc}` may stand in it."""
    try:
        return parse(text)
    except (FormatError, JobspecError) as error:
        args.usage_error(f"argument {flag}: {error}")
        raise


def whole_number(text: str, least: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
        raise FormatError(f"expected a whole number of at least {least}, not {text!r}")
    return int(text)


def at_least_one(text: str) -> int:
    return whole_number(text, least=1)


def number_list(text: str) -> list[int]:
    """Parse a list as taskset does. Sibling threads often stand side by side, as in 0,64,1,65."""
    numbers: set[int] = set()
    for item in text.strip("[] ").split(","):
        numbers.update(idset.decode(item.strip()))
        if len(numbers) > limits.IDS:
            raise FormatError(f"expected at most {limits.IDS:,} numbers")
    return sorted(numbers)


def _urgency(text: str) -> int:
    named = {"hold": 0, "default": 16, "expedite": 31}
    number = named[text] if text in named else whole_number(text)
    if number > named["expedite"]:
        raise FormatError(f"expected 0 to 31, not {text}")
    return number


def moment(text: str, *, ahead: bool) -> float:
    """Parse a time into seconds since 1970.

    A duration counts from now, and a time of day is the nearest: the next if `ahead`, or the last.
    """
    from datetime import datetime, time, timedelta

    now, sign = datetime.now(), 1 if ahead else -1
    with suppress(FormatError, ValueError, OverflowError):
        if text == "now":
            return now.timestamp()
        if re.fullmatch(r"[0-9]{10}(\.[0-9]*)?", text):
            return float(text)
        if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
            today = datetime.combine(now, time.fromisoformat(text.zfill(len(text) // 3 * 3 + 2)))
            return (today + timedelta(days=sign * ((today > now) != ahead))).timestamp()
        if re.match(r"[0-9]{4}-", text):
            return datetime.fromisoformat(text).timestamp()
        is_duration = text[-1:].isalpha() or (ahead and text.startswith("+"))
        if is_duration and (seconds := duration.parse(text)) < math.inf:
            return now.timestamp() + sign * seconds
    examples = "+90m, 22:00" if ahead else "7d, 08:00"
    raise FormatError(f"expected a time such as {examples} or 2030-01-31T22:00, not {quote(text)}")


def job_id(text: str) -> str:
    return jobid.encode(jobid.decode(text))


def words_of(noun: str, known: Collection[str], text: str) -> list[str]:
    """Parse a list of known words with commas between them, and drop the repeated ones."""
    words = list(dict.fromkeys(word.strip() for word in text.split(",")))
    for word in words:
        if word not in known:
            raise FormatError(f"unknown {noun} {quote(word)}; {suggestion(word, known)}")
    return words


def add_command(
    add_parser: Callable[..., argparse.ArgumentParser], words: str, summary: str, example: str
) -> argparse.ArgumentParser:
    """Add the subparser of `skerry WORDS`, whose help ends with an example."""
    parser = add_parser(
        words.split()[-1],
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  skerry {words} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(usage_error=parser.error)
    return parser


def all_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """Yield the arguments of a parser and its subparsers. argparse has no public way to."""
    for action in parser._actions:
        yield action
        for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from all_actions(subparser)


JOB = Option("id ID", "the job", job_id)
JSON = Option("--json", "print JSON, as the REST API gives it")
INSTANCE = Option("--instance ID", "in this job's nested instance (default: this shell's)", job_id)
URGENCY = Option("--urgency N", "0 to 31, or hold (0), default (16), expedite (31)", _urgency)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def user(args: argparse.Namespace) -> str | None:
    """Return the user whom `--user` names, or None for all."""
    return None if args.user == "all" else args.user
