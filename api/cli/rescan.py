import argparse

from skerry.api.cli import _nodes
from skerry.api.client import Client
from skerry.api.resource_text import render_nodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _nodes.add_arguments(parser, every_by_default=True)


def run(args: argparse.Namespace) -> int:
    return _nodes.change(args, Client.rescan, render_nodes)
