"""`agent`, which adds this machine to a daemon."""

import argparse
import asyncio
import contextlib
import os
import signal
from pathlib import Path

from skerry.api.agent import join
from skerry.api.cli import daemon_log, serve_options
from skerry.api.cli.serve_options import path
from skerry.api.text import counted, printable
from skerry.api.text.arguments import Option, command
from skerry.jobspec.errors import FormatError, SkerryError, quote
from skerry.scheduler.graph import assembly
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.node.options import AgentOptions

_AS_FOR_SERVE = ("reserve-cpus", "use-isolated", "containment", "mps", "ignore-xids")


def _address(text: str) -> tuple[str, int]:
    if text.startswith(("http://", "https://", "unix:")):
        raise FormatError(f"{quote(text)} is for clients; give the address of `serve --agents`")
    return serve_options.host_and_port(text.removeprefix("tcp://"))


@command(
    Option("--join HOST:PORT", "the daemon's --agents address", _address, required=True),
    Option("--join-token-file FILE", "holds the join secret (default: $SKERRY_JOIN_TOKEN)", path),
    Option("--name NAME", "of the node (default: the host name)", assembly.name),
    Option(
        "--state DIR",
        "for the node's identity, its jobs' journal and their output in transit "
        "(default: ~/.local/state/skerry-agents/node-NAME)",
        path,
    ),
    Option(
        "--topology FILE",
        "rehearse as a recorded machine, or as the node of this name in a cluster's file; "
        "listings say which nodes are simulated (default: none)",
        path,
    ),
    Option(
        "--properties LIST",
        "for --requires and queues, such as ssd,fast (default: none)",
        lambda text: assembly.properties(text.replace(",", " ").split()),
        default=(),
    ),
    Option("--leave", "when stopped or lost, end its jobs and remove the node (default: off)"),
    *serve_options.some(*_AS_FOR_SERVE, "log-level", "log-format"),
)
def agent(args: argparse.Namespace) -> None:
    import uvloop

    daemon_log.start(args.log_format, args.log_level)
    options = AgentOptions(
        join=[args.join],
        name=args.name,
        state=args.state,
        topology=args.topology,
        properties=args.properties,
        leave=args.leave,
        **serve_options.given_in(args, _AS_FOR_SERVE),
    )
    uvloop.run(_serve(options, _secret(args.join_token_file)))


async def _serve(options: AgentOptions, secret: str) -> None:
    def announce(node: Node, state: Path) -> None:
        cores, gpus = len(node.inventory.cores), len(node.inventory.gpus)
        what = f"{counted(cores, 'core')} and {counted(gpus, 'GPU')}"
        rehearsal = " (a rehearsal)" if options.topology else ""
        _say(f"Joined as {node.name}, with {what}{rehearsal}; state is kept in {state}")

    serving = asyncio.create_task(join(options, secret, on_join=announce))
    loop = asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, lambda: serving.cancelling() or serving.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        _say(f"Dismissed: {await serving}")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # Whoever read it may be gone, and the node must stay.
        print(printable(line), flush=True)


def _secret(file: Path | None) -> str:
    given = os.environ.pop("SKERRY_JOIN_TOKEN", "")
    secret = (file.read_text("utf-8-sig", "surrogateescape") if file else given).strip()
    if file and not secret:
        raise SkerryError(f"{file} is empty")
    if not secret:
        raise SkerryError(
            "the join secret is missing: set SKERRY_JOIN_TOKEN, or pass --join-token-file; "
            "the daemon keeps it in the file `join-token` of its state directory"
        )
    return secret
