import argparse
import math
import time
from collections.abc import Iterable, Iterator

from skerry.api.cli import _arguments, _job_text
from skerry.api.client import Client, Json
from skerry.api.text import say
from skerry.jobspec import duration

_TIMED_OUT = 124  # as timeout(1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_ids_or_all(parser)
    parser.add_argument(
        "--timeout",
        type=_arguments.parsed_by(duration.parse),
        default=math.inf,
        metavar="TIME",
        help=f"give up after this long, such as 90s or 2h, and exit {_TIMED_OUT}",
    )
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    _arguments.check_ids_or_all(args)
    client = Client(args.url, on_outage=say)
    deadline = time.monotonic() + args.timeout
    # Looking all ids up first reports a wrong one now, rather than after the others have ended.
    chosen: Iterable[Json] = (
        _all_jobs(client, _arguments.filters_for_all(args, client))
        if args.all
        else [client.job(job_id) for job_id in dict.fromkeys(args.ids)]
    )
    jobs, code = [], 0
    for job in chosen:
        if job["state"] != "INACTIVE":
            job = client.wait(job["id"], deadline - time.monotonic())
        jobs.append(job)
        if job["state"] != "INACTIVE":
            say(f"gave up after {duration.describe(args.timeout)}: {_job_text.sentence(job)}")
            code = _TIMED_OUT
            break
        if job["result"] != "COMPLETED":
            say(_job_text.sentence(job))
        code = max(code, _job_text.exit_code(job))
    if args.json:
        _arguments.print_json({"jobs": jobs})
    return code


def _all_jobs(client: Client, filters: dict[str, str]) -> Iterator[Json]:
    """Oldest first, then whatever was submitted meanwhile, until nothing is active."""
    # A tag or a name picks out one piece of work, whose early failures must count too.
    state = None if filters.keys() & {"tag", "name"} else "active"
    seen: set[str] = set()
    while True:
        listing = client.jobs(None, state=state, **filters)
        fresh = [job for job in reversed(listing["jobs"]) if job["id"] not in seen]
        if not fresh:
            return
        seen.update(job["id"] for job in fresh)
        yield from fresh
