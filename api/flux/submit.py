"""`flux run`, `submit` and `batch`."""

import argparse
import sys

from skerry.api.cli.commands import batch as batch_command
from skerry.api.cli.commands.run import attach, run_submission
from skerry.api.cli.commands.wait import Waiter
from skerry.api.client.rest import RestClient
from skerry.api.flux import Run
from skerry.api.submit import flux_options, submission
from skerry.api.submit.submission import Submission
from skerry.api.text import say


def run(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    # Flux says why a job waits only on a terminal.
    return lambda args: run_submission(args, _prepare(args), explain=sys.stderr.isatty())


def submit(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    parser.add_argument("--wait", action="store_true", help="exit with the jobs' greatest code")
    parser.add_argument("--watch", action="store_true", help="the same, and print their output")
    parser.add_argument("--progress", "--jps", action="store_true", help="no effect")

    def carry_out(args: argparse.Namespace) -> int:
        ids = submission.submit(args, _prepare(args))
        client = RestClient(on_outage=say)
        if args.watch:
            return max((attach(client, job_id, explain=False) for job_id in ids), default=0)
        waiter = Waiter(client)
        waiter.wait(ids if args.wait else [])
        return waiter.exit_code()

    return carry_out


def batch(parser: argparse.ArgumentParser) -> Run:
    batch_command.add_arguments(parser)
    flux_options.add_arguments(parser)

    def carry_out(args: argparse.Namespace) -> int:
        submission.submit(args, batch_command.prepare(args, is_for_flux=True))
        return 0

    return carry_out


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--] COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    submission.add_options(parser, unit="task")
    flux_options.add_per_resource(parser)
    flux_options.add_arguments(parser)


def _prepare(args: argparse.Namespace) -> Submission:
    if args.command in ([], ["--"]):
        args.usage_error("the job's command is missing")
    flux_options.rewrite_per_resource(args)
    return submission.prepare(args)
