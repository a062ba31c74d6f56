"""The commands about nodes: `resources`, `drain`, `undrain`, `remove` and `rescan`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from skerry.api.cli.render import resource_page
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import RefusedError
from skerry.api.text import arguments
from skerry.api.text.arguments import INSTANCE, JSON, Option, command, one_of
from skerry.api.text.resource_text import render_node_states, render_nodes
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import NodeView

_HOSTLIST = "a name, or a hostlist such as node[0-3,8]"
_NODES = Option("nodes NODES", _HOSTLIST, hostlist.decode)
_NODES_OR_ALL = Option("nodes NODES", f"{_HOSTLIST} (default: all)", hostlist.decode, nargs="?")
_FORMAT = Option("--format", "print one of Flux's formats (default: a map)", choices=("R", "jgf"))


@command(_NODES_OR_ALL, INSTANCE, one_of(resource_page.DETAILS, JSON, _FORMAT))
def resources(args: argparse.Namespace) -> None:
    client = RestClient(args.url, instance=args.instance)
    if args.nodes is not None:
        _show_nodes(args, client)
    elif args.format:
        arguments.print_json(client.resources_as(args.format))
    elif args.json:
        arguments.print_json(client.resources())
    else:
        resource_page.print_cluster(args, client.resources(), partial(_with_jobs, client))


def _show_nodes(args: argparse.Namespace, client: RestClient) -> None:
    if args.format or not args.nodes:
        args.usage_error("--format takes no NODES" if args.format else "give at least one node")
    nodes: list[NodeView] = [client.node(name) for name in dict.fromkeys(args.nodes)]
    if args.json:
        arguments.print_json({"nodes": nodes})
    else:
        resource_page.print_nodes(args, nodes)


def _with_jobs(client: RestClient, node: NodeView) -> NodeView:
    try:
        return client.node(node["name"])
    except RefusedError:  # The listing may be open to a caller who has no token.
        return node


@command(_NODES, JSON, Option("reason REASON", "shown with them, and to jobs that wait", nargs="*"))
def drain(args: argparse.Namespace) -> None:
    _change(args, partial(RestClient.drain, reason=" ".join(args.reason)))


@command(_NODES, JSON)
def undrain(args: argparse.Namespace) -> None:
    _change(args, RestClient.undrain)


@command(_NODES, JSON)
def remove(args: argparse.Namespace) -> None:
    _change(args, RestClient.remove_node)


@command(_NODES_OR_ALL, JSON)
def rescan(args: argparse.Namespace) -> None:
    _change(args, RestClient.rescan, render_nodes)


def _change(
    args: argparse.Namespace,
    apply: Callable[[RestClient, str], NodeView],
    render: Callable[[list[NodeView]], str] = render_node_states,
) -> None:
    """Apply a change to each named node, or to none if any name is unknown."""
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
