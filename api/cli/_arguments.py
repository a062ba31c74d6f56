"""Arguments that several commands take, and what they stand for."""

import argparse
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from skerry.jobspec import idset, jobid, limits
from skerry.jobspec.errors import FormatError

if TYPE_CHECKING:
    from skerry.api.client import Client

_Value = TypeVar("_Value")


def parsed_by(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """An argparse type that shows the parser's own message."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except FormatError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole_number(text: str, least: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
        raise FormatError(f"expected a whole number of at least {least}, not {text!r}")
    return int(text)


def number_list(text: str) -> list[int]:
    """As taskset reads one: sibling threads are often written side by side, as in 0,64,1,65."""
    parts = [part.strip() for part in text.strip("[] ").split(",")]
    numbers: set[int] = set()
    for part in parts:
        numbers.update(idset.decode(part))
        if len(numbers) > limits.IDS:
            raise FormatError(f"expected at most {limits.IDS:,} numbers")
    return sorted(numbers)


job_id = parsed_by(lambda text: jobid.encode(jobid.decode(text)))


def add_json(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, as the REST API gives it")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="only jobs with this name")
    parser.add_argument("--tag", help="only jobs with this tag")
    parser.add_argument("--user", help="only this user's jobs")


def filters(args: argparse.Namespace) -> dict[str, str]:
    given = {"name": args.name, "tag": args.tag, "user": None if args.user == "all" else args.user}
    return {key: value for key, value in given.items() if value is not None}


def filters_for_all(args: argparse.Namespace, client: "Client") -> dict[str, str]:
    """`--all` means the caller's own jobs, even for an admin, unless it names a user."""
    chosen = filters(args)
    if args.user is None:
        chosen["user"] = client.whoami()["user"]
    return chosen


def add_ids_or_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", type=job_id, metavar="ID")
    parser.add_argument(
        "--all", action="store_true", help="all your active jobs; with `--user all`, everyone's"
    )
    add_filters(parser)


def check_ids_or_all(args: argparse.Namespace) -> None:
    if bool(args.ids) == args.all:
        args.usage_error("give either job ids or --all")
    if args.ids and filters(args):
        args.usage_error("--name, --tag and --user go with --all")
