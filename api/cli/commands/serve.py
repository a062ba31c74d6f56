"""`serve`, which runs the daemon and says how to reach it, and `discover`, which only looks."""

import argparse
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.api.cli import daemon_log, serve_options
from skerry.api.cli.render import resource_page
from skerry.api.text import arguments, printable
from skerry.api.text.arguments import JSON, command, one_of
from skerry.api.text.resource_text import render_resources

if TYPE_CHECKING:
    from skerry.api.server.http.server import Serving


@command(
    serve_options.CONFIG,
    *serve_options.some("topology", "nodes", "reserve-cpus", "use-isolated"),
    one_of(resource_page.DETAILS, JSON),
)
def discover(args: argparse.Namespace) -> None:
    from skerry.scheduler.service.listing import survey  # which --help does not need

    listing = survey(serve_options.settings_from(args).source)
    if args.json:
        arguments.print_json(listing)
    else:
        resource_page.print_cluster(args, listing)


@command(serve_options.CONFIG, *serve_options.OPTIONS.values())
def serve(args: argparse.Namespace) -> None:
    import uvloop

    from skerry.api.server.http.server import serve

    settings = serve_options.settings_from(args)
    daemon_log.start(settings.log_format, settings.log_level)
    uvloop.run(serve(settings, _announce))


def _announce(serving: "Serving") -> None:
    print(render_resources(serving.resources))
    print(*map(printable, _directions(serving)), sep="\n", flush=True)


def _for_agents(host: str, port: int, secret: Path | None) -> Iterator[str]:
    listening = f"[{host}]" if ":" in host else host
    reachable = socket.gethostname() if host in ("0.0.0.0", "::") else listening
    source = f"a copy of {secret}" if secret else "the same SKERRY_JOIN_TOKEN"
    flag = f" --join-token-file {shlex.quote(str(secret))}" if secret else ""
    yield f"Agents may join at {listening}:{port}. On each node, with {source}:"
    yield f"  skerry agent --join {reachable}:{port}{flag}"


def _directions(serving: "Serving") -> Iterator[str]:
    host = serving.url.host
    url = serving.url._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host))
    if url.scheme == "https" and url.host != host:
        url = url._replace(host=socket.gethostname())  # more likely to be on the certificate
    # The token itself stays out of the output, which often ends in a log.
    file = serving.token_file
    token = f"$(cat {shlex.quote(str(file))})" if file else "$SKERRY_TOKEN"
    curl = f'  curl -H "Authorization: Bearer {token}"'
    yield f"State is kept in {serving.state}"
    yield f"Listening on {serving.url} and unix:{serving.socket}"
    if not serving.is_default:
        yield "Another daemon has the default socket. For the skerry command to reach this one:"
        yield f"  export SKERRY_URL={shlex.quote(f'unix:{serving.socket}')}"
    if serving.agents:
        yield from _for_agents(*serving.agents, serving.join_token_file)
    yield serving.notice or "The daemon is root: each job runs as the user who submitted it."
    yield "Try:"
    yield f"{curl} {url}/v1/resources"
    yield f"""{curl} -d '{{"command": ["hostname"]}}' {url}/v1/jobs"""
