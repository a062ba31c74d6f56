"""The commands about nodes: `resources`, `discover`, `drain`, `undrain`, `remove`, `rescan`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.api.cli.render import resource_page
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import RefusedError
from skerry.api.text import arguments
from skerry.api.text.arguments import Run, option
from skerry.api.text.resource_text import render_node_states, render_nodes
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import NodeView


def resources(parser: argparse.ArgumentParser) -> Run:
    help = "draw just these: a name, or a hostlist such as node[0-3,8]"
    option(parser, "nodes NODES", help, hostlist.decode, nargs="?")
    arguments.add_instance(parser)
    forms = parser.add_mutually_exclusive_group()
    resource_page.add_arguments(forms)
    arguments.add_json(forms)
    option(forms, "--format", "print one of Flux's formats", choices=("R", "jgf"))
    return _resources


def _resources(args: argparse.Namespace) -> None:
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


def discover(parser: argparse.ArgumentParser) -> Run:
    add = partial(option, parser)
    add("--config FILE", "the TOML file of `skerry serve`", Path)
    add("--topology FILE", "a recorded machine, in place of this one", Path)
    add("--nodes N", "that many copies of it", arguments.at_least_one)
    add("--reserve-cpus LIST", "OS CPU numbers to keep for the system", arguments.number_list)
    add("--use-isolated", "take isolcpus cores in", action=argparse.BooleanOptionalAction)
    forms = parser.add_mutually_exclusive_group()
    resource_page.add_arguments(forms)
    arguments.add_json(forms)
    return _discover


def _discover(args: argparse.Namespace) -> None:
    # These load the scheduler, which --help does not need.
    from skerry.api.cli import serve_options
    from skerry.scheduler.service.listing import survey

    listing = survey(serve_options.settings_from(args).source)
    if args.json:
        arguments.print_json(listing)
    else:
        resource_page.print_cluster(args, listing)


def drain(parser: argparse.ArgumentParser) -> Run:
    _add_nodes(parser)
    option(parser, "reason REASON", "shown with the nodes, and to jobs that wait", nargs="*")
    return lambda args: _change(args, partial(RestClient.drain, reason=" ".join(args.reason)))


def undrain(parser: argparse.ArgumentParser) -> Run:
    _add_nodes(parser)
    return lambda args: _change(args, RestClient.undrain)


def remove(parser: argparse.ArgumentParser) -> Run:
    _add_nodes(parser)
    return lambda args: _change(args, RestClient.remove_node)


def rescan(parser: argparse.ArgumentParser) -> Run:
    _add_nodes(parser, every_by_default=True)
    return lambda args: _change(args, RestClient.rescan, render_nodes)


def _add_nodes(parser: argparse.ArgumentParser, *, every_by_default: bool = False) -> None:
    help = "a name, or a hostlist such as node[0-3,8]" + " (default: all)" * every_by_default
    option(parser, "nodes NODES", help, hostlist.decode, nargs="?" if every_by_default else None)
    arguments.add_json(parser)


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
