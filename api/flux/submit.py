"""`flux run`, `submit` and `batch`."""

import argparse
import sys
from functools import partial

from skerry.api.cli.attach import attach
from skerry.api.cli.commands.follow import Waiter
from skerry.api.cli.commands.submit import run_jobs, submit_jobs
from skerry.api.client.rest import RestClient
from skerry.api.submit import batch_script, flux_options, submission
from skerry.api.text import say
from skerry.api.text.arguments import Run


def run(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    # Flux says why a job waits only on a terminal.
    return lambda args: run_jobs(args, _prepare(args), explain=sys.stderr.isatty())


def submit(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    parser.add_argument("--wait", action="store_true", help="exit with the jobs' greatest code")
    parser.add_argument("--watch", action="store_true", help="the same, and print their output")
    parser.add_argument("--progress", "--jps", action="store_true", help="no effect")
    return lambda args: submit_jobs(args, _prepare(args), then=partial(_follow, args))


def _follow(args: argparse.Namespace, ids: list[str]) -> int:
    client = RestClient(on_outage=say)
    if args.watch:
        return max(attach(client, job_id, explain=False) for job_id in ids)
    waiter = Waiter(client)
    waiter.wait(ids if args.wait else [])
    return waiter.exit_code()


def batch(parser: argparse.ArgumentParser) -> Run:
    batch_script.add_arguments(parser)
    flux_options.add_arguments(parser)
    return lambda args: submit_jobs(args, batch_script.prepare(args, is_for_flux=True))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--] COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    submission.add_options(parser, unit="task")
    flux_options.add_per_resource(parser)
    flux_options.add_arguments(parser)


def _prepare(args: argparse.Namespace) -> submission.Submission:
    if args.command in ([], ["--"]):
        args.usage_error("the job's command is missing")
    flux_options.rewrite_per_resource(args)
    return submission.prepare(args)
