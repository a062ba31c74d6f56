"""Rank 0: it gathers the followers, serves the instance, and runs the command."""

import asyncio
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from shlex import quote
from signal import Signals

from skerry.api.server.http.server import Server, open_server
from skerry.api.start.allocation import find_end
from skerry.api.start.launchers import Request, slurm_step, without_launcher
from skerry.api.start.offer import Offer
from skerry.api.start.peers import LeaderChannel, Peers
from skerry.api.start.reaper import Reaper
from skerry.api.start.session import Session
from skerry.api.text import counted, say
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.runtime import Home, open_home

_TOKEN_LABEL = "the command of skerry start"
_UNBINDING = {
    "mpirun": "mpirun --bind-to none",
    "mpiexec": "mpiexec -bind-to none",
    "PALS": "mpiexec --cpu-bind none",
    "jsrun": "jsrun -c ALL_CPUS --bind=none",
}


async def lead(request: Request, reaper: Reaper) -> int:
    """Do the leader's work, and return its exit code."""
    async with AsyncExitStack() as stack:
        peers = None
        if request.world.size > 1:
            channel = LeaderChannel(request.world, request.settings.agents)
            peers = Peers(request, stack.enter_context(closing(channel)))
            stack.push_async_callback(peers.dismiss)
            await peers.connect()
        ends_at = find_end(request.environ, request.time_limit)
        home, server = await _open(request, reaper, peers, ends_at, stack)
        runtime = server.runtime
        session = Session(request, runtime.services.lifetime, reaper)
        token = stack.enter_context(runtime.services.access.temporary_token(_TOKEN_LABEL))
        serving = asyncio.create_task(server.until_stopped())
        stack.push_async_callback(asyncio.wait_for, serving, None)
        stack.callback(server.stop)
        stack.callback(runtime.hub.dismiss_all)  # any that the user added
        if peers:
            # Before the hub closes, which agents would take for an outage.
            stack.push_async_callback(peers.dismiss)
            complete = asyncio.create_task(runtime.hub.until_up(len(peers.nodes) - 1))
            watching = asyncio.create_task(_watch(peers, session, complete))
            stack.callback(watching.cancel)
        stack.push_async_callback(session.end)
        if peers:
            stack.callback(complete.cancel)
            assert runtime.hub.address, "there are ranks, but no hub"
            peers.invite(runtime.hub.address[1])
            while not (complete.done() or session.interrupted.done()):
                await asyncio.wait([complete], timeout=0.2)
                if watching.done():
                    watching.result()
                peers.check_late(runtime.services.lifetime.down)
            if session.interrupted.done():
                return 128 + session.interrupted.result()
        _announce(request, peers, ends_at, home, server)
        ours = {"SKERRY_URL": f"unix:{home.socket}", "SKERRY_TOKEN": token}
        return await session.run(without_launcher(request.environ) | ours)


async def _open(
    request: Request, reaper: Reaper, peers: Peers | None, end: float | None, stack: AsyncExitStack
) -> tuple[Home, Server]:
    """Open a daemon on what the ranks offer."""
    own = Offer(request, request.settings)
    for note in own.notes:
        say(note)
    if peers:
        await peers.collect_offers(own)
    settings = replace(own.settings, ends_at=end, carries_over=request.keeps_state, is_private=True)
    if peers:
        settings = replace(settings, agents=peers.agents, join_secret=peers.join_secret)
        settings = replace(settings, agent_nodes=[*peers.nodes.values()][1:], is_divided=True)
    state = state_dir.prepare(settings.state) if request.keeps_state else reaper.make_state_dir()
    runtime = reaper.make_runtime_dir()
    home = stack.enter_context(open_home(own.machines, state, runtime / "skerry.sock", runtime))
    # Only with the database's lock is it certain that they are not another daemon's.
    reaper.note("shepherds", state)
    opening = open_server(settings, home, on_tcp=request.listens)
    return home, await stack.enter_async_context(opening)


