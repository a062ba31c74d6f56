import argparse

from skerry.api.cli.commands import nodes
from skerry.api.client.rest import RestClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nodes.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return nodes.change(args, RestClient.remove_node)
