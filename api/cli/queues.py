import argparse

from skerry.api.cli import _arguments
from skerry.api.client import Client, Json
from skerry.api.text import columns, say
from skerry.jobspec import duration

_HEADINGS = ("QUEUE", "WAITING", "RUNNING", "LIMITS", "DEFAULTS", "REQUIRES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    listing = Client(args.url).queues()
    if args.json:
        _arguments.print_json(listing)
    elif listing["queues"]:
        print("\n".join(columns([_HEADINGS, *map(_row, listing["queues"])])))
    else:
        say("no queues are configured, so all jobs wait in one")
    return 0


def _row(queue: Json) -> tuple[object, ...]:
    return (
        f"{queue['name']} (default)" if queue["default"] else queue["name"],
        queue["waiting"],
        queue["running"],
        _settings(queue["limits"]),
        _settings(queue["defaults"]),
        ", ".join(queue["requires"]) or "-",
    )


def _settings(settings: Json) -> str:
    described = (
        f"{name} {duration.describe(value) if 'duration' in name else value}"
        for name, value in settings.items()
        if value is not None
    )
    return ", ".join(described) or "-"
