import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError
from skerry.api.text import arguments, columns, job_text, say
from skerry.api.text.resource_text import REHEARSAL_NOTICE
from skerry.jobspec import jobid

_HEADINGS = ("ID", "QUEUE", "USER", "NAME", "STATE", "TASKS", "NODES", "TIME", "INFO")
_NAME_WIDTH = 32
_DEFAULT_LIMIT = 100
_WATCH_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ids", nargs="*", type=arguments.job_id, metavar="ID", help="only these jobs"
    )
    arguments.add_filters(parser)
    parser.add_argument("-q", "--queue", metavar="NAME", help="only jobs in this queue")
    arguments.add_instance(parser)
    parser.add_argument("--tree", action="store_true", help="with the jobs nested inside them")
    parser.add_argument(
        "--limit",
        type=arguments.parsed_by(arguments.whole_number),
        metavar="N",
        help=f"list at most this many; 0 lists all (default: {_DEFAULT_LIMIT}, or all the ids)",
    )
    forms = parser.add_mutually_exclusive_group()
    arguments.add_json(forms)
    forms.add_argument(
        "--watch", action="store_true", help="keep the list up to date, until Ctrl-C"
    )


def run(args: argparse.Namespace) -> int:
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    if args.limit is None:
        args.limit = max(_DEFAULT_LIMIT, len(args.ids))
    selection.statuses(client, args.ids)  # A wrong id is an error, and not an empty list.
    if args.watch:
        _watch(client, args)
    listing = _listing(client, args)
    if args.json:
        arguments.print_json(listing)
        return 0
    print("\n".join(_table(client, args, listing["jobs"])), flush=True)
    if listing["next"] is not None:
        say(f"these are the newest {args.limit:,}; `--limit 0` lists all")
    if listing["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")
    return 0


def _listing(client: RestClient, args: argparse.Namespace) -> Json:
    def listed(**where: str | None) -> Json:
        filters = arguments.filters(args) | where
        return client.jobs(args.limit or None, queue=args.queue, **filters)

    if not args.ids:
        return listed(tree="true" if args.tree else None)
    pages = [listed(id=some, tree="true") for some in selection.id_filters(args.ids)]
    if args.tree:
        owners = selection.in_full(client, args.ids)
        pages += [listed(instance=job["id"], tree="true") for job in owners if job["nested"]]
    found = {job["id"]: job for page in pages for job in page["jobs"]}
    jobs = [found[job_id] for job_id in sorted(found, key=jobid.decode, reverse=True)]
    shown = jobs[: args.limit or None]
    has_more = len(shown) < len(jobs) or any(page["next"] for page in pages)
    return pages[0] | {"jobs": shown, "next": shown[-1]["id"] if has_more else None}


def _table(client: RestClient, args: argparse.Namespace, jobs: list[Json]) -> list[str]:
    if args.tree:
        rows = [_row(job, depth) for job, depth in _as_tree(_with_owners(client, args, jobs))]
    else:
        rows = [_row(job, 0) for job in jobs]
    has_queues = any(job["queue"] for job in jobs)
    return columns([[each if has_queues or each != "QUEUE" else "" for each in _HEADINGS], *rows])


def _with_owners(client: RestClient, args: argparse.Namespace, jobs: list[Json]) -> list[Json]:
    """A filter or the limit may have left out the job that a listed one is nested in."""
    known = {job["id"]: job for job in jobs}
    roots = {None, client.instance()["id"]}
    while missing := {job["instance"] for job in known.values() if job["id"] not in args.ids} - (
        known.keys() | roots
    ):
        roots |= missing
        with suppress(RefusedError):  # Its record has been deleted.
            known |= {job["id"]: job for job in selection.in_full(client, list(missing))}
    return sorted(known.values(), key=lambda job: jobid.decode(job["id"]), reverse=True)


def _as_tree(jobs: list[Json]) -> Iterator[tuple[Json, int]]:
    """Each job with its depth, followed by those inside it."""
    ids = {job["id"] for job in jobs}
    inside: dict[str | None, list[Json]] = defaultdict(list)
    for job in reversed(jobs):
        inside[job["instance"] if job["instance"] in ids else None].append(job)
    stack = [(job, 0) for job in inside[None]]
    while stack:
        job, depth = stack.pop()
        yield job, depth
        stack += [(child, depth + 1) for child in inside[job["id"]]]


def _row(job: Json, depth: int) -> tuple[object, ...]:
    name = job["name"]
    notes = [job_text.reason(job) or job_text.nodelist(job)]
    if job["attempt"] > 1:
        notes.append(f"attempt {job['attempt']}")
    if job["group"]:
        notes.append(f"group {job['group']}")
    return (
        "  " * depth + job["id"],
        job["queue"] or "",
        job["user"],
        name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}...",
        job_text.status(job),
        job["ntasks"] or "-",
        job["nnodes"] or "-",
        job_text.run_time(job) or "-",
        "; ".join(filter(None, notes)),
    )


def _watch(client: RestClient, args: argparse.Namespace) -> NoReturn:
    """Redraws a terminal; anything else gets the list again when a job's state has changed."""
    shown = None
    while True:
        listing = _listing(client, args)
        lines = _table(client, args, listing["jobs"])
        notice = [REHEARSAL_NOTICE] * listing["rehearsal"]
        if sys.stdout.isatty():
            _draw(notice + lines)
        elif shown != (shown := [(job["id"], job["state"]) for job in listing["jobs"]]):
            print("\n".join(notice + lines), end="\n\n", flush=True)
        time.sleep(_WATCH_SECONDS)


def _draw(lines: list[str]) -> None:
    from shutil import get_terminal_size

    # Wrapping is off meanwhile, so that the terminal itself cuts a long line.
    page = "".join(f"\x1b[K{line}\n" for line in lines[: max(1, get_terminal_size().lines - 1)])
    print(f"\x1b[H\x1b[?7l{page}\x1b[?7h\x1b[J", end="", flush=True)
