"""The commands under `flux job`."""

import argparse
import os
import sys
from pathlib import Path

from skerry.api.cli import attach as attaching
from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.submit.flux_options import WAITABLE
from skerry.api.text import job_text, say
from skerry.api.text.arguments import Run, job_id

_NOTHING_TO_WAIT_FOR = 2  # ends a loop over `flux job wait`


def info(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("id", type=job_id, metavar="ID")
    parser.add_argument("key", choices=("R", "jobspec", "eventlog"))
    parser.add_argument("-o", "--original", "-b", "--base", action="store_true", help="no effect")

    def run(args: argparse.Namespace) -> None:
        sys.stdout.buffer.write(RestClient().read(args.id, args.key).rstrip(b"\n") + b"\n")

    return run


def attach(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("id", type=job_id, metavar="ID")
    parser.add_argument("-q", "--quiet", "--read-only", action="store_true", help="no effect")
    return lambda args: attaching.attach(RestClient(on_outage=say), args.id, sys.stderr.isatty())


def status(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("ids", nargs="+", type=job_id, metavar="ID")
    parser.add_argument("-v", "--verbose", action="store_true", help="say how each one ended")

    def run(args: argparse.Namespace) -> int:
        client = RestClient(on_outage=say)
        selection.statuses(client, args.ids)  # A wrong id is refused before the wait.
        jobs = client.wait_many(args.ids)["jobs"]
        client.reap(jobs)
        if args.verbose:
            selection.report_ends(client, jobs, verbose=True)
        else:
            job_text.stderr_warnings.report_jobs(jobs)
        return max(map(job_text.exit_code, jobs))

    return run


def wait(parser: argparse.ArgumentParser) -> Run:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("id", nargs="?", type=job_id, metavar="ID", help="default: the next to end")
    which.add_argument("-a", "--all", action="store_true", help="every job with --flags=waitable")
    parser.add_argument("-v", "--verbose", action="store_true", help="tell of successes too")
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
