"""The first rank: it gathers the others, serves the instance, and runs the command."""

import asyncio
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from shlex import quote
from signal import Signals

from skerry.api.server.http.server import Server, open_server
from skerry.api.start import reaper
from skerry.api.start.allocation import find_end
from skerry.api.start.launchers import Request, slurm_step, without_launcher
from skerry.api.start.offer import Offer
from skerry.api.start.peers import Crew
from skerry.api.start.reaper import Janitor
from skerry.api.start.session import Life
from skerry.api.text import counted, say
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.runtime import Home, Runtime, open_home

_TOKEN_LABEL = "the command of skerry start"
_UNBINDING = {
    "mpirun": "mpirun --bind-to none",
    "mpiexec": "mpiexec -bind-to none",
    "PALS": "mpiexec --cpu-bind none",
    "jsrun": "jsrun -c ALL_CPUS --bind=none",
}


async def lead(request: Request, janitor: Janitor) -> int:
    """Do the first rank's work, and return its exit code."""
    async with AsyncExitStack() as stack:
        crew = None
        if request.place.size > 1:
            crew = stack.enter_context(closing(Crew(request)))
            stack.push_async_callback(crew.dismiss)
            await crew.call()
        return await _Leader(request, janitor, crew, stack).run()


class _Leader:
    def __init__(
        self, request: Request, janitor: Janitor, crew: Crew | None, stack: AsyncExitStack
    ) -> None:
        self._request, self._janitor, self._crew, self._stack = request, janitor, crew, stack
        self._ends_at = find_end(request.environ, request.time_limit)
        self._is_complete = False
        self._failure: SkerryError | None = None

    async def run(self) -> int:
        request = self._request
        home, server = await self._open()
        runtime = server.runtime
        life = Life(request, runtime.daemon, runtime.core)
        token = self._stack.enter_context(runtime.services.access.temporary_token(_TOKEN_LABEL))
        serving = asyncio.create_task(server.until_stopped())
        self._stack.push_async_callback(asyncio.wait_for, serving, None)
        self._stack.callback(server.stop)
        self._stack.callback(runtime.hub.dismiss_all)  # any that the user added
        if self._crew:
            # Before the hub closes, which agents would take for an outage.
            self._stack.push_async_callback(self._crew.dismiss)
            self._stack.callback(asyncio.create_task(self._watch_peers(self._crew, life)).cancel)
        self._stack.push_async_callback(life.end)
        if self._crew and not await self._enlist(self._crew, runtime, life):
            return 128 + life.interrupted.result().signal
        self._is_complete = True
        self._introduce(home, server)
        ours = {"SKERRY_URL": f"unix:{home.socket}", "SKERRY_TOKEN": token}
        return await life.run(without_launcher(request.environ) | ours, self._janitor)

    async def _open(self) -> tuple[Home, Server]:
        request, crew = self._request, self._crew
        own = Offer(request, request.settings)
        for note in own.notes:
            say(note)
        if crew:
            await crew.survey(own)
        settings = replace(
            own.settings,
            ends_at=self._ends_at,
            carries_over=request.keeps_state,
            is_private=True,
            agent_nodes=[(each.name, each.inventory) for each in crew.members[1:]] if crew else [],
        )
        if crew:
            agents, secret = crew.channel.agents, crew.join_secret
            settings = replace(settings, agents=agents, join_secret=secret, is_divided=True)
        if request.keeps_state:
            state = state_dir.prepare(settings.state)
        else:
            state = reaper.state_dir(self._janitor)
        runtime_dir = reaper.runtime_dir(self._janitor)
        path = runtime_dir / "skerry.sock"
        home = self._stack.enter_context(open_home(own.found, state, path, runtime_dir))
        # Only with the database's lock is it certain that they are not another daemon's.
        self._janitor.note("shepherds", state)
        opening = open_server(settings, home, on_tcp=request.listens)
        return home, await self._stack.enter_async_context(opening)

    async def _enlist(self, crew: Crew, runtime: Runtime, life: Life) -> bool:
        """Wait for the other ranks' nodes. Return whether all came up before an interruption."""
        assert runtime.hub.address, "there are ranks, but no hub"
        crew.invite(runtime.hub.address[1])
        complete = asyncio.create_task(runtime.hub.until_up(len(crew.members) - 1))
        self._stack.callback(complete.cancel)
        while not (complete.done() or life.interrupted.done()):
            await asyncio.wait([complete], timeout=0.2)
            if self._failure:
                raise self._failure
            down = runtime.core.scheduler.resources.down
            late = [member.rank for rank, member in enumerate(crew.members) if rank in down]
            crew.check_on(late)
            if late and time.monotonic() > crew.deadline:
                raise crew.absence(late)
        return not life.interrupted.done()

    async def _watch_peers(self, crew: Crew, life: Life) -> None:
        while True:
            try:
                rank, number = await crew.ending()
                life.interrupt(f"{crew.describe([rank])} got {Signals(number).name}", number)
            except SkerryError as error:
                self._failure = error
                if self._is_complete:
                    say(str(error))

    def _introduce(self, home: Home, server: Server) -> None:
        nodes, rehearsal = server.runtime.core.table.cluster.nodes, server.runtime.hub.rehearsal
        host = socket.gethostname()
        say(summary(nodes, self._ends_at, rehearsal=rehearsal))
        url = quote(f"unix:{home.socket}")
        say(f"to attach, in a shell on {host}: export SKERRY_URL={url}")
        if server.url:
            token = quote(str(home.state / state_dir.TOKEN))
            say(f"or: export SKERRY_URL={server.url} SKERRY_TOKEN=$(cat {token})")
        if not rehearsal:
            hosts = list(self._crew.hosts.values()) if self._crew else [host]
            for warning in warnings(self._request, nodes, hosts):
                say(f"warning: {warning}")


