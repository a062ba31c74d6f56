import argparse

from skerry.api.submit import submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    submission.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    submission.submit(args, submission.prepare(args))
    return 0
