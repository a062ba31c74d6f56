"""Changing the state of several nodes."""

import argparse
from collections.abc import Callable

from skerry.api.cli import _arguments
from skerry.api.client import Client, Json
from skerry.api.text import render_node_states
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "nodes",
        type=_arguments.parsed_by(hostlist.decode),
        metavar="NODES",
        help="a name, or a hostlist such as node[0-3,8]",
    )
    _arguments.add_json(parser)


def change(args: argparse.Namespace, apply: Callable[[Client, str], Json]) -> int:
    """Changes nothing if any name is unknown."""
    if not args.nodes:
        args.usage_error("give at least one node")
    client = Client(args.url)
    known = dict.fromkeys(node["name"] for node in client.resources()["nodes"])
    if unknown := [name for name in args.nodes if name not in known]:
        raise SkerryError(
            f"no such node: {hostlist.encode(unknown)}; the nodes are {hostlist.encode(known)}"
        )
    nodes = [apply(client, name) for name in dict.fromkeys(args.nodes)]
    if args.json:
        _arguments.print_json({"nodes": nodes})
    else:
        print(render_node_states(nodes), end="")
    return 0
