"""Changing the state of several nodes."""

import argparse
from collections.abc import Callable

from skerry.api.cli import _arguments
from skerry.api.client import Client, Json
from skerry.api.resource_text import render_node_states
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError


def add_arguments(parser: argparse.ArgumentParser, *, every_by_default: bool = False) -> None:
    parser.add_argument(
        "nodes",
        nargs="?" if every_by_default else None,
        type=_arguments.parsed_by(hostlist.decode),
        metavar="NODES",
        help="a name, or a hostlist such as node[0-3,8]" + " (default: all)" * every_by_default,
    )
    _arguments.add_json(parser)


def change(
    args: argparse.Namespace,
    apply: Callable[[Client, str], Json],
    render: Callable[[list[Json]], str] = render_node_states,
) -> int:
    """Changes nothing if any name is unknown."""
    if args.nodes is not None and not args.nodes:
        args.usage_error("give at least one node")
    client = Client(args.url)
    known = dict.fromkeys(node["name"] for node in client.resources()["nodes"])
    names = args.nodes or known
    if unknown := [name for name in names if name not in known]:
        raise SkerryError(
            f"no such node: {hostlist.encode(unknown)}; the nodes are {hostlist.encode(known)}"
        )
    nodes = [apply(client, name) for name in dict.fromkeys(names)]
    if args.json:
        _arguments.print_json({"nodes": nodes})
    else:
        print(render(nodes), end="")
    return 0
