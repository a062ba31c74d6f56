import argparse
from collections.abc import Iterator

from skerry.api.client import address
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.text import arguments, columns, job_text
from skerry.api.text.resource_text import REHEARSAL_NOTICE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_instance(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    instance = RestClient(args.url, instance=args.instance).instance()
    if args.json:
        arguments.print_json(instance)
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
    yield "ends", job_text.moment(instance["expiration"]) or "at no set time"
