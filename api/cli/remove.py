import argparse

from skerry.api.cli import _nodes
from skerry.api.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _nodes.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return _nodes.change(args, Client.remove_node)
