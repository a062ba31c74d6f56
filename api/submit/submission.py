"""The jobs of one `submit`, `run` or `batch`: their options, and the copies that `--cc` makes."""

import argparse
import os
import re
from typing import Any, NamedTuple

from skerry.api.submit import Document, job_options, lint, submitter
from skerry.api.text import arguments
from skerry.api.text.arguments import option
from skerry.jobspec import idset
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import FormatError

_MAX_COPIES = 100_000  # what the daemon takes in one call
_COPY_NUMBER = re.compile(r"(?<!\{)\{cc\}")  # not inside a {{tag}} of an output template


class Submission(NamedTuple):
    """Jobspecs that are ready to be sent, and what goes with them."""

    jobspecs: list[Document]  # one for each job, or one for all copies
    copies: list[int] | None
    urgency: int | None
    tags: list[str]
    grouping: Document  # `together` and `max_running`, as in the body of a bulk call
    carried: Document  # the submitter's shell options, for files, which a dry run shows as written

    @property
    def is_single(self) -> bool:
        return self.copies is None and len(self.jobspecs) == 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--] COMMAND...\n       %(prog)s [options] -f FILE"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    option(
        parser,
        "-f --file FILE",
        "a jobspec or a list of them, in JSON or YAML; - is stdin; repeat it to submit "
        "several, all or none",
        dest="files",
        action="append",
    )
    add_options(parser, unit="task")


def add_options(parser: argparse.ArgumentParser, unit: str) -> None:
    parser.set_defaults(files=[], quiet=False)
    job_options.add_arguments(parser, unit)
    group = parser.add_argument_group("submission")
    arguments.add_urgency(group)
    option(group, "--tag TAG", "a label to select jobs by", action="append", default=[])
    option(
        group,
        "--cc IDSET",
        "one copy for each number in a set such as 1-10; it is in SKERRY_JOB_CC, "
        "and replaces {cc} in the command and the options above",
        _copy_numbers,
    )
    add_grouping(group)
    arguments.add_instance(group)
    option(group, "--dry-run", "print the jobspec; submit nothing")


def add_grouping(group: arguments.Options) -> None:
    help = "run at most this many of the copies or files at once"
    option(group, "--max-running N", help, arguments.at_least_one)
    option(group, "--together", "start them all at once, or wait")
    option(group, "--same-node", "together, and on one node")


def grouping(args: argparse.Namespace) -> Document:
    """Return how a submission's jobs are grouped or throttled, as in the body of a bulk call."""
    together = "same-node" if args.same_node else args.together
    given = {"together": together, "max_running": args.max_running}
    return {key: value for key, value in given.items() if value}


def prepare(args: argparse.Namespace) -> Submission:
    """Return the submission of the command, or the jobspec files, that the arguments name."""
    if args.command[:1] == ["--"]:
        del args.command[0]
    if bool(args.command) == bool(args.files):
        args.usage_error("give either a command or -f FILE")
    if len(args.command) == 1 and _is_jobspec_file(args.command[0]):
        args.usage_error(f"{args.command[0]} is not a program; give a jobspec with -f")
    if args.command:
        lint.check_command(args.command, args.cwd, is_copied=bool(args.cc))
    return from_options(args)


def from_options(args: argparse.Namespace) -> Submission:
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
    limits = ",".join(args.rlimit)
    carried = arguments.parsed_later(args, "--rlimit", submitter.shell_options, limits)
    if not args.files:
        jobspecs, carried = [submitter.carry_over(each, carried) for each in jobspecs], {}
    submission = Submission(jobspecs, args.cc, args.urgency, args.tag, grouping(args), carried)
    if submission.grouping and submission.is_single:
        args.usage_error("--max-running, --together and --same-node need --cc or several jobspecs")
    return submission


def _is_jobspec_file(name: str) -> bool:
    is_document = name.endswith((".json", ".yaml", ".yml"))
    return is_document and os.access(name, os.R_OK) and not os.access(name, os.X_OK)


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


def _copy_numbers(text: str) -> list[int]:
    numbers = idset.decode(text)
    if not 0 < len(numbers) <= _MAX_COPIES:
        raise FormatError(f"expected 1 to {_MAX_COPIES:,} numbers, not {len(numbers):,}")
    return numbers
