"""The life of `skerry serve`: find the hardware, open the store, listen, and stop when told."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvicorn

from skerry.api.client import address
from skerry.api.server.app import create_app
from skerry.api.server.http import listeners
from skerry.api.server.http.acceptor import Acceptor
from skerry.api.server.http.connection import Connection
from skerry.api.server.http.unix_socket import kept_socket
from skerry.api.server.settings import Settings
from skerry.scheduler.graph.source import find_site
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.views.nodes import ResourceListingView
from skerry.scheduler.runtime import Home, Runtime, open_runtime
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
    tls = listeners.load_tls(settings.tls_cert, settings.tls_key)
    site = find_site(settings.source)
    state = state_dir.prepare(settings.state)
    async with AsyncExitStack() as stack:
        home = Home(state, listeners.socket_path(state), address.runtime_dir())
        instance = stack.enter_context(open_runtime(settings, site, home))
        is_protected = tls is not None or settings.allow_plain_http
        tcp = stack.enter_context(
            listeners.bind_tcp(*settings.listen, beyond_loopback=is_protected)
        )
        unix = stack.enter_context(kept_socket(home.socket, home.runtime_dir))
        given_token = os.environ.get("SKERRY_TOKEN", "").strip()
        owner_token = given_token or state_dir.owner_token(state)
        server = Server(instance, owner_token, settings.open_resources)
        await stack.enter_async_context(instance.running(server.door.let_in))
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        announce(
            Serving(
                instance.services.nodes.resources(None, None),
                state,
                address.Address("https" if tls else "http", "", *tcp.getsockname()[:2]),
                socket=home.socket,
                is_default=unix.become_default(),
                token_file=None if given_token else state / state_dir.TOKEN,
                notice=instance.services.access.accounts.notice,
                agents=instance.hub.address,
                join_token_file=instance.join_token_file,
            )
        )
        server.door.open(tcp, tls)
        server.door.open(unix)
        await server.until_stopped()


def _calm_the_collector() -> None:
    """By default it takes a third of a bulk submission, scanning objects that all live on."""
    gc.freeze()
    gc.set_threshold(50_000)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A stop cancels requests that hang, such as a rescan, and uvicorn takes that for a fault."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


class Server(uvicorn.Server):
    """The REST API of a running instance, on whatever sockets its door is given."""

    def __init__(self, instance: Runtime, owner_token: str, open_resources: bool | None) -> None:
        config = uvicorn.Config(
            create_app(instance.services, owner_token, open_resources),
            http="httptools",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._daemon = instance.daemon
        self.door = Acceptor(partial(Connection, config, self.server_state))
        self._daemon.crashed.add_done_callback(lambda _: self.stop())

    async def until_stopped(self) -> None:
        """Raises what crashed the daemon, if that is why it stopped."""
        _calm_the_collector()
        sys.setswitchinterval(_SWITCH_SECONDS)
        await self.serve(sockets=[])
        if self._daemon.crashed.done():
            self._daemon.crashed.result()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's. Uvicorn would raise them again, and a clean stop exits 0."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.door.close()
        self._daemon.release_waiters()
        # Followed output must be seen to break off: a tidy end would say that it is complete.
        asyncio.get_running_loop().call_later(_LAST_REPLIES_SECONDS, self.door.cut_all)
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        await super().shutdown(sockets)

    def stop(self) -> None:
        self.should_exit = True
