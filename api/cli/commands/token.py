import argparse
import time

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.text import arguments, columns, say

_HEADINGS = ("ID", "USER", "ROLE", "CREATED", "EXPIRES", "LABEL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        metavar="ACTION", required=True, parser_class=argparse.ArgumentParser
    )

    def add(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return actions.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=f"example:\n  skerry token {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    create = add("create", "make a token and print it, this once", "ada --role read-only")
    create.add_argument("user", metavar="USER", help="under a root daemon, a Unix account")
    create.add_argument(
        "--role", choices=("admin", "user", "read-only"), default="user", help="default: user"
    )
    create.add_argument("--label", help="a note on what it is for")
    create.add_argument("--lifetime", metavar="TIME", help="such as 90d (default: until revoked)")
    arguments.add_json(create)
    create.set_defaults(act=_create)

    listing = add("list", "list tokens, without their secrets", "--json")
    arguments.add_json(listing)
    listing.set_defaults(act=_list)

    revoke = add("revoke", "end tokens at once; their jobs carry on", "3")
    revoke.add_argument(
        "ids", nargs="+", type=arguments.parsed_by(arguments.whole_number), metavar="ID"
    )
    revoke.set_defaults(act=_revoke)

    confirm = add("confirm", "turn on tokens that are off since a backup was restored", "3 4")
    confirm.add_argument(
        "ids", nargs="*", type=arguments.parsed_by(arguments.whole_number), metavar="ID"
    )
    confirm.add_argument("--all", action="store_true", help="all that are off")
    confirm.set_defaults(act=_confirm, usage_error=confirm.error)

    for action in create, listing, revoke, confirm:
        action.add_argument("--url", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    args.act(RestClient(args.url), args)
    return 0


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
        print("\n".join(columns([_HEADINGS, *map(_row, listing["tokens"])])))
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


def _in_words(token: Json) -> str:
    return f"token {token['id']} for {token['user']}, with the role {token['role']}"


def _row(token: Json) -> tuple[object, ...]:
    created, expires = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "never"
        for moment in (token["t_created"], token["t_expires"])
    )
    role = token["role"] if token["confirmed"] else f"{token['role']} (off)"
    return token["id"], token["user"], role, created, expires, token["label"] or ""
