import argparse
from functools import partial

from skerry.api.cli.render import resource_page
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError
from skerry.api.text import arguments
from skerry.jobspec import hostlist


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "nodes",
        nargs="?",
        type=arguments.parsed_by(hostlist.decode),
        metavar="NODES",
        help="draw just these: a name, or a hostlist such as node[0-3,8]",
    )
    arguments.add_instance(parser)
    forms = parser.add_mutually_exclusive_group()
    resource_page.add_arguments(forms)
    arguments.add_json(forms)
    forms.add_argument("--format", choices=("R", "jgf"), help="print one of Flux's formats")


def run(args: argparse.Namespace) -> int:
    client = RestClient(args.url, instance=args.instance)
    if args.nodes is not None:
        _show_nodes(args, client)
    elif args.json or args.format:
        arguments.print_json(client.resources(args.format))
    else:
        resource_page.print_cluster(args, client.resources(), partial(_with_jobs, client))
    return 0


def _show_nodes(args: argparse.Namespace, client: RestClient) -> None:
    if args.format or not args.nodes:
        args.usage_error("--format takes no NODES" if args.format else "give at least one node")
    nodes = [client.node(name) for name in dict.fromkeys(args.nodes)]
    if args.json:
        arguments.print_json({"nodes": nodes})
    else:
        resource_page.print_nodes(args, nodes)


def _with_jobs(client: RestClient, node: Json) -> Json:
    try:
        return client.node(node["name"])
    except RefusedError:  # The listing may be open to a caller who has no token.
        return node
