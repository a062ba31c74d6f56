import argparse

from skerry.api.cli import _arguments, _job_text
from skerry.api.client import Client, Json
from skerry.api.text import REHEARSAL_NOTICE, columns, say

_HEADINGS = ("ID", "USER", "NAME", "STATE", "TASKS", "NODES", "TIME", "INFO")
_NAME_WIDTH = 32
_RESULTS = ("completed", "failed", "canceled", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ids", nargs="*", type=_arguments.job_id, metavar="ID", help="only these jobs"
    )
    parser.add_argument(
        "--state",
        help="pending, running, active, inactive, or what the STATE column shows, such as failed; "
        "separate several with commas",
    )
    _arguments.add_filters(parser)
    parser.add_argument(
        "--limit",
        type=_arguments.parsed_by(_arguments.whole_number),
        default=100,
        metavar="N",
        help="list at most this many; 0 lists all (default: 100)",
    )
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    listing = _listing(args)
    if args.json:
        _arguments.print_json(listing)
        return 0
    print("\n".join(columns([_HEADINGS, *map(_row, listing["jobs"])])), flush=True)
    if listing["next"] is not None:
        say(f"these are the newest {args.limit:,}; `--limit 0` lists all")
    if listing["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")
    return 0


def _listing(args: argparse.Namespace) -> Json:
    """The daemon selects by state; the result is looked at here."""
    states = args.state.lower().split(",") if args.state else []
    results = {None, *(state.upper() for state in states if state in _RESULTS)}
    by_result = len(results) > 1 and "inactive" not in states
    return Client(args.url, on_outage=say).jobs(
        args.limit or None,
        (lambda job: job["result"] in results) if by_result else None,
        id=args.ids,
        state=["inactive" if state in _RESULTS else state for state in states],
        **_arguments.filters(args),
    )


def _row(job: Json) -> tuple[object, ...]:
    name = job["name"]
    return (
        job["id"],
        job["user"],
        name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}...",
        _job_text.status(job),
        job["ntasks"] or "-",
        job["nnodes"] or "-",
        _job_text.run_time(job) or "-",
        _job_text.reason(job) or _job_text.nodelist(job),
    )
