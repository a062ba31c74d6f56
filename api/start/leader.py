"""The first rank: it gathers the others, serves the instance, and runs the command."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from shlex import quote
from signal import Signals

from skerry.api.client.address import Address
from skerry.api.server.http import listeners
from skerry.api.server.http.server import Server
from skerry.api.server.http.unix_socket import kept_socket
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
from skerry.scheduler.runtime import Home, Runtime, open_runtime

_TOKEN_LABEL = "the command of skerry start"


async def lead(request: Request, janitor: Janitor) -> int:
    async with AsyncExitStack() as stack:
        crew = None
        if request.place.size > 1:
            crew = stack.enter_context(closing(Crew(request)))
            stack.push_async_callback(crew.dismiss)
            await crew.call()
        return await _First(request, janitor, crew, stack).run()


class _First:
    def __init__(
        self, request: Request, janitor: Janitor, crew: Crew | None, stack: AsyncExitStack
    ) -> None:
        self._request, self._janitor, self._crew, self._stack = request, janitor, crew, stack
        self._is_complete = False
        self._failure: SkerryError | None = None
        self._tcp: str | None = None

    async def run(self) -> int:
        request = self._request
        instance = await self._open_instance()
        life = Life(request, instance.daemon)
        token = self._serve(instance)
        self._stack.callback(instance.hub.dismiss_all)  # any that the user added
        if self._crew:
            # Before the hub closes, which agents would take for an outage.
            self._stack.push_async_callback(self._crew.dismiss)
            self._stack.callback(asyncio.create_task(self._heed(self._crew, life)).cancel)
        self._stack.push_async_callback(life.end)
        if self._crew and not await self._enlist(self._crew, instance, life):
            return 128 + life.interrupted.result().signal
        self._is_complete = True
        self._introduce(instance)
        ours = {"SKERRY_URL": f"unix:{self._home.socket}", "SKERRY_TOKEN": token}
        return await life.run(without_launcher(request.environ) | ours, self._janitor)

    async def _open_instance(self) -> Runtime:
        request, crew = self._request, self._crew
        ends_at = find_end(request.environ, request.time_limit)
        own = Offer(request, request.settings)
        for note in own.notes:
            say(note)
        if crew:
            await crew.survey(own)
        settings = replace(
            own.settings, ends_at=ends_at, carries_over=request.keeps_state, is_private=True
        )
        if crew:
            agents = crew.channel.agents
            settings = replace(
                settings, agents=agents, join_secret=crew.join_secret, is_divided=True
            )
        if request.keeps_state:
            state = state_dir.prepare(settings.state)
        else:
            state = scratch.state_dir(self._janitor)
        runtime_dir = scratch.runtime_dir(self._janitor)
        self._home = home = Home(state, runtime_dir / "skerry.sock", runtime_dir)
        others = [(member.name, member.inventory) for member in crew.members[1:]] if crew else []
        instance = self._stack.enter_context(
            open_runtime(settings, own.site, home, agent_nodes=others)
        )
        # Only with the database's lock is it certain that they are not another daemon's.
        self._janitor.note("shepherds", state)
        # Carried-over jobs start at once, and may call before the server is there.
        self._unix = self._stack.enter_context(kept_socket(home.socket, runtime_dir))
        self._server = Server(instance, state_dir.owner_token(state), settings.open_resources)
        await self._stack.enter_async_context(instance.running(self._server.door.let_in))
        return instance

    def _serve(self, instance: Runtime) -> str:
        """Returns the command's token."""
        settings, server = self._request.settings, self._server
        if self._request.listens:
            tls = listeners.load_tls(settings.tls_cert, settings.tls_key)
            is_protected = tls is not None or settings.allow_plain_http
            tcp = listeners.bind_tcp(*settings.listen, beyond_loopback=is_protected)
            server.door.open(self._stack.enter_context(tcp), tls)
            self._tcp = str(Address("https" if tls else "http", "", *tcp.getsockname()[:2]))
        server.door.open(self._unix)
        token = self._stack.enter_context(instance.services.access.temporary_token(_TOKEN_LABEL))
        serving = asyncio.create_task(server.until_stopped())
        self._stack.push_async_callback(asyncio.wait_for, serving, None)
        self._stack.callback(server.stop)
        return token

    async def _enlist(self, crew: Crew, instance: Runtime, life: Life) -> bool:
        """Whether all nodes came up before an interruption."""
        assert instance.hub.address, "there are ranks, but no hub"
        crew.invite(instance.hub.address[1])
        complete = asyncio.create_task(instance.hub.until_up(len(crew.members) - 1))
        self._stack.callback(complete.cancel)
        while not (complete.done() or life.interrupted.done()):
            await asyncio.wait([complete], timeout=0.2)
            if self._failure:
                raise self._failure
            down = instance.daemon.core.scheduler.resources.down
            late = [member.rank for rank, member in enumerate(crew.members) if rank in down]
            crew.check_on(late)
            if late and time.monotonic() > crew.deadline:
                raise crew.absence(late)
        return not life.interrupted.done()

    async def _heed(self, crew: Crew, life: Life) -> None:
        while True:
            try:
                rank, number = await crew.ending()
                life.interrupt(f"{crew.describe([rank])} got {Signals(number).name}", number)
            except SkerryError as error:
                self._failure = error
                if self._is_complete:
                    say(str(error))

    def _introduce(self, instance: Runtime) -> None:
        nodes, host = instance.daemon.cluster.nodes, socket.gethostname()
        say(advice.summary(nodes, instance.options.ends_at, rehearsal=instance.rehearsal))
        url = quote(f"unix:{self._home.socket}")
        say(f"to attach, in a shell on {host}: export SKERRY_URL={url}")
        if self._tcp:
            token = quote(str(self._home.state / state_dir.TOKEN))
            say(f"or: export SKERRY_URL={self._tcp} SKERRY_TOKEN=$(cat {token})")
        if not instance.rehearsal:
            hosts = list(self._crew.hosts.values()) if self._crew else [host]
            for warning in advice.warnings(self._request, nodes, hosts):
                say(f"warning: {warning}")
