import argparse

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.text import arguments, columns, say
from skerry.jobspec import duration

_HEADINGS = (
    "QUEUE",
    "WAITING",
    "RUNNING",
    "LIMITS FOR A JOB",
    "CAPS ON ALL",
    "DEFAULTS",
    "REQUIRES",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    listing = RestClient(args.url).queues()
    if args.json:
        arguments.print_json(listing)
        return 0
    tables: list[list[tuple[object, ...]]] = []
    if listing["queues"]:
        tables.append([_HEADINGS, *map(_row, listing["queues"])])
    else:
        say("there are no named queues here, so all jobs wait in one")
    if caps := listing["user_caps"]:
        rows = [("(each other)" if user == "*" else user, _settings(caps[user])) for user in caps]
        tables.append([("USER", "CAPS"), *sorted(rows, key=lambda row: row[0].startswith("("))])
    if tables:
        print("\n\n".join("\n".join(columns(table)) for table in tables))
    return 0


def _row(queue: Json) -> tuple[object, ...]:
    return (
        f"{queue['name']} (default)" if queue["default"] else queue["name"],
        queue["waiting"],
        queue["running"],
        _settings(queue["limits"]),
        _settings(queue["caps"]),
        _settings(queue["defaults"]),
        ", ".join(queue["requires"]) or "-",
    )


def _settings(settings: Json) -> str:
    described = (
        f"{name} {duration.describe(value) if name in ('duration', 'grace') else value}"
        for name, value in settings.items()
    )
    return ", ".join(described) or "-"
