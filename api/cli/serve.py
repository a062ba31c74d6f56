import argparse
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.api.address import Address
from skerry.api.cli import _serve_options
from skerry.api.text import printable, render_resources

if TYPE_CHECKING:
    from skerry.api.server.service import Serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a TOML file; any option can stand in it"
    )
    _serve_options.add_to(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from skerry.api.server.service import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    uvloop.run(serve(_serve_options.settings_from(args), _announce))
    return 0


def _announce(serving: "Serving") -> None:
    print(render_resources(serving.resources))
    print(*map(printable, _directions(serving)), sep="\n", flush=True)


def _directions(serving: "Serving") -> Iterator[str]:
    host, port = serving.tcp
    url = Address("http", "", {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    # The token itself stays out of the output, which often ends in a log.
    token = (
        f"$(cat {shlex.quote(str(serving.token_file))})" if serving.token_file else "$SKERRY_TOKEN"
    )
    curl = f'  curl -H "Authorization: Bearer {token}"'
    yield f"State is kept in {serving.state}"
    yield f"Listening on {Address('http', '', host, port)} and unix:{serving.socket}"
    if not serving.is_default:
        yield "Another daemon has the default socket. For the skerry command to reach this one:"
        yield f"  export SKERRY_URL={shlex.quote(f'unix:{serving.socket}')}"
    yield serving.notice or "The daemon is root: each job runs as the user who submitted it."
    yield "Try:"
    yield f"{curl} {url}/v1/resources"
    yield f"""{curl} -d '{{"command": ["hostname"]}}' {url}/v1/jobs"""
