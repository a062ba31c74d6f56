"""Submit a job. Only ids go to stdout, so that a script can capture them."""

import argparse

from skerry.api.cli import _submission
from skerry.api.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _submission.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    submission = _submission.prepare(args)
    if args.dry_run:
        submission.print()
    else:
        print("\n".join(submission.send(Client(args.url))))
    return 0
