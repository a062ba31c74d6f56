"""The commands that change jobs: `cancel`, `hold`, `release`, `update` and `acknowledge`."""

import argparse
from collections.abc import Callable, Sequence

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient, batches
from skerry.api.client.transport import RefusedError
from skerry.api.text import arguments, counted, job_text, say
from skerry.api.text.arguments import URGENCY, Option, command, group
from skerry.jobspec import duration, jobid

_LIMIT_HELP = f"{arguments.TIME_LIMIT_HELP} (default: as it is)"


@command(*selection.OPTIONS)
def cancel(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    if args.ids:
        return 1 if _cancel_ids(client, args.ids)[1] else 0
    if tagged := selection.by_tag(args):
        canceled, refusals = client.cancel_many(**tagged)["canceled"], 0
    else:
        # Waiting jobs go first, or they would start on what the running ones give up.
        jobs = sorted(selection.picked(client, args, "active"), key=job_text.is_pending)
        if not jobs:  # Jobs that have ended need no cancel, unless they are what was asked for.
            selection.refuse_empty(client, args, args.state and "active")
        canceled, refusals = _cancel_ids(client, [job["id"] for job in reversed(jobs)])
    say(f"canceled {counted(canceled, 'job')}")
    return 1 if refusals else 0


def _cancel_ids(client: RestClient, ids: Sequence[str]) -> tuple[int, int]:
    """Cancel all that may be canceled. Return how many were active, and how many were refused."""
    canceled = refusals = 0
    for some in batches(ids):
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


@command(*selection.OPTIONS)
def acknowledge(args: argparse.Namespace) -> None:
    client = selection.client_for(args)
    failed = [] if args.ids else selection.picked(client, args, "failed,timeout,canceled")
    if not (args.ids or failed):
        selection.refuse_empty(client, args)
    for job_id in args.ids or [job["id"] for job in failed]:
        client.acknowledge(job_id)


@command(*selection.OPTIONS)
def hold(args: argparse.Namespace) -> int:
    # Holding the head of the queue first would let the others start in its place.
    return _change_waiting(args, "held", RestClient.hold, newest_first=True)


@command(*selection.OPTIONS)
def release(args: argparse.Namespace) -> int:
    change = _release_named if args.ids else RestClient.release
    return _change_waiting(args, "released", change, among="held")


def _release_named(client: RestClient, job_id: str) -> None:
    """Release a job wholly. Confirming a restored one leaves an older hold, which --all keeps."""
    job = client.release(job_id)
    if job["urgency"] == 0 and job["state"] != "INACTIVE":
        client.release(job_id)


@command(
    *selection.OPTIONS,
    group("changes", URGENCY, Option("-t --time-limit TIME", _LIMIT_HELP, duration.parse_limit)),
)
def update(args: argparse.Namespace) -> int:
    if args.urgency is None and args.time_limit is None:
        args.usage_error("give --urgency or -t")
    return _change_waiting(
        args, "updated", lambda client, job_id: client.update(job_id, args.urgency, args.time_limit)
    )


def _change_waiting(
    args: argparse.Namespace,
    verb: str,
    change: Callable[[RestClient, str], object],
    *,
    among: str = "pending",
    newest_first: bool = False,
) -> int:
    """Apply `change` to each selected job, going on past any that is refused."""
    client = selection.client_for(args)
    jobs = [] if args.ids else selection.picked(client, args, among)
    in_doubt = {}
    if among == "held" and not args.ids:
        jobs += selection.picked(client, args, "unconfirmed", tree="true")
        jobs.sort(key=lambda job: jobid.decode(job["id"]))
        for job in jobs:  # A restore may have lost the result of a job that it depends on.
            if (reason := job["reason"]) and reason["code"] == "restored" and "job" in reason:
                in_doubt[job["id"]] = reason["message"]
    ids = list(dict.fromkeys(args.ids or [job["id"] for job in jobs]))
    if not ids:
        selection.refuse_empty(client, args, among)
    if newest_first:
        ids.sort(key=jobid.decode, reverse=True)
    refusals = len(in_doubt)
    for job_id in ids:
        if job_id in in_doubt:
            say(f"{job_id}: {in_doubt[job_id]}")
            continue
        try:
            change(client, job_id)
        except RefusedError as error:
            say(str(error))
            refusals += 1
    if not args.ids:
        say(f"{verb} {counted(len(ids) - refusals, 'job')}")
    return 1 if refusals else 0
