import argparse

from skerry.api.cli import selection
from skerry.api.text import arguments
from skerry.jobspec import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    changes = parser.add_argument_group("changes")
    arguments.add_urgency(changes)
    changes.add_argument(
        "-t",
        "--time-limit",
        type=arguments.parsed_by(duration.parse_limit),
        metavar="TIME",
        help=arguments.TIME_LIMIT_HELP,
    )


def run(args: argparse.Namespace) -> int:
    if args.urgency is None and args.time_limit is None:
        args.usage_error("give --urgency or -t")
    return selection.change_waiting(
        args, "updated", lambda client, job_id: client.update(job_id, args.urgency, args.time_limit)
    )
