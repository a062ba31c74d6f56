"""The stand-in's commands that submit, follow and wait for jobs, or read the instance."""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

from skerry.api.cli import selection
from skerry.api.cli.attach import attach
from skerry.api.cli.commands.follow import Waiter
from skerry.api.cli.commands.submit import run_jobs, submit_jobs
from skerry.api.client.rest import RestClient
from skerry.api.submit import Document, batch_script, job_options, submission
from skerry.api.submit.job_options import WAITABLE
from skerry.api.text import job_text, say
from skerry.api.text.arguments import JOB, Option, command, command_words, job_id, one_of
from skerry.jobspec import duration, hostlist
from skerry.jobspec.errors import SkerryError

_NOTHING_TO_WAIT_FOR = 2  # ends a loop over `flux job wait`

_JOB_OPTIONS = (
    command_words("%(prog)s [options] [--] COMMAND..."),
    *job_options.options("task"),
    submission.SENDING,
    job_options.PER_RESOURCE,
    job_options.FLUX_OPTIONS,
)


@command(*_JOB_OPTIONS)
def run(args: argparse.Namespace) -> int:
    # Flux says why a job waits only on a terminal.
    return run_jobs(args, _prepare(args), explain=sys.stderr.isatty())


@command(
    *_JOB_OPTIONS,
    Option("--wait", "exit with the jobs' greatest code"),
    Option("--watch", "the same, and print their output"),
    Option("--progress --jps", "no effect"),
)
def submit(args: argparse.Namespace) -> int:
    ids = submit_jobs(args, _prepare(args))
    client = RestClient(on_outage=say)
    if args.watch:
        return max((attach(client, job_id, explain=False) for job_id in ids), default=0)
    waiter = Waiter(client)
    waiter.wait(ids if args.wait else [])
    return waiter.exit_code()


@command(*batch_script.OPTIONS, job_options.FLUX_OPTIONS)
def batch(args: argparse.Namespace) -> None:
    submit_jobs(args, batch_script.prepare(args, is_for_flux=True))


def _prepare(args: argparse.Namespace) -> list[Document]:
    if args.command in ([], ["--"]):
        args.usage_error("the job's command is missing")
    job_options.rewrite_per_resource(args)
    return submission.prepare(args)


@command(
    JOB,
    Option("key", choices=("R", "jobspec", "eventlog")),
    Option("-o --original -b --base", "no effect"),
)
def job_info(args: argparse.Namespace) -> None:
    sys.stdout.buffer.write(RestClient().read(args.id, args.key).rstrip(b"\n") + b"\n")


@command(JOB, Option("-q --quiet", "no effect"), Option("--read-only", "leave its terminal alone"))
def job_attach(args: argparse.Namespace) -> int:
    from skerry.api.cli.commands.interactive import join  # slow to load

    follow = attach if args.read_only else join
    return follow(RestClient(on_outage=say), args.id, sys.stderr.isatty())


@command(Option("ids ID", parse=job_id, nargs="+"), Option("-v --verbose", "say how each ended"))
def job_status(args: argparse.Namespace) -> int:
    client = RestClient(on_outage=say)
    selection.statuses(client, args.ids)  # A wrong id is refused before the wait.
    jobs = client.wait_many(args.ids)["jobs"]
    client.reap(jobs)
    if args.verbose:
        selection.report_ends(client, jobs, verbose=True)
    else:
        job_text.stderr_warnings.report_jobs(jobs)
    return max(map(job_text.exit_code, jobs))


@command(
    one_of(
        Option("id ID", "default: the next to end", job_id, nargs="?"),
        Option("-a --all", "every job with --flags=waitable"),
    ),
    Option("-v --verbose", "tell of successes too"),
)
def job_wait(args: argparse.Namespace) -> int:
    client = RestClient(on_outage=say)
    # Flux hands out each waitable job's result once.
    record = Path(os.environ["SKERRY_JOB_TMPDIR"], ".flux-waited")
    taken = set(record.read_text().split()) if record.exists() else set()
    ids = [args.id] if args.id else []
    if not ids and client.has_tag(WAITABLE):
        ids = [j["id"] for j in client.status_many(tag=WAITABLE)["jobs"] if j["id"] not in taken]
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


@command(Option("-t --timeout TIME", "default: none", duration.parse, default=math.inf))
def drain(args: argparse.Namespace) -> None:
    client, deadline = RestClient(on_outage=say), time.monotonic() + args.timeout
    # The newest is likely to end last, so that this takes few turns however many there are.
    while jobs := client.jobs(1, state="active")["jobs"]:
        if client.wait(jobs[0]["id"], deadline - time.monotonic())["state"] != "INACTIVE":
            raise SkerryError(f"jobs are still active after {duration.describe(args.timeout)}")


@command()
def resource_set(_args: argparse.Namespace) -> None:
    print(json.dumps(RestClient().resources_as("R")))


@command(Option("name NAME", "size, hostlist, jobid or instance-level"))
def attribute(args: argparse.Namespace) -> None:
    instance = RestClient().instance()
    values = {
        "size": len(hostlist.decode(instance["nodes"])),
        "hostlist": instance["nodes"],
        "jobid": instance["id"],
        "instance-level": instance["depth"],
    }
    if values.get(args.name) is None:
        known = ", ".join(values)
        raise SkerryError(f"`flux getattr {args.name}` is not supported; ask for one of: {known}")
    print(values[args.name])
