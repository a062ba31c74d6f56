import argparse

from skerry.api.cli import _selection
from skerry.api.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return _selection.change_waiting(args, "held", Client.hold)
