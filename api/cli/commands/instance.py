"""The commands about a whole instance: `instance`, `queues`, `usage`, `token` and `backup`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.api.client.rest import RestClient
from skerry.api.text import arguments, columns, job_text, print_table, say
from skerry.api.text.arguments import INSTANCE, JSON, Option, Run, command
from skerry.api.text.resource_text import REHEARSAL_NOTICE
from skerry.jobspec import duration
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.scheduler.model.views.access import TokenView
    from skerry.scheduler.model.views.queues import QueueSummaryView

_HEADINGS = "QUEUE", "WAITING", "RUNNING", "LIMITS FOR A JOB", "CAPS ON ALL", "DEFAULTS", "REQUIRES"
_TOKEN_HEADINGS = "ID", "USER", "ROLE", "CREATED", "EXPIRES", "LABEL"
_TIMES = "duration", "grace", "detach_timeout"
_KEYS = "user", "queue"
_ROLES = "admin", "user", "read-only"

_past = partial(arguments.moment, ahead=False)


@command(INSTANCE, JSON)
def instance(args: argparse.Namespace) -> None:
    client = RestClient(args.url, instance=args.instance)
    instance = client.instance()
    if args.json:
        arguments.print_json(instance)
        return
    name = f"{instance['id']} ({instance['name']})" if instance["id"] else "the top one"
    rows: list[tuple[str, object]] = [("instance", name), ("depth", instance["depth"])]
    if instance["depth"] > 1:
        rows.append(("path", " > ".join(instance["path"])))
    end = job_text.timestamp(instance["expiration"]) or "at no set time"
    rows += [("nodes", instance["nodes"]), ("ends", end), ("daemon", client.transport.address)]
    print_table(rows)
    if instance["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")


@command(JSON)
def queues(args: argparse.Namespace) -> None:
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
    name = f"{queue['name']} (default)" if queue["default"] else queue["name"]
    rules = map(_settings, (queue["limits"], queue["caps"], queue["defaults"]))
    return name, queue["waiting"], queue["running"], *rules, ", ".join(queue["requires"]) or "-"


def _settings(settings: Mapping[str, Any]) -> str:
    described = (
        f"{name.replace('_', '-')} {duration.describe(value) if name in _TIMES else value}"
        for name, value in settings.items()
    )
    return ", ".join(described) or "-"


@command(
    Option("--since WHEN", "such as 7d (ago), 08:00 or 2030-01-31 (default: the start)", _past),
    Option("--until WHEN", "written likewise (default: now)", _past),
    Option("--user USER", "only this user's jobs"),
    Option("--by", "what a row stands for (default: user)", choices=_KEYS, default="user"),
    INSTANCE,
    JSON,
)
def usage(args: argparse.Namespace) -> None:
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


def token(parser: argparse.ArgumentParser) -> Run:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, action, summary, example in (
        ("create", _create, "make a token and print it, this once", "ada --role read-only"),
        ("list", _list, "list tokens, without their secrets", "--json"),
        ("revoke", _revoke, "end tokens at once; their jobs carry on", "3"),
        ("confirm", _confirm, "turn on tokens that a restored backup left off", "3 4"),
    ):
        subparser = arguments.add_command(actions.add_parser, f"token {name}", summary, example)
        subparser.allow_abbrev = True
        subparser.add_argument("--url", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        subparser.set_defaults(act=action(subparser))
    return lambda args: args.act(args)


@command(
    Option("user USER", "under a root daemon, a Unix account"),
    Option("--role", "what it may do (default: user)", choices=_ROLES, default="user"),
    Option("--label LABEL", "a note on what it is for (default: none)"),
    Option("--lifetime TIME", "such as 90d (default: until revoked)"),
    JSON,
)
def _create(args: argparse.Namespace) -> None:
    made = RestClient(args.url).create_token(args.user, args.role, args.label, args.lifetime)
    if args.json:
        arguments.print_json(made)
    else:
        print(made["token"], flush=True)
        say(f"made {_in_words(made)}; it cannot be shown again")
    for warning in made["warnings"]:
        say(warning)


@command(JSON)
def _list(args: argparse.Namespace) -> None:
    listing = RestClient(args.url).tokens()
    if args.json:
        arguments.print_json(listing)
    else:
        print_table([_TOKEN_HEADINGS, *map(_token_row, listing["tokens"])])
        if off := [str(token["id"]) for token in listing["tokens"] if not token["confirmed"]]:
            say(
                f"off since a backup was restored, as they may have been revoked after it: "
                f"{', '.join(off)}; use `skerry token confirm` or `skerry token revoke`"
            )


@command(Option("ids ID", "the tokens", arguments.whole_number, nargs="+"))
def _revoke(args: argparse.Namespace) -> None:
    client = RestClient(args.url)
    for id in dict.fromkeys(args.ids):
        say(f"revoked {_in_words(client.revoke_token(id))}")


@command(
    Option("ids ID", "the tokens", arguments.whole_number, nargs="*"),
    Option("--all", "all that are off"),
)
def _confirm(args: argparse.Namespace) -> None:
    client = RestClient(args.url)
    if bool(args.ids) == args.all:
        args.usage_error("give either token ids or --all")
    ids = args.ids or [token["id"] for token in client.tokens()["tokens"] if not token["confirmed"]]
    for id in dict.fromkeys(ids):
        say(f"confirmed {_in_words(client.confirm_token(id))}")


def _in_words(token: TokenView) -> str:
    return f"token {token['id']} for {token['user']}, with the role {token['role']}"


def _token_row(token: TokenView) -> tuple[object, ...]:
    created, expires = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "never"
        for moment in (token["t_created"], token["t_expires"])
    )
    role = token["role"] if token["confirmed"] else f"{token['role']} (off)"
    return token["id"], token["user"], role, created, expires, token["label"] or ""


@command(Option("file FILE", "a new file for the copy", Path))
def backup(args: argparse.Namespace) -> None:
    import tempfile  # slow to load

    # Replacing a file could destroy an earlier backup, or the daemon's own database.
    if os.path.lexists(args.file):
        raise SkerryError(f"{args.file} exists; choose another name, or remove it first")
    if not args.file.parent.is_dir():
        raise SkerryError(f"there is no directory {args.file.parent}")
    with tempfile.TemporaryDirectory(prefix=".skerry-", dir=args.file.parent) as directory:
        unfinished = Path(directory, "partial")
        unfinished.touch(mode=0o600)  # It holds users' environments.
        with unfinished.open("wb") as copy:
            copy.writelines(RestClient(args.url).backup())
            copy.flush()
            os.fsync(copy)
        unfinished.rename(args.file)
