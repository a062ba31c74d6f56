import argparse

from skerry.api.cli import _arguments, _job_text
from skerry.api.client import Client, RefusedError
from skerry.api.text import counted, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_ids_or_all(parser)


def run(args: argparse.Namespace) -> int:
    _arguments.check_ids_or_all(args)
    client = Client(args.url, on_outage=say)
    ids = args.ids
    if args.all:
        jobs = client.jobs(None, state="active", **_arguments.filters_for_all(args, client))["jobs"]
        # Waiting jobs go first, or they would start on what the running ones give up.
        ids = [job["id"] for job in sorted(jobs, key=_job_text.is_pending, reverse=True)]
    refusals = 0
    for job_id in ids:
        try:
            client.cancel(job_id)
        except RefusedError as error:
            say(str(error))
            refusals += 1
    if args.all:
        say(f"canceled {counted(len(ids) - refusals, 'job')}")
    return 1 if refusals else 0
