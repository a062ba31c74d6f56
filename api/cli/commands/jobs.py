"""The commands that show jobs: `jobs`, `show` and `why`."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from skerry.api.cli import selection
from skerry.api.cli.render import job_details
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import RefusedError
from skerry.api.text import arguments, columns, job_text, print_table, printable, say, shortened
from skerry.api.text.arguments import INSTANCE, JOB, JSON, Option, command, one_of
from skerry.api.text.job_text import timestamp
from skerry.api.text.resource_text import REHEARSAL_NOTICE
from skerry.jobspec import duration, jobid, size

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import JobPageView, JobView

_HEADINGS = ("ID", "QUEUE", "USER", "NAME", "STATE", "TASKS", "NODES", "TIME", "INFO")
_NAME_WIDTH = 32
_DEFAULT_LIMIT = 100
_LIMIT_HELP = f"list at most this many; 0 lists all (default: {_DEFAULT_LIMIT}, or all the ids)"
_WATCH_SECONDS = 1.0
_NESTED_JOBS = _KEPT_FILES = 10


@command(
    Option("ids ID", "only these jobs", arguments.job_id, nargs="*"),
    *selection.FILTERS,
    selection.USER,
    Option("-q --queue NAME", "only jobs in this queue"),
    INSTANCE,
    Option("--tree", "with the jobs nested inside them"),
    Option("--limit N", _LIMIT_HELP, arguments.whole_number),
    one_of(JSON, Option("--watch", "keep the list up to date, until Ctrl-C")),
)
def jobs(args: argparse.Namespace) -> None:
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    if args.limit is None:
        args.limit = max(_DEFAULT_LIMIT, len(args.ids))
    selection.statuses(client, args.ids)  # A wrong id is an error, and not an empty list.
    if args.watch:
        _watch(client, args)
    listing = _listing(client, args)
    if args.json:
        arguments.print_json(listing)
        return
    print("\n".join(_table(client, args, listing["jobs"])), flush=True)
    if listing["next"] is not None:
        say(f"these are the newest {args.limit:,}; `--limit 0` lists all")
    if listing["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")


def _listing(client: RestClient, args: argparse.Namespace) -> JobPageView:
    def listed(**where: str | None) -> JobPageView:
        filters = selection.given_filters(args) | where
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
    return {**pages[0], "jobs": shown, "next": shown[-1]["id"] if has_more else None}


def _table(client: RestClient, args: argparse.Namespace, jobs: list[JobView]) -> list[str]:
    nested = _as_tree(_with_owners(client, args, jobs)) if args.tree else ((j, 0) for j in jobs)
    rows = [_row(job, depth) for job, depth in nested]
    has_queues = any(job["queue"] for job in jobs)
    return columns([[each if has_queues or each != "QUEUE" else "" for each in _HEADINGS], *rows])


def _with_owners(
    client: RestClient, args: argparse.Namespace, jobs: list[JobView]
) -> list[JobView]:
    """Add the jobs that the listed ones are nested in, which a filter or the limit left out."""
    known = {job["id"]: job for job in jobs}
    asked = {client.instance()["id"]}
    while True:
        owners = (job["instance"] for job in known.values() if job["id"] not in args.ids)
        if not (missing := {id for id in owners if id} - known.keys() - asked):
            break
        asked |= missing
        with suppress(RefusedError):  # Its record has been deleted.
            known |= {job["id"]: job for job in selection.in_full(client, list(missing))}
    return sorted(known.values(), key=lambda job: jobid.decode(job["id"]), reverse=True)


def _as_tree(jobs: list[JobView]) -> Iterator[tuple[JobView, int]]:
    """Yield each job with its depth, followed by the jobs inside it."""
    ids = {job["id"] for job in jobs}
    inside: dict[str | None, list[JobView]] = defaultdict(list)
    for job in reversed(jobs):
        inside[job["instance"] if job["instance"] in ids else None].append(job)
    stack = [(job, 0) for job in inside[None]]
    while stack:
        job, depth = stack.pop()
        yield job, depth
        stack += [(child, depth + 1) for child in inside[job["id"]]]


def _row(job: JobView, depth: int) -> tuple[object, ...]:
    notes = [job_text.reason(job) or job_text.nodelist(job)]
    if job["attempt"] > 1:
        notes.append(f"attempt {job['attempt']}")
    if job["group"]:
        notes.append(f"group {job['group']}")
    return (
        "  " * depth + job["id"],
        job["queue"] or "",
        job["user"],
        shortened(job["name"], _NAME_WIDTH),
        job_text.status(job),
        job["ntasks"] or "-",
        job["nnodes"] or "-",
        _run_time(job) or "-",
        "; ".join(filter(None, notes)),
    )


def _run_time(job: JobView) -> str:
    return "" if job["t_run"] is None else duration.describe(job_text.run_time(job))


def _watch(client: RestClient, args: argparse.Namespace) -> NoReturn:
    """Redraw a terminal every second. A pipe gets the list again when a job's state changes."""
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


def _document(name: str, help: str) -> Option:
    return Option(f"--{name}", help, dest="document", action="store_const", const=name)


