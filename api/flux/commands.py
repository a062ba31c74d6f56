"""The stand-in's commands that submit, follow and wait for jobs, or read the instance."""

import argparse
import json
import math
import os
import sys
import time
from functools import partial
from pathlib import Path

from skerry.api.cli import selection
from skerry.api.cli.attach import attach
from skerry.api.cli.commands.follow import Waiter
from skerry.api.cli.commands.submit import run_jobs, submit_jobs
from skerry.api.client.rest import RestClient
from skerry.api.submit import batch_script, job_options, submission
from skerry.api.submit.job_options import WAITABLE
from skerry.api.text import job_text, say
from skerry.api.text.arguments import Run, job_id, option
from skerry.jobspec import duration, hostlist
from skerry.jobspec.errors import SkerryError

_NOTHING_TO_WAIT_FOR = 2  # ends a loop over `flux job wait`


def run(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    # Flux says why a job waits only on a terminal.
    return lambda args: run_jobs(args, _prepare(args), explain=sys.stderr.isatty())


def submit(parser: argparse.ArgumentParser) -> Run:
    _add_arguments(parser)
    option(parser, "--wait", "exit with the jobs' greatest code")
    option(parser, "--watch", "the same, and print their output")
    option(parser, "--progress --jps", "no effect")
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
    job_options.add_flux_options(parser)
    return lambda args: submit_jobs(args, batch_script.prepare(args, is_for_flux=True))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--] COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    submission.add_options(parser, unit="task")
    job_options.add_per_resource(parser)
    job_options.add_flux_options(parser)


def _prepare(args: argparse.Namespace) -> submission.Submission:
    if args.command in ([], ["--"]):
        args.usage_error("the job's command is missing")
    job_options.rewrite_per_resource(args)
    return submission.prepare(args)


def job_info(parser: argparse.ArgumentParser) -> Run:
    option(parser, "id ID", parse=job_id)
    option(parser, "key", choices=("R", "jobspec", "eventlog"))
    option(parser, "-o --original -b --base", "no effect")

    def carry_out(args: argparse.Namespace) -> None:
        sys.stdout.buffer.write(RestClient().read(args.id, args.key).rstrip(b"\n") + b"\n")

    return carry_out


def job_attach(parser: argparse.ArgumentParser) -> Run:
    option(parser, "id ID", parse=job_id)
    option(parser, "-q --quiet --read-only", "no effect")
    return lambda args: attach(RestClient(on_outage=say), args.id, sys.stderr.isatty())


def job_status(parser: argparse.ArgumentParser) -> Run:
    option(parser, "ids ID", parse=job_id, nargs="+")
    option(parser, "-v --verbose", "say how each one ended")

    def carry_out(args: argparse.Namespace) -> int:
        client = RestClient(on_outage=say)
        selection.statuses(client, args.ids)  # A wrong id is refused before the wait.
        jobs = client.wait_many(args.ids)["jobs"]
        client.reap(jobs)
        if args.verbose:
            selection.report_ends(client, jobs, verbose=True)
        else:
            job_text.stderr_warnings.report_jobs(jobs)
        return max(map(job_text.exit_code, jobs))

    return carry_out


def job_wait(parser: argparse.ArgumentParser) -> Run:
    which = parser.add_mutually_exclusive_group()
    option(which, "id ID", "default: the next to end", job_id, nargs="?")
    option(which, "-a --all", "every job with --flags=waitable")
    option(parser, "-v --verbose", "tell of successes too")
    return _wait


def _wait(args: argparse.Namespace) -> int:
    client = RestClient(on_outage=say)
    # Flux hands out each waitable job's result once.
    record = Path(os.environ["SKERRY_JOB_TMPDIR"], ".flux-waited")
    taken = set(record.read_text().split()) if record.exists() else set()
    ids = [args.id] if args.id else _waitable(client, taken)
    status = client.wait_many(ids, until="all" if args.all else "any")
    ended = [job for job in status["jobs"] if job["state"] == "INACTIVE"]
    if not args.all:
        if not (ended := ended[:1]):
            say(selection.no_such_job(args.id) if args.id else "there are no more waitable jobs")
            return _NOTHING_TO_WAIT_FOR
        if not args.id:
            print(ended[0]["id"])
    with record.open("a") as file:
        file.writelines(f"{job['id']}\n" for job in ended)
    client.reap(ended)
    selection.report_ends(client, ended, verbose=args.verbose)
    return int(any(job["result"] != "COMPLETED" for job in ended))


def _waitable(client: RestClient, taken: set[str]) -> list[str]:
    jobs = client.status_many(tag=WAITABLE)["jobs"] if client.has_tag(WAITABLE) else []
    return [job["id"] for job in jobs if job["id"] not in taken]


def drain(parser: argparse.ArgumentParser) -> Run:
    option(parser, "-t --timeout TIME", parse=duration.parse, default=math.inf)

    def carry_out(args: argparse.Namespace) -> None:
        client, deadline = RestClient(on_outage=say), time.monotonic() + args.timeout
        # The newest is likely to end last, so that this takes few turns however many there are.
        while jobs := client.jobs(1, state="active")["jobs"]:
            if client.wait(jobs[0]["id"], deadline - time.monotonic())["state"] != "INACTIVE":
                raise SkerryError(f"jobs are still active after {duration.describe(args.timeout)}")

    return carry_out


def resource_set(_parser: argparse.ArgumentParser) -> Run:
    return lambda _: print(json.dumps(RestClient().resources_as("R")))


def attribute(parser: argparse.ArgumentParser) -> Run:
    option(parser, "name NAME", "size, hostlist, jobid or instance-level")

    def carry_out(args: argparse.Namespace) -> None:
        instance = RestClient().instance()
        values = {
            "size": len(hostlist.decode(instance["nodes"])),
            "hostlist": instance["nodes"],
            "jobid": instance["id"],
            "instance-level": instance["depth"],
        }
        if values.get(args.name) is None:
            raise SkerryError(
                f"`flux getattr {args.name}` is not supported; ask for one of: {', '.join(values)}"
            )
        print(values[args.name])

    return carry_out
