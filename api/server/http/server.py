"""A daemon behind its HTTP server, and `skerry serve`, which runs one until it is told to stop."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from skerry.api.client import address
from skerry.api.server.app import create_app
from skerry.api.server.http import listeners
from skerry.api.server.http.acceptor import Acceptor
from skerry.api.server.http.connection import Connection
from skerry.api.server.http.unix_socket import UnixSocket, kept_socket
from skerry.api.server.settings import Settings
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.collector import keep_collections_short
from skerry.scheduler.host.memory import give_memory_back, share_one_arena
from skerry.scheduler.model.views.nodes import ResourceListingView
from skerry.scheduler.runtime import Home, Runtime, join_token_file, open_home, open_runtime
from skerry.scheduler.service import limits

# Time for replies that are ready to leave, before the connections that are left are cut.
_LAST_REPLIES_SECONDS = 0.3
# The event loop waits this long for a thread that decodes a body, after each of its system calls.
_SWITCH_SECONDS = 0.0005


class Serving(NamedTuple):
    """What a daemon that has started tells its user."""

    resources: ResourceListingView
    state: Path
    url: address.Address
    socket: Path
    is_default: bool  # clients find it without being told where
    token_file: Path | None  # None: the token came from the environment
    notice: str | None  # about whom jobs run as
    agents: tuple[str, int] | None  # where they may join
    join_token_file: Path | None


async def serve(settings: Settings, announce: Callable[[Serving], None]) -> None:
    """Run a daemon until SIGTERM or SIGINT."""
    share_one_arena()
    machines, state = settings.find_cluster(), state_dir.prepare(settings.state)
    given_token = os.environ.get("SKERRY_TOKEN", "").strip()
    with open_home(machines, state, listeners.socket_path(state), address.runtime_dir()) as home:
        async with open_server(settings, home, owner_token=given_token) as server:
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, server.stop)
            services = server.runtime.services
            assert server.url, "it was to listen on TCP"
            serving = Serving(
                await services.nodes.resources(None, None),
                state,
                server.url,
                socket=home.socket,
                is_default=server.unix_socket.become_default(),
                token_file=None if given_token else state / state_dir.TOKEN,
                notice=services.access.accounts.notice,
                agents=server.runtime.hub.address,
                join_token_file=join_token_file(settings, state) if settings.agents else None,
            )
            announce(serving)
            await server.until_stopped()


@asynccontextmanager
async def open_server(
    settings: Settings, home: Home, *, owner_token: str = "", on_tcp: bool = True
) -> AsyncIterator["Server"]:
    """Run a daemon behind its sockets. The owner's token is by default the state directory's."""
    async with AsyncExitStack() as stack:
        # The sockets come first: carried-over jobs start at once, and may call.
        tcp = tls = url = None
        if on_tcp:
            tls = listeners.load_tls(settings.tls_cert, settings.tls_key)
            is_protected = tls is not None or settings.allow_plain_http
            tcp = listeners.bind_tcp(*settings.listen, beyond_loopback=is_protected)
            stack.enter_context(tcp)
            url = address.Address("https" if tls else "http", "", *tcp.getsockname()[:2])
        unix = stack.enter_context(kept_socket(home.socket, home.runtime_dir))
        runtime = stack.enter_context(open_runtime(settings, home))
        owner_token = owner_token or state_dir.kept_secret(home.state / state_dir.TOKEN)
        app = create_app(runtime.services, owner_token, settings.open_resources)
        server = Server(runtime, app, url, unix)
        await stack.enter_async_context(runtime.running(server.acceptor.adopt_socket))
        if tcp:
            server.acceptor.open(tcp, tls)
        server.acceptor.open(unix)
        yield server


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    # A stop cancels requests that hang, such as a rescan, and uvicorn takes that for a fault.
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


class Server(uvicorn.Server):
    """The REST API of a running daemon, on whatever sockets its acceptor is given."""

    def __init__(
        self, runtime: Runtime, app: ASGIApp, url: address.Address | None, unix_socket: UnixSocket
    ) -> None:
        self.runtime, self.url, self.unix_socket = runtime, url, unix_socket
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",  # `Connection` loads it when it is first needed.
            ws_max_size=limits.CHANNEL_MESSAGE_BYTES,
            ws_ping_interval=limits.PING_SECONDS,
            ws_ping_timeout=2 * limits.PING_SECONDS,
            ws_per_message_deflate=False,
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._daemon, self._jobs = runtime.daemon, runtime.core.active
        self.acceptor = Acceptor(partial(Connection, config, self.server_state))
        self._daemon.crashed.add_done_callback(lambda _: self.stop())

    async def until_stopped(self) -> None:
        """Serve until `stop` is called. Raise what crashed the daemon, if that came first."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        collector = asyncio.create_task(keep_collections_short(self._jobs))
        trimmer = asyncio.create_task(give_memory_back(self._jobs, self.runtime.core.table.shrink))
        try:
            await self.serve(sockets=[])
        finally:
            collector.cancel()
            trimmer.cancel()
        if self._daemon.crashed.done():
            self._daemon.crashed.result()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals alone. Uvicorn would raise them again, and a clean stop exits 0."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.acceptor.close()
        self._daemon.release_waiters()
        # Followed output must be seen to break off: a tidy end would say that it is complete.
        asyncio.get_running_loop().call_later(_LAST_REPLIES_SECONDS, self.acceptor.cut_all)
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        await super().shutdown(sockets)

    def stop(self) -> None:
        self.should_exit = True
