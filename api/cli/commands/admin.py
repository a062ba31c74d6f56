"""An admin's commands: `token` and `backup`."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.api.client.rest import RestClient
from skerry.api.text import arguments, print_table, say
from skerry.api.text.arguments import Run
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.scheduler.model.views.access import TokenView


_HEADINGS = ("ID", "USER", "ROLE", "CREATED", "EXPIRES", "LABEL")
_Action = Callable[[RestClient, argparse.Namespace], None]


def token(parser: argparse.ArgumentParser) -> Run:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, act: _Action, summary: str, example: str) -> argparse.ArgumentParser:
        action = arguments.add_command(actions.add_parser, f"token {name}", summary, example)
        action.add_argument("--url", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        action.set_defaults(act=act)
        return action

    create = add("create", _create, "make a token and print it, this once", "ada --role read-only")
    create.add_argument("user", metavar="USER", help="under a root daemon, a Unix account")
    create.add_argument(
        "--role", choices=("admin", "user", "read-only"), default="user", help="default: user"
    )
    create.add_argument("--label", help="a note on what it is for")
    create.add_argument("--lifetime", metavar="TIME", help="such as 90d (default: until revoked)")
    arguments.add_json(create)

    arguments.add_json(add("list", _list, "list tokens, without their secrets", "--json"))

    revoke = add("revoke", _revoke, "end tokens at once; their jobs carry on", "3")
    revoke.add_argument("ids", nargs="+", type=arguments.count, metavar="ID")

    confirm = add("confirm", _confirm, "turn on tokens that a restored backup left off", "3 4")
    confirm.add_argument("ids", nargs="*", type=arguments.count, metavar="ID")
    confirm.add_argument("--all", action="store_true", help="all that are off")
    return lambda args: args.act(RestClient(args.url), args)


def _create(client: RestClient, args: argparse.Namespace) -> None:
    made = client.create_token(args.user, args.role, args.label, args.lifetime)
    if args.json:
        arguments.print_json(made)
    else:
        print(made["token"], flush=True)
        say(f"made {_in_words(made)}; it cannot be shown again")
    for warning in made["warnings"]:
        say(warning)


def _list(client: RestClient, args: argparse.Namespace) -> None:
    listing = client.tokens()
    if args.json:
        arguments.print_json(listing)
    else:
        print_table([_HEADINGS, *map(_row, listing["tokens"])])
        if off := [str(token["id"]) for token in listing["tokens"] if not token["confirmed"]]:
            say(
                f"off since a backup was restored, as they may have been revoked after it: "
                f"{', '.join(off)}; use `skerry token confirm` or `skerry token revoke`"
            )


def _revoke(client: RestClient, args: argparse.Namespace) -> None:
    for id in dict.fromkeys(args.ids):
        say(f"revoked {_in_words(client.revoke_token(id))}")


def _confirm(client: RestClient, args: argparse.Namespace) -> None:
    if bool(args.ids) == args.all:
        args.usage_error("give either token ids or --all")
    ids = args.ids or [token["id"] for token in client.tokens()["tokens"] if not token["confirmed"]]
    for id in dict.fromkeys(ids):
        say(f"confirmed {_in_words(client.confirm_token(id))}")


def _in_words(token: TokenView) -> str:
    return f"token {token['id']} for {token['user']}, with the role {token['role']}"


def _row(token: TokenView) -> tuple[object, ...]:
    created, expires = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "never"
        for moment in (token["t_created"], token["t_expires"])
    )
    role = token["role"] if token["confirmed"] else f"{token['role']} (off)"
    return token["id"], token["user"], role, created, expires, token["label"] or ""


def backup(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("file", type=Path, metavar="FILE", help="a new file for the copy")
    return _backup


def _backup(args: argparse.Namespace) -> None:
    # Replacing a file could destroy an earlier backup, or the daemon's own database.
    if os.path.lexists(args.file):
        raise SkerryError(f"{args.file} exists; choose another name, or remove it first")
    if not args.file.parent.is_dir():
        raise SkerryError(f"there is no directory {args.file.parent}")
    with tempfile.TemporaryDirectory(prefix=".skerry-", dir=args.file.parent) as directory:
        partial = Path(directory, "partial")
        partial.touch(mode=0o600)  # It holds users' environments.
        with partial.open("wb") as copy:
            copy.writelines(RestClient(args.url).backup())
            copy.flush()
            os.fsync(copy)
        partial.rename(args.file)