async def _watch(peers: Peers, session: Session, complete: asyncio.Task[None]) -> None:
    """Pass on the followers' signals. A failure is raised only until the instance is complete."""
    while True:
        try:
            rank, number = await peers.ending()
            session.interrupt(f"{peers.describe([rank])} got {Signals(number).name}", number)
        except SkerryError as error:
            if not complete.done():
                raise
            say(str(error))


def _announce(
    request: Request, peers: Peers | None, ends_at: float | None, home: Home, server: Server
) -> None:
    """Tell the user what the instance has, how to reach it, and what goes unused."""
    nodes, rehearsal = server.runtime.services.lifetime.cluster.nodes, server.runtime.hub.rehearsal
    gpus = [gpu for node in nodes for gpu in node.inventory.gpus]
    amounts = counted(sum(len(node.inventory.cores) for node in nodes), "core")
    amounts += f", {counted(sum(not gpu.mig_mode for gpu in gpus), 'GPU')}"
    if slices := sum(len(gpu.slices) for gpu in gpus):
        amounts += f", {counted(slices, 'MIG slice')}"
    until = time.strftime(", until %F %T", time.localtime(ends_at)) if ends_at else ""
    names, host = hostlist.encode([node.name for node in nodes]), socket.gethostname()
    say(f"{'a rehearsal' if rehearsal else 'started'} with {amounts} on {names}{until}")
    say(f"to attach, in a shell on {host}: export SKERRY_URL={quote(f'unix:{home.socket}')}")
    if server.url:
        token = quote(str(home.state / state_dir.TOKEN))
        say(f"or: export SKERRY_URL={server.url} SKERRY_TOKEN=$(cat {token})")
    if not rehearsal:
        for warning in _warnings(request, nodes, list(peers.hosts.values()) if peers else [host]):
            say(f"warning: {warning}")


def _warnings(request: Request, nodes: Sequence[Node], hosts: Sequence[str]) -> Iterator[str]:
    """Yield what of the allocation goes unused. `hosts` has an entry for each rank."""
    launcher, environ = request.world.launcher, request.environ
    counts = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))  # 72(x2),36
    most = max(map(int, counts), default=0)
    if request.settings.head:
        nodes, hosts = nodes[1:], hosts[1:]
    if len(set(hosts)) < len(hosts):
        idle = len(hosts) - len(nodes)
        yield (
            "ranks that share a host have divided it, and a task cannot span their nodes"
            + (f" (no core was left for {counted(idle, 'rank')})" if idle else "")
            + "; launch one rank on each host to keep it whole"
        )
    elif launcher == "srun":
        bound = [node.name for node in nodes if len(node.inventory.cores) == 1]
        if bound and max(len(node.inventory.cores[0].cpus) for node in nodes) < most:
            yield (
                f"srun bound {hostlist.encode(bound)} to one core, of up to {most} "
                "CPUs a node in the allocation; for all of them use srun --whole --cpu-bind=none"
            )
    elif launcher in _UNBINDING:
        # Open MPI binds unasked, also to whole sockets.
        bound = [
            node.name
            for node in nodes
            if any(each.why == causes.AFFINITY.why for each in node.inventory.excluded)
            and (launcher == "mpirun" or len(node.inventory.cores) == 1)
            and not 0 < most <= sum(len(c.cpus) for c in node.inventory.cores)
        ]
        if bound:
            yield (
                f"{launcher} bound {hostlist.encode(bound)} to a part of the cores, and only that "
                f"part is offered; for all of them use {_UNBINDING[launcher]}"
            )
    if not (launcher or slurm_step(environ)) and environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
        yield (
            f"only this host is used, of the allocation's {environ['SLURM_JOB_NUM_NODES']}; "
            "for all of them use srun --ntasks-per-node=1 skerry start"
        )
    yield from dict.fromkeys(each for node in nodes for each in node.inventory.warnings)
