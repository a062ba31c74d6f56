import argparse

from skerry.api.cli.commands import nodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nodes.add_arguments(parser)
    parser.add_argument(
        "reason", nargs="*", metavar="REASON", help="shown with the nodes, and to jobs that wait"
    )


def run(args: argparse.Namespace) -> int:
    return nodes.change(args, lambda client, node: client.drain(node, " ".join(args.reason)))
