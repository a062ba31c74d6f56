import argparse

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Holding the head of the queue first would let the others start in its place.
    return selection.change_waiting(args, "held", RestClient.hold, newest_first=True)
