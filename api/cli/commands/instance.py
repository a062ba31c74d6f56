"""The commands that describe an instance as a whole: `instance`, `queues` and `usage`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from skerry.api.client.rest import RestClient
from skerry.api.text import arguments, columns, job_text, print_table, say
from skerry.api.text.arguments import Run
from skerry.api.text.resource_text import REHEARSAL_NOTICE
from skerry.jobspec import duration

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import InstanceView
    from skerry.scheduler.model.views.queues import QueueSummaryView


_HEADINGS = "QUEUE", "WAITING", "RUNNING", "LIMITS FOR A JOB", "CAPS ON ALL", "DEFAULTS", "REQUIRES"


def instance(parser: argparse.ArgumentParser) -> Run:
    arguments.add_instance(parser)
    arguments.add_json(parser)
    return _instance


def _instance(args: argparse.Namespace) -> None:
    client = RestClient(args.url, instance=args.instance)
    instance = client.instance()
    if args.json:
        arguments.print_json(instance)
        return
    print_table([*_instance_rows(instance), ("daemon", client.address)])
    if instance["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")


def _instance_rows(instance: InstanceView) -> Iterator[tuple[str, object]]:
    yield "instance", f"{instance['id']} ({instance['name']})" if instance["id"] else "the top one"
    yield "depth", instance["depth"]
    if instance["depth"] > 1:
        yield "path", " > ".join(instance["path"])
    yield "nodes", instance["nodes"]
    yield "ends", job_text.timestamp(instance["expiration"]) or "at no set time"


def queues(parser: argparse.ArgumentParser) -> Run:
    arguments.add_json(parser)
    return _queues


def _queues(args: argparse.Namespace) -> None:
    listing = RestClient(args.url).queues()
    if args.json:
        arguments.print_json(listing)
        return
    tables: list[list[tuple[object, ...]]] = []
    if listing["queues"]:
        tables.append([_HEADINGS, *map(_queue_row, listing["queues"])])
    else:
        say("there are no named queues here, so all jobs wait in one")
    if caps := listing["user_caps"]:
        rows = [("(each other)" if user == "*" else user, _settings(caps[user])) for user in caps]
        tables.append([("USER", "CAPS"), *sorted(rows, key=lambda row: row[0].startswith("("))])
    if tables:
        print("\n\n".join("\n".join(columns(table)) for table in tables))


def _queue_row(queue: QueueSummaryView) -> tuple[object, ...]:
    return (
        f"{queue['name']} (default)" if queue["default"] else queue["name"],
        queue["waiting"],
        queue["running"],
        _settings(queue["limits"]),
        _settings(queue["caps"]),
        _settings(queue["defaults"]),
        ", ".join(queue["requires"]) or "-",
    )


def _settings(settings: Mapping[str, Any]) -> str:
    described = (
        f"{name} {duration.describe(value) if name in ('duration', 'grace') else value}"
        for name, value in settings.items()
    )
    return ", ".join(described) or "-"


def usage(parser: argparse.ArgumentParser) -> Run:
    past = arguments.parsed_by(partial(arguments.moment, ahead=False))
    parser.add_argument(
        "--since", type=past, metavar="WHEN", help="this long ago, or a time: 7d, 08:00, 2030-01-31"
    )
    parser.add_argument("--until", type=past, metavar="WHEN", help="default: now")
    parser.add_argument("--user", help="only this user's jobs")
    parser.add_argument("--by", choices=("user", "queue"), default="user", help="default: user")
    arguments.add_instance(parser)
    arguments.add_json(parser)
    return _usage


def _usage(args: argparse.Namespace) -> None:
    if args.since and args.until and args.since > args.until:
        args.usage_error("--since is later than --until")
    client = RestClient(args.url, instance=args.instance)
    report = client.usage(args.since, args.until, arguments.user(args), args.by)
    if args.json:
        arguments.print_json(report)
        return
    rows = [(r["name"], r["jobs"], r["core_hours"], r["gpu_hours"]) for r in report["usage"]]
    if len(rows) > 1:
        _, jobs, cores, gpus = zip(*rows, strict=True)
        rows.append(("(all)", sum(jobs), sum(cores), sum(gpus)))
    cells = [(name or "-", f"{n:,}", f"{core:,.2f}", f"{gpu:,.2f}") for name, n, core, gpu in rows]
    print_table([(args.by.upper(), "JOBS", "CORE-HOURS", "GPU-HOURS"), *cells])
    since = job_text.timestamp(report["since"]) or "the start"
    print(f"\nFrom {since} to {job_text.timestamp(report['until'])}.")
