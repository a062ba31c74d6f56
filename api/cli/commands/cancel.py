import argparse
from collections.abc import Sequence

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import RefusedError
from skerry.api.text import counted, job_text, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    if args.ids:
        return 1 if cancel(client, args.ids)[1] else 0
    if tagged := selection.by_tag(args):
        canceled, refusals = client.cancel_many(**tagged)["canceled"], 0
    else:
        # Waiting jobs go first, or they would start on what the running ones give up.
        jobs = sorted(selection.picked(client, args, "active"), key=job_text.is_pending)
        if not jobs:  # Jobs that have ended need no cancel, unless they are what was asked for.
            selection.refuse_empty(client, args, args.state and "active")
        canceled, refusals = cancel(client, [job["id"] for job in reversed(jobs)])
    say(f"canceled {counted(canceled, 'job')}")
    return 1 if refusals else 0


def cancel(client: RestClient, ids: Sequence[str]) -> tuple[int, int]:
    """How many were active, and how many were refused. A refusal does not stop the others."""
    canceled = refusals = 0
    for some in selection.batches(ids):
        try:
            reply = client.cancel_many(some)
        except RefusedError as error:
            if not (forbidden := set(error.problem.get("forbidden", ()))):
                raise
            for job in selection.in_full(client, error.problem["forbidden"]):
                say(f"job {job['id']} belongs to {job['user']}, so it was not canceled")
            refusals += len(forbidden)
            reply = client.cancel_many([job_id for job_id in some if job_id not in forbidden])
        for job_id in reply["unknown"]:
            say(selection.no_such_job(job_id))
        canceled, refusals = canceled + reply["canceled"], refusals + len(reply["unknown"])
    return canceled, refusals
