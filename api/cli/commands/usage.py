import argparse
from functools import partial

from skerry.api.client.rest import RestClient
from skerry.api.text import arguments, columns, job_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    past = arguments.parsed_by(partial(arguments.moment, ahead=False))
    parser.add_argument(
        "--since", type=past, metavar="WHEN", help="this long ago, or a time: 7d, 08:00, 2030-01-31"
    )
    parser.add_argument("--until", type=past, metavar="WHEN", help="default: now")
    parser.add_argument("--user", help="only this user's jobs")
    parser.add_argument("--by", choices=("user", "queue"), default="user", help="default: user")
    arguments.add_instance(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.since and args.until and args.since > args.until:
        args.usage_error("--since is later than --until")
    user = None if args.user == "all" else args.user
    report = RestClient(args.url, instance=args.instance).usage(
        args.since, args.until, user, args.by
    )
    if args.json:
        arguments.print_json(report)
        return 0
    rows = report["usage"]
    if len(rows) > 1:
        totals = {key: sum(row[key] for row in rows) for key in ("jobs", "core_hours", "gpu_hours")}
        rows = [*rows, {"name": "(all)", **totals}]
    cells = [
        (
            row["name"] or "-",
            f"{row['jobs']:,}",
            f"{row['core_hours']:,.2f}",
            f"{row['gpu_hours']:,.2f}",
        )
        for row in rows
    ]
    print("\n".join(columns([(args.by.upper(), "JOBS", "CORE-HOURS", "GPU-HOURS"), *cells])))
    since = job_text.moment(report["since"]) or "the start"
    print(f"\nFrom {since} to {job_text.moment(report['until'])}.")
    return 0
