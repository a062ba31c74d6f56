"""The jobs that a command acts on: named by their ids, or picked by tag, name, state and user."""

import argparse
from collections.abc import Callable, Iterator, Sequence

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError
from skerry.api.text import arguments, counted, job_text, job_warnings, say
from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.wording import quote

MOST_IDS = 100_000  # in the body of one call
_MOST_IDS_IN_QUERY = 250  # Proxies cut off a request line at 4 kB.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", type=arguments.job_id, metavar="ID")
    parser.add_argument(
        "--all",
        action="store_true",
        help="all your jobs that it applies to; with `--user all`, everyone's",
    )
    arguments.add_filters(parser)
    arguments.add_instance(parser)


def client_for(args: argparse.Namespace) -> RestClient:
    """Also checks that the arguments make one selection."""
    if args.ids and (args.all or arguments.filters(args)):
        args.usage_error(
            "give either job ids or --all; --name, --tag, --state and --user go with --all"
        )
    if not (args.ids or args.all or arguments.filters(args).keys() - {"user"}):
        args.usage_error("give either job ids or --all, --tag, --name or --state")
    return RestClient(args.url, on_outage=say, instance=args.instance)


def by_tag(args: argparse.Namespace) -> Json | None:
    """The arguments of a call about many jobs, if the daemon can pick them by itself."""
    if args.tag is None or args.name is not None or args.state is not None:
        return None
    return {"tag": args.tag, "user": "*" if args.user == "all" else args.user}


def picked(
    client: RestClient, args: argparse.Namespace, among: str | None, **more: str
) -> list[Json]:
    """Oldest first. `among` is the state that the command can do something about."""
    filters = _filters(client, args) | more
    jobs = client.jobs(None, **filters | {"state": among or args.state})["jobs"]
    if jobs and among and args.state is not None:
        meant = {job["id"] for job in client.jobs(None, **filters)["jobs"]}
        jobs = [job for job in jobs if job["id"] in meant]
    return list(reversed(jobs))


def refuse_empty(client: RestClient, args: argparse.Namespace, needed: str | None = None) -> None:
    """For when nothing was picked. That is fine only where there just is nothing to do.

    It is an error if a name fits no job at all, or if the selected jobs are not as `needed`.
    """
    filters, given = _filters(client, args), arguments.filters(args)
    selection = " ".join(f"--{key} {quote(value)}" for key, value in given.items())
    if given.keys() - {"user"} and client.jobs(1, **filters)["jobs"]:
        if needed:
            raise SkerryError(f"no job that matches {selection} is {needed}")
    elif given.keys() - {"state"} and not client.jobs(1, **filters | {"state": None})["jobs"]:
        whose = "" if args.user else f" of {filters['user']}"
        raise SkerryError(f"no job{whose} in this instance matches {selection}")


def _filters(client: RestClient, args: argparse.Namespace) -> dict[str, str]:
    """The jobs are the caller's own, even for an admin, unless a user is named."""
    filters = arguments.filters(args)
    return filters | {"user": client.whoami()["user"]} if args.user is None else filters


def batches(ids: Sequence[str], size: int = MOST_IDS) -> Iterator[Sequence[str]]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def id_filters(ids: Sequence[str]) -> Iterator[str]:
    """Values for the `id` filter of as many listings as these need."""
    return (",".join(some) for some in batches(ids, _MOST_IDS_IN_QUERY))


def in_full(client: RestClient, ids: Sequence[str]) -> list[Json]:
    """In the order given, from whichever instance they are in."""
    listings = (client.jobs(None, id=some, tree="true") for some in id_filters(ids))
    found = {job["id"]: job for listing in listings for job in listing["jobs"]}
    return [found.get(job_id) or client.job(job_id) for job_id in ids]


def statuses(client: RestClient, ids: Sequence[str]) -> list[Json]:
    """An unknown id is an error."""
    found: list[Json] = []
    for some in batches(ids):
        reply = client.status_many(some)
        if reply["unknown"]:
            raise SkerryError(no_such_job(reply["unknown"][0]))
        found += reply["jobs"]
    return found


def tell_of(client: RestClient, statuses: Sequence[Json], *, verbose: bool = False) -> None:
    """The jobs' warnings, and how each has ended that did so badly; with `verbose`, well too."""
    untold = (None,) if verbose else (None, "COMPLETED")
    job_warnings.on_stderr.of_jobs(job for job in statuses if job["result"] in untold)
    for job in in_full(client, [job["id"] for job in statuses if job["result"] not in untold]):
        job_text.tell_end(job)


def no_such_job(job_id: str) -> str:
    return f"there is no job {quote(job_id)}"


def _is_in_doubt(job: Json) -> bool:
    """Whether a restore has lost the result of a job that it depends on."""
    reason = job["reason"] or {}
    return reason.get("code") == "restored" and "job" in reason


def change_waiting(
    args: argparse.Namespace,
    verb: str,
    change: Callable[[RestClient, str], Json],
    *,
    among: str = "pending",
    newest_first: bool = False,
) -> int:
    """Goes on past a job that is refused."""
    client = client_for(args)
    jobs = [] if args.ids else picked(client, args, among)
    in_doubt = {}
    if among == "held" and not args.ids:
        jobs += picked(client, args, "unconfirmed", tree="true")
        jobs.sort(key=lambda job: jobid.decode(job["id"]))
        in_doubt = {job["id"]: job["reason"]["message"] for job in jobs if _is_in_doubt(job)}
    ids = list(dict.fromkeys(args.ids or [job["id"] for job in jobs]))
    if not ids:
        refuse_empty(client, args, among)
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
