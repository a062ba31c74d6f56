"""Many agents in one process, on the real protocol. They start nothing: each part ends at once.

Arguments: the daemon's port, the first agent's number, and how many. The secret is in the variable.
"""

import asyncio
import os
import resource
import sys
from dataclasses import replace
from functools import partial

import uvloop

from benchmarks.rig import GPU_NODE
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.agent.session import Route, Sessions, connect
from skerry.scheduler.fleet.link import Link
from skerry.scheduler.fleet.transport import Dialer, join_keys
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.host.clock import SYSTEM_CLOCK
from skerry.scheduler.model.events import PartEnded, PartStarted
from skerry.scheduler.model.inventory import Inventory


class Phantom:
    def __init__(self, name: str, machine: Inventory) -> None:
        gpus = tuple(replace(gpu, uuid=f"GPU-{name}-{gpu.id}") for gpu in machine.gpus)
        inventory = describe(replace(machine, gpus=gpus))
        self._hardware = protocol.Hardware(
            inventory, rehearsal=True, is_transient=False, boot=name, enforcement={}
        )
        self._name = name
        self._served: str | None = None

    def introduce(self, route: Route) -> protocol.Introduction:
        who = self._name, self._name, self._served
        return protocol.Introduction(*who, True, route.own, route.hub, self._hardware)

    def on_welcome(self, link: Link, welcome: protocol.Welcome) -> None:
        self._link, self._served = link, welcome.daemon

    def on_message(self, message: protocol.HubWork, payload: bytes) -> None:
        if isinstance(message, protocol.Start | protocol.Adopt):
            self._link.send(protocol.Reported.of(PartStarted(message.part, 0), 0))
            self._link.send(protocol.Reported.of(PartEnded(message.part, 0, 0), 0))
        elif isinstance(message, protocol.Adopted):
            self._link.send(protocol.Ready())

    def on_session_end(self) -> None:
        pass

    def on_lease(self, until: float) -> None:
        pass


async def swarm(port: int, first: int, count: int) -> None:
    secret, machine = os.environ["SKERRY_JOIN_TOKEN"], load_cluster(GPU_NODE).nodes[0].inventory
    dialer = Dialer(join_keys(secret).agent, most_connections=2 * count + 16)
    to_hub = partial(connect, [("127.0.0.1", port)], dialer, join_keys(secret).hub.public)
    phantoms = (Phantom(f"n{number}", machine) for number in range(first, first + count))
    timeouts = protocol.Timeouts()
    await asyncio.gather(*(Sessions(to_hub, one, timeouts, SYSTEM_CLOCK).run() for one in phantoms))


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(swarm(*map(int, sys.argv[1:])))
