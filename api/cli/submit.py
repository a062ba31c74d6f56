import argparse

from skerry.api.cli import _submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _submission.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _submission.submit(args, _submission.prepare(args))
    return 0