def summary(nodes: Sequence[Node], ends_at: float | None, *, rehearsal: bool) -> str:
    gpus = [gpu for node in nodes for gpu in node.inventory.gpus]
    amounts = [
        counted(sum(len(node.inventory.cores) for node in nodes), "core"),
        counted(sum(not gpu.mig_mode for gpu in gpus), "GPU"),
    ]
    if slices := sum(len(gpu.slices) for gpu in gpus):
        amounts.append(counted(slices, "MIG slice"))
    until = time.strftime(", until %F %T", time.localtime(ends_at)) if ends_at else ""
    names = hostlist.encode([node.name for node in nodes])
    return (
        f"{'a rehearsal' if rehearsal else 'started'} with {', '.join(amounts)} on {names}{until}"
    )


def warnings(request: Request, nodes: Sequence[Node], hosts: Sequence[str]) -> Iterator[str]:
    """`hosts` has an entry for each of the launcher's ranks."""
    launcher, environ = request.place.launcher, request.environ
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
        if bound and max(len(node.inventory.cores[0].cpus) for node in nodes) < _slurm_cpus(
            environ
        ):
            yield (
                f"srun bound {hostlist.encode(bound)} to one core, of up to {_slurm_cpus(environ)} "
                "CPUs a node in the allocation; for all of them use srun --whole --cpu-bind=none"
            )
    elif launcher in _UNBINDING:
        # Open MPI binds unasked, also to whole sockets.
        bound = [
            node.name
            for node in nodes
            if any(each.why == causes.AFFINITY.why for each in node.inventory.excluded)
            and (launcher == "mpirun" or len(node.inventory.cores) == 1)
            and not 0 < _slurm_cpus(environ) <= sum(len(c.cpus) for c in node.inventory.cores)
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


def _slurm_cpus(environ: Mapping[str, str]) -> int:
    """The most on any node. The variable reads like 72(x2),36."""
    counts = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return max(map(int, counts), default=0)