@command(
    JOB,
    one_of(
        JSON,
        _document("jobspec", "print its jobspec"),
        _document("R", "print its resources, as R"),
        _document("eventlog", "print its event log"),
        _document("processes", "print its live processes with their CPUs and GPUs, as JSON"),
    ),
)
def show(args: argparse.Namespace) -> None:
    client = RestClient(args.url)
    if args.document == "eventlog":
        for line in client.read(args.id, args.document).splitlines():
            print(json.dumps(json.loads(line)))  # as ASCII: notes hold other people's text
    elif args.document:
        arguments.print_json(json.loads(client.read(args.id, args.document)))
    elif args.json:
        arguments.print_json(client.job(args.id))
    else:
        rows = _details(client, client.job(args.id))
        print_table(row for row in rows if row[1] not in (None, ""))


def _details(client: RestClient, job: JobView) -> Iterator[tuple[str, object]]:
    live = None
    if job["state"] in ("RUN", "CLEANUP"):
        with suppress(RefusedError):  # It is another user's.
            live = client.processes(job["id"])
    yield "id", job["id"]
    yield "name", job["name"]
    yield "user", job["user"]
    yield "state", job_text.status(job)
    yield "reason", job_text.reason(job)
    yield "exit code", job["exit_code"]
    yield "command", shlex.join(job["command"] or ())
    yield "tasks", job["ntasks"]
    yield "nodes", job["nnodes"]
    yield "instance", job["instance"]
    yield "queue", job["queue"]
    yield "group", job["group"]
    yield "on the end of", job["on_end_of"]
    yield from _labelled("dependencies", _dependencies(client, job))
    yield "urgency", job["urgency"]
    yield "tags", ", ".join(job["tags"])
    yield "time limit", duration.describe(job["duration"]) if job["duration"] else "none"
    yield "submitted", timestamp(job["t_submit"])
    yield "started", timestamp(job["t_run"])
    yield "ended", timestamp(job["t_inactive"])
    if job["state"] == "RUN":
        yield "expires", timestamp(job["expiration"])
    yield "run time", _run_time(job)
    yield from _labelled("attempts", _attempts(client, job))
    yield from _labelled("placement", job_details.placement_lines(job["placement"]))
    ports = (f"{name} at {at['node']}:{at['port']}" for name, at in job["ports"].items())
    yield from _labelled("ports", ports)
    yield from _labelled("processes", job_details.process_lines(live) if live else ())
    yield from job_details.usage_rows((live or job)["usage"])
    yield "stdout", job["stdout_path"]
    yield "stderr", job["stderr_path"]
    yield from _labelled("kept files", _kept_files(client, job))
    yield from _labelled("nested jobs", _nested_jobs(client, job))
    for warning in job["warnings"]:
        yield "warning", warning


def _labelled(label: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, line) for number, line in enumerate(lines))


def _dependencies(client: RestClient, job: JobView) -> Iterator[str]:
    with suppress(RefusedError):  # It is another user's.
        attributes = client.jobspec(job["id"])["attributes"] or {}
        for each in (attributes.get("system") or {}).get("dependencies", ()):
            scheme, value = each["scheme"], each["value"]
            yield f"{scheme} {timestamp(float(value)) if scheme == 'begin-time' else value}"


def _attempts(client: RestClient, job: JobView) -> Iterator[str]:
    if job["attempt"] <= (0 if job_text.is_pending(job) else 1):
        return
    try:
        attempts = client.attempts(job["id"])["attempts"]
    except RefusedError:  # It is another user's.
        yield str(job["attempt"])
        return
    for each in attempts:
        where = f"{timestamp(each['t_run']) or 'never started'} on {job_text.nodelist(each)}"
        yield f"{each['attempt']}. {where}: {job_text.ending(each)}"


def _kept_files(client: RestClient, job: JobView) -> Iterator[str]:
    if job["state"] != "INACTIVE":
        return
    with suppress(RefusedError):  # It is another user's.
        kept = client.files(job["id"], _KEPT_FILES)
        yield from (f"{file['path']} ({size.describe(file['size'])})" for file in kept["files"])
        if more := kept["total"] - len(kept["files"]):
            yield f"and {more:,} more: `skerry fetch --list {job['id']}`"


def _nested_jobs(client: RestClient, job: JobView) -> Iterator[str]:
    if not job["nested"] or job_text.is_pending(job):
        return
    with suppress(RefusedError):
        listing = client.jobs(_NESTED_JOBS, instance=job["id"])
        for each in reversed(listing["jobs"]):
            yield f"{job_text.sentence(each)} ({each['name']})"
        if listing["next"]:
            yield f"and older ones: `skerry jobs --instance {job['id']}`"


@command(JOB, JSON)
def why(args: argparse.Namespace) -> None:
    job = RestClient(args.url).job(args.id)
    if args.json:
        arguments.print_json({key: job[key] for key in ("id", "state", "result", "reason")})
    else:
        print(printable(job_text.sentence(job)))
        for warning in job["warnings"] if job["state"] in ("RUN", "CLEANUP") else ():
            print(printable(f"warning: {warning}"))
