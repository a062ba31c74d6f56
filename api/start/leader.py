"""The first rank: it gathers the others, serves the instance, and runs the command."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from shlex import quote
from signal import Signals

from skerry.api.server.http.server import Server, open_server
from skerry.api.start import advice, scratch
from skerry.api.start.end_time import find_end
from skerry.api.start.launchers import without_launcher
from skerry.api.start.peers import Crew
from skerry.api.start.reaper import Janitor
from skerry.api.start.request import Request
from skerry.api.start.session import Life
from skerry.api.start.sharing import Offer
from skerry.api.text import say
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import state_dir
from skerry.scheduler.runtime import Home, Runtime, open_home

_TOKEN_LABEL = "the command of skerry start"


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
            state = scratch.state_dir(self._janitor)
        runtime_dir = scratch.runtime_dir(self._janitor)
        path = runtime_dir / "skerry.sock"
        home = self._stack.enter_context(open_home(own.site, state, path, runtime_dir))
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
        say(advice.summary(nodes, self._ends_at, rehearsal=rehearsal))
        url = quote(f"unix:{home.socket}")
        say(f"to attach, in a shell on {host}: export SKERRY_URL={url}")
        if server.url:
            token = quote(str(home.state / state_dir.TOKEN))
            say(f"or: export SKERRY_URL={server.url} SKERRY_TOKEN=$(cat {token})")
        if not rehearsal:
            hosts = list(self._crew.hosts.values()) if self._crew else [host]
            for warning in advice.warnings(self._request, nodes, hosts):
                say(f"warning: {warning}")
