"""Arguments that several commands take, and what they stand for."""

import argparse
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from skerry.jobspec import duration, idset, jobid, limits
from skerry.jobspec.errors import FormatError, JobspecError
from skerry.jobspec.wording import quote

_Value = TypeVar("_Value")

TIME_LIMIT_HELP = "minutes, or such as 30s, 1.5h, 1:30:00, 2-12:00, inf"


def parsed_by(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """An argparse type that shows the parser's own message."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except FormatError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def parsed_later(
    args: argparse.Namespace, flag: str, parse: Callable[[str], _Value], text: str
) -> _Value:
    """The same for an option that stays text at first, since `{cc}` may stand in it."""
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
    """As taskset reads one: sibling threads are often written side by side, as in 0,64,1,65."""
    parts = [part.strip() for part in text.strip("[] ").split(",")]
    numbers: set[int] = set()
    for part in parts:
        numbers.update(idset.decode(part))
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
    """Seconds since 1970. A duration counts from now, and a time of day is the nearest: in the
    future if `ahead`, else in the past."""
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


job_id = parsed_by(lambda text: jobid.encode(jobid.decode(text)))


def add_json(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, as the REST API gives it")


def add_instance(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--instance", type=job_id, metavar="ID", help="in the nested instance of this job"
    )


def add_urgency(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--urgency",
        type=parsed_by(_urgency),
        metavar="N",
        help="0 to 31, or hold (0), default (16), expedite (31)",
    )


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state",
        help="only jobs that are pending, held, running, active, inactive, unconfirmed (since a "
        "restore), or what the STATE column shows, such as failed; separate several with commas",
    )
    parser.add_argument("--name", help="only jobs with this name")
    parser.add_argument("--tag", help="only jobs with this tag")
    parser.add_argument("--user", help="only this user's jobs")


def filters(args: argparse.Namespace) -> dict[str, str]:
    given = {"name": args.name, "tag": args.tag, "user": None if args.user == "all" else args.user}
    given["state"] = args.state
    return {key: value for key, value in given.items() if value is not None}
