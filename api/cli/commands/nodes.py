"""Changing the state of several nodes."""

import argparse
from collections.abc import Callable

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.text import arguments
from skerry.api.text.resource_text import render_node_states
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError


def add_arguments(parser: argparse.ArgumentParser, *, every_by_default: bool = False) -> None:
    parser.add_argument(
        "nodes",
        nargs="?" if every_by_default else None,
        type=arguments.parsed_by(hostlist.decode),
        metavar="NODES",
        help="a name, or a hostlist such as node[0-3,8]" + " (default: all)" * every_by_default,
    )
    arguments.add_json(parser)


def change(
    args: argparse.Namespace,
    apply: Callable[[RestClient, str], Json],
    render: Callable[[list[Json]], str] = render_node_states,
) -> int:
    """Changes nothing if any name is unknown."""
    if args.nodes is not None and not args.nodes:
        args.usage_error("give at least one node")
    client = RestClient(args.url)
    known = dict.fromkeys(node["name"] for node in client.resources()["nodes"])
    names = args.nodes or known
    if unknown := [name for name in names if name not in known]:
        raise SkerryError(
            f"no such node: {hostlist.encode(unknown)}; the nodes are {hostlist.encode(known)}"
        )
    nodes = [apply(client, name) for name in dict.fromkeys(names)]
    if args.json:
        arguments.print_json({"nodes": nodes})
    else:
        print(render(nodes), end="")
    return 0
