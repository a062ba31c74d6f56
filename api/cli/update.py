import argparse

from skerry.api.cli import _arguments, _selection
from skerry.jobspec import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)
    changes = parser.add_argument_group("changes")
    _arguments.add_urgency(changes)
    changes.add_argument(
        "-t",
        "--time-limit",
        type=_arguments.parsed_by(duration.parse_limit),
        metavar="TIME",
        help=_arguments.TIME_LIMIT_HELP,
    )


def run(args: argparse.Namespace) -> int:
    if args.urgency is None and args.time_limit is None:
        args.usage_error("give --urgency or -t")
    return _selection.change_waiting(
        args, "updated", lambda client, job_id: client.update(job_id, args.urgency, args.time_limit)
    )
