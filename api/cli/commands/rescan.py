import argparse

from skerry.api.cli.commands import nodes
from skerry.api.client.rest import RestClient
from skerry.api.text.resource_text import render_nodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nodes.add_arguments(parser, every_by_default=True)


def run(args: argparse.Namespace) -> int:
    return nodes.change(args, RestClient.rescan, render_nodes)
