import argparse

from skerry.api.cli import _selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    client = _selection.client_for(args)
    failed = [] if args.ids else _selection.picked(client, args, "failed,timeout,canceled")
    if not (args.ids or failed):
        _selection.refuse_empty(client, args)
    for job_id in args.ids or [job["id"] for job in failed]:
        client.acknowledge(job_id)
    return 0
