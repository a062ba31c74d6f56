"""Many agents in one process, on the real protocol. They start nothing: each part ends at once.

Arguments: the daemon's port, the first agent's number, and how many. The secret is in the variable.
"""

import asyncio
import os
import resource
import sys
from dataclasses import replace
from typing import Any

import uvloop

from benchmarks.rig import GPU_NODE
from skerry.scheduler.discovery.listing import describe
from skerry.scheduler.fleet.agent.session import Uplink
from skerry.scheduler.fleet.protocol import Link, Message, Terms
from skerry.scheduler.fleet.zmq_loop import Context
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.model.inventory import Inventory


class Phantom:
    def __init__(self, name: str, machine: Inventory) -> None:
        gpus = tuple(replace(gpu, uuid=f"GPU-{name}-{gpu.id}") for gpu in machine.gpus)
        about = {"rehearsal": True, "is_transient": False, "boot": name, "enforcement": {}}
        self._hardware = about | {"inventory": describe(replace(machine, gpus=gpus))}
        self._name = name
        self._served: str | None = None

    def hello(self) -> dict[str, Any]:
        who = {"name": self._name, "identity": self._name, "served": self._served}
        return who | {"is_root": True, "hardware": self._hardware}

    def on_welcome(self, link: Link, daemon: str, terms: Terms) -> None:
        self._link, self._served = link, daemon

    def hear(self, message: Message, data: bytes) -> None:
        if message[0] in ("launch", "adopt"):
            self._link.send("started", message[1], 0)
            self._link.send("ended", message[1], 0, 0, [], None, (0, 0))
        elif message[0] == "adopted":
            self._link.send("ready")

    def on_session_end(self) -> None:
        pass

    def on_lease(self, until: float) -> None:
        pass


async def swarm(port: int, first: int, count: int) -> None:
    context, machine = Context(), load_cluster(GPU_NODE).nodes[0].inventory
    context.max_sockets = 8 * count + 64
    hub, secret = [("127.0.0.1", port)], os.environ["SKERRY_JOIN_TOKEN"]
    phantoms = (Phantom(f"n{number}", machine) for number in range(first, first + count))
    await asyncio.gather(*(Uplink(hub, secret, one, context, Terms()).run() for one in phantoms))


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(swarm(*map(int, sys.argv[1:])))
