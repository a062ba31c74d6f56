"""The jobs that a command acts on: named by their ids, or picked by tag, name, state and user."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from skerry.api.client.rest import RestClient, batches
from skerry.api.text import arguments, job_text, say
from skerry.api.text.arguments import INSTANCE, Option
from skerry.jobspec.errors import SkerryError, quote

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import JobStatusView, JobView

_MOST_IDS_IN_QUERY = 250  # Proxies cut off a request line at 4 kB.

FILTERS = (
    Option(
        "--state STATE",
        "only jobs that are pending, held, running, active, inactive, unconfirmed (since a "
        "restore), or what the STATE column shows, such as failed; separate several with commas",
    ),
    Option("--name NAME", "only jobs with this name"),
    Option("--tag TAG", "only jobs with this tag"),
)
OPTIONS = (
    Option("ids ID", "the jobs, unless options select them", arguments.job_id, nargs="*"),
    Option("--all", "all your jobs that it applies to"),
    *FILTERS,
    Option("--user USER", "this user's jobs, or with `all`, everyone's (default: yours)"),
    INSTANCE,
)
USER = Option("--user USER", "only this user's jobs (default: all)")


def given_filters(args: argparse.Namespace) -> dict[str, str]:
    given = {"name": args.name, "tag": args.tag, "user": arguments.user(args), "state": args.state}
    return {key: value for key, value in given.items() if value is not None}


def client_for(args: argparse.Namespace) -> RestClient:
    """Return a client, once the arguments are found to make one selection."""
    if args.ids and (args.all or given_filters(args)):
        args.usage_error(
            "give either job ids or --all; --name, --tag, --state and --user go with --all"
        )
    if not (args.ids or args.all or given_filters(args).keys() - {"user"}):
        args.usage_error("give either job ids or --all, --tag, --name or --state")
    return RestClient(args.url, on_outage=say, instance=args.instance)


def by_tag(args: argparse.Namespace) -> dict[str, str] | None:
    """Return the arguments of a call about many jobs, if the daemon can pick them by itself."""
    if args.tag is None or args.name is not None or args.state is not None:
        return None
    return {"tag": args.tag, "user": "*" if args.user == "all" else args.user}


def picked(
    client: RestClient, args: argparse.Namespace, among: str | None, **more: str
) -> list[JobView]:
    """Return the selected jobs, oldest first, of those whose state is `among`."""
    filters = _own_filters(client, args) | more
    jobs = client.jobs(None, **filters | {"state": among or args.state})["jobs"]
    if jobs and among and args.state is not None:
        meant = {job["id"] for job in client.jobs(None, **filters)["jobs"]}
        jobs = [job for job in jobs if job["id"] in meant]
    return list(reversed(jobs))


def sparing_on_end(args: argparse.Namespace, jobs: list[JobView]) -> list[JobView]:
    """Leave out the on-end jobs that wait for others to end, unless a name or a user is given."""
    if args.name is not None or args.user is not None:
        return jobs
    return [job for job in jobs if not (job["on_end_of"] and job["state"] == "DEPEND")]


def refuse_empty(client: RestClient, args: argparse.Namespace, needed: str | None = None) -> None:
    """Raise an error for an empty selection, unless there just is nothing to do.

    It is an error if a name fits no job at all, or if the selected jobs are not as `needed`.
    """
    filters, given = _own_filters(client, args), given_filters(args)
    selection = " ".join(f"--{key} {quote(value)}" for key, value in given.items())
    if given.keys() - {"user"} and client.jobs(1, **filters)["jobs"]:
        if needed:
            raise SkerryError(f"no job that matches {selection} is {needed}")
    elif given.keys() - {"state"} and not client.jobs(1, **filters | {"state": None})["jobs"]:
        whose = "" if args.user else f" of {filters['user']}"
        raise SkerryError(f"no job{whose} in this instance matches {selection}")


def _own_filters(client: RestClient, args: argparse.Namespace) -> dict[str, str]:
    """Return the filters, narrowed to the caller's jobs (even an admin's) if no user is named."""
    filters = given_filters(args)
    return filters | {"user": client.whoami()["user"]} if args.user is None else filters


def id_filters(ids: Sequence[str]) -> Iterator[str]:
    """Yield the values of the `id` filter for as many listings as these ids need."""
    return (",".join(some) for some in batches(ids, _MOST_IDS_IN_QUERY))


def in_full(client: RestClient, ids: Sequence[str]) -> list[JobView]:
    """Return the whole jobs in the order given, from whichever instance they are in."""
    listings = (client.jobs(None, id=some, tree="true") for some in id_filters(ids))
    found = {job["id"]: job for listing in listings for job in listing["jobs"]}
    return [found.get(job_id) or client.job(job_id) for job_id in ids]


def statuses(client: RestClient, ids: Sequence[str]) -> list[JobStatusView]:
    """Return the jobs' statuses. An unknown id is an error."""
    found = []
    for some in batches(ids):
        reply = client.status_many(some)
        if reply["unknown"]:
            raise SkerryError(no_such_job(reply["unknown"][0]))
        found += reply["jobs"]
    return found


def report_ends(
    client: RestClient, statuses: Sequence[JobStatusView], *, verbose: bool = False
) -> None:
    """Report the jobs' warnings and bad ends on stderr; with `verbose`, good ends too."""
    quiet = (None,) if verbose else (None, "COMPLETED")
    job_text.stderr_warnings.report_jobs(job for job in statuses if job["result"] in quiet)
    for job in in_full(client, [job["id"] for job in statuses if job["result"] not in quiet]):
        job_text.report_end(job)


def no_such_job(job_id: str) -> str:
    return f"there is no job {quote(job_id)}"
