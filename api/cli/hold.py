import argparse

from skerry.api.cli import _selection
from skerry.api.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Holding the head of the queue first would let the others start in its place.
    return _selection.change_waiting(args, "held", Client.hold, newest_first=True)
