"""Puts an agent together: it finds the hardware, opens the tasks' socket, and joins.

This is above `scheduler/`, since the socket is kept and found as the daemon's own is.
"""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from skerry.api.client import address
from skerry.api.server.http import listeners
from skerry.api.server.http.unix_socket import kept_socket
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import transport
from skerry.scheduler.fleet.agent.agent import Agent, default_state_path, locked_state
from skerry.scheduler.fleet.agent.session import connect
from skerry.scheduler.fleet.relay import TaskSocket
from skerry.scheduler.graph import assembly
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.graph.source import host_name
from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import SYSTEM_CLOCK
from skerry.scheduler.host.state_lock import StateLock
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.node.options import AgentOptions
from skerry.scheduler.node.runtime import NodeHome, NodeRole, NodeRuntime, discover_with


async def join(
    options: AgentOptions,
    secret: str,
    *,
    inventory: Inventory | None = None,
    socket: Path | None = None,
    runtime: Path | None = None,
    on_join: Callable[[Node, Path], None] = lambda node, state: None,
) -> str:
    """Serve until the daemon dismisses it, and return why; or until it is cancelled.

    `inventory` is this machine's, if that is known already. Tasks reach the daemon on `socket`.
    """
    name = assembly.name(options.name or host_name())
    state = state_dir.prepare(options.state or default_state_path(name))
    with closing(StateLock(state, "agent")), locked_state(state):
        node = await asyncio.to_thread(_find_node, name, options, inventory)
        socket = socket or listeners.socket_path(state)
        runtime = runtime or address.runtime_dir()
        keys = transport.join_keys(secret)
        # Anyone can read a lineage, so it must not help a guess at the secret.
        lineage = hashlib.sha256(keys.hub.public + repr((name, *options.join)).encode())
        home = NodeHome(state, runtime, lineage.hexdigest()[:24])
        role = NodeRole(is_rehearsal=options.topology is not None)
        with (
            kept_socket(socket, runtime) as listener,
            closing(transport.Dialer(keys.agent)) as dialer,
        ):
            machine = NodeRuntime(options, role, node.inventory, home, SYSTEM_CLOCK)
            tasks = TaskSocket(listener, socket)
            agent = Agent(options, node, machine, tasks, SYSTEM_CLOCK, lambda: on_join(node, state))
            return await agent.run(partial(connect, options.join, dialer, keys.hub.public))


def _find_node(name: str, options: AgentOptions, inventory: Inventory | None) -> Node:
    if options.topology is None:
        return Node(name, 0, inventory or discover_with(options))
    cpus, use_isolated = options.reserve_cpus, options.use_isolated
    recorded = load_cluster(options.topology, reserve_cpus=cpus, use_isolated=use_isolated)
    rank = 0 if len(recorded.nodes) == 1 else recorded.rank_of(name)
    if rank is None:
        raise SkerryError(
            f"{options.topology} describes {len(recorded.nodes):,} nodes, and none is {name}; "
            "choose one of them with --name"
        )
    return Node(name, 0, recorded.nodes[rank].inventory, recorded.nodes[rank].properties)
