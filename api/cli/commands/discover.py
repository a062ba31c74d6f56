import argparse
from pathlib import Path

from skerry.api.cli.render import resource_page
from skerry.api.text import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="the TOML file of `skerry serve`"
    )
    parser.add_argument(
        "--topology", type=Path, metavar="FILE", help="a recorded machine, in place of this one"
    )
    parser.add_argument(
        "--nodes",
        type=arguments.parsed_by(arguments.at_least_one),
        metavar="N",
        help="that many copies of the recorded machine",
    )
    parser.add_argument(
        "--reserve-cpus",
        type=arguments.parsed_by(arguments.number_list),
        metavar="LIST",
        help="OS CPU numbers to keep for the system, such as 0-1,64-65",
    )
    parser.add_argument(
        "--use-isolated", action=argparse.BooleanOptionalAction, help="take isolcpus cores in"
    )
    forms = parser.add_mutually_exclusive_group()
    resource_page.add_arguments(forms)
    arguments.add_json(forms)


def run(args: argparse.Namespace) -> int:
    # These load the scheduler, which --help does not need.
    from skerry.api.cli import serve_options
    from skerry.scheduler.graph.source import survey

    listing = survey(serve_options.settings_from(args).source)
    if args.json:
        arguments.print_json(listing)
    else:
        resource_page.print_cluster(args, listing)
    return 0
