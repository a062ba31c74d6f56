"""The jobs of one `submit`, `run` or `batch`: their options, and the copies that `--cc` makes."""

import argparse
import os
import re
from typing import Any

from skerry.api.submit import Document, job_options, lint, submitter
from skerry.api.text import arguments
from skerry.api.text.arguments import Arguments, Option, at_least_one, command_words, group
from skerry.jobspec import idset
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import FormatError

_MAX_COPIES = 100_000  # what the daemon takes in one call
_COPY_NUMBER = re.compile(r"(?<!\{)\{cc\}")  # not inside a {{tag}} of an output template


def _copy_numbers(text: str) -> list[int]:
    numbers = idset.decode(text)
    if not 0 < len(numbers) <= _MAX_COPIES:
        raise FormatError(f"expected 1 to {_MAX_COPIES:,} numbers, not {len(numbers):,}")
    return numbers


GROUPING = (
    Option("--max-running N", "of the copies or files at once (default: all)", at_least_one),
    Option("--together", "start them all at once, or wait"),
    Option("--same-node", "together, and on one node"),
)
SENDING = group(
    "submission",
    arguments.URGENCY,
    Option("--tag TAG", "a label to select jobs by (default: none)", action="append", default=[]),
    Option(
        "--cc IDSET",
        "one copy for each number in a set such as 1-10; it is in SKERRY_JOB_CC, "
        "and replaces {cc} in the command and the options above (default: one job)",
        _copy_numbers,
    ),
    *GROUPING,
    arguments.INSTANCE,
    Option("--dry-run", "print the jobspec; submit nothing"),
    files=[],
    quiet=False,
)
OPTIONS: tuple[Arguments, ...] = (
    command_words("%(prog)s [options] [--] COMMAND...", "%(prog)s [options] -f FILE"),
    Option(
        "-f --file FILE",
        "a jobspec or a list of them, in JSON or YAML; - is stdin; repeat it to submit several, "
        "all or none; your umask, limits and group are added as it is sent (default: COMMAND)",
        dest="files",
        action="append",
    ),
    *job_options.options("task"),
    SENDING,
)


def grouping(args: argparse.Namespace) -> Document:
    """Return how a submission's jobs are grouped or throttled, as in the body of a bulk call."""
    together = "same-node" if args.same_node else args.together
    given = {"together": together, "max_running": args.max_running}
    return {key: value for key, value in given.items() if value}


def prepare(args: argparse.Namespace) -> list[Document]:
    """Return the jobspecs of the command, or of the files, that the arguments name."""
    if args.command[:1] == ["--"]:
        del args.command[0]
    if bool(args.command) == bool(args.files):
        args.usage_error("give either a command or -f FILE")
    is_document = len(args.command) == 1 and args.command[0].endswith((".json", ".yaml", ".yml"))
    if is_document and os.access(name := args.command[0], os.R_OK) and not os.access(name, os.X_OK):
        args.usage_error(f"{name} is not a program; give a jobspec with -f")
    if args.command:
        lint.check_command(args.command, args.cwd, is_copied=bool(args.cc))
    return from_options(args)


def from_options(args: argparse.Namespace) -> list[Document]:
    """Return a jobspec for each job, or one for all copies."""
    for text in _texts(args):
        if not is_utf8(text):
            args.usage_error(f"{text} is not UTF-8, and a jobspec can hold nothing else")
    lint.check_options(args)
    write = job_options.JobspecWriter(args)
    is_numbered = args.cc and any(_COPY_NUMBER.search(text) for text in _texts(args))
    jobspecs = write(_numbered(args, args.cc[0]) if is_numbered else args)
    if args.cc and len(jobspecs) > 1:
        args.usage_error(f"--cc copies one jobspec, and here are {len(jobspecs):,}")
    if is_numbered:
        jobspecs += [write(_numbered(args, number))[0] for number in args.cc[1:]]
    if grouping(args) and is_single(args, jobspecs):
        args.usage_error("--max-running, --together and --same-node need --cc or several jobspecs")
    return jobspecs if args.files else carry_over(args, jobspecs)


def carry_over(args: argparse.Namespace, jobspecs: list[Document]) -> list[Document]:
    """Return the jobspecs with the submitter's umask, limits and group."""
    rules = ",".join(args.rlimit)
    options = arguments.parsed_later(args, "--rlimit", submitter.shell_options, rules)
    return [submitter.carry_over(each, options) for each in jobspecs]


def is_single(args: argparse.Namespace, jobspecs: list[Document]) -> bool:
    return args.cc is None and len(jobspecs) == 1


def _texts(args: argparse.Namespace) -> list[str]:
    """Return the arguments that go into the job."""
    values = (value for name, value in vars(args).items() if name != "files")
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, str)]


def with_number(text: str, number: int) -> str:
    return _COPY_NUMBER.sub(str(number), text)


def _numbered(args: argparse.Namespace, number: int) -> argparse.Namespace:
    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return [replaced(item) for item in value]
        return with_number(value, number) if isinstance(value, str) else value

    given = {name: replaced(value) for name, value in vars(args).items() if name != "cc"}
    return argparse.Namespace(**given)
