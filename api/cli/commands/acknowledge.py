import argparse

from skerry.api.cli import selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    failed = [] if args.ids else selection.picked(client, args, "failed,timeout,canceled")
    if not (args.ids or failed):
        selection.refuse_empty(client, args)
    for job_id in args.ids or [job["id"] for job in failed]:
        client.acknowledge(job_id)
    return 0
