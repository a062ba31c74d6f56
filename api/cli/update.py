import argparse
import math

from skerry.api.cli import _arguments, _selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)
    changes = parser.add_argument_group("changes")
    _arguments.add_urgency(changes)
    changes.add_argument(
        "-t",
        "--time-limit",
        type=_arguments.parsed_by(_arguments.time_limit),
        metavar="TIME",
        help="minutes, or with a unit: 30s, 1.5h, 2d",
    )


def run(args: argparse.Namespace) -> int:
    if args.urgency is None and args.time_limit is None:
        args.usage_error("give --urgency or -t")
    seconds = 0 if args.time_limit == math.inf else args.time_limit
    return _selection.change_waiting(
        args, "updated", lambda client, job_id: client.update(job_id, args.urgency, seconds)
    )
