import argparse
from collections.abc import Iterator

from skerry.api import address
from skerry.api.cli import _arguments, _job_text
from skerry.api.client import Client, Json
from skerry.api.resource_text import REHEARSAL_NOTICE
from skerry.api.text import columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_instance(parser)
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    instance = Client(args.url, instance=args.instance).instance()
    if args.json:
        _arguments.print_json(instance)
        return 0
    print("\n".join(columns([*_rows(instance), ("daemon", address.resolve(args.url))])))
    if instance["rehearsal"]:
        print(f"\n{REHEARSAL_NOTICE}")
    return 0


def _rows(instance: Json) -> Iterator[tuple[str, object]]:
    yield "instance", f"{instance['id']} ({instance['name']})" if instance["id"] else "the top one"
    yield "depth", instance["depth"]
    if instance["depth"] > 1:
        yield "path", " > ".join(instance["path"])
    yield "nodes", instance["nodes"]
    yield "ends", _job_text.moment(instance["expiration"]) or "at no set time"
